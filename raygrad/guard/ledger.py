"""What SpikeGuard remembers from step to step, and keeps in checkpoints. It is the same on every rank."""

import copy
import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from raygrad.errors import ConfigurationError
from raygrad.guard import actions
from raygrad.guard.baseline import Baseline
from raygrad.guard.verdict import Outcome
from raygrad.stats.step import Action

_VERSION = 1
_MOST_SETTINGS = 8


@dataclass
class Account:
    """One optimizer's. The counts are of steps in a row.

    Attributes:
        baselines: By setting, which is whatever changes the norm's scale when it changes. The current one is last.
        drops: By rank.
    """

    baselines: dict[str, Baseline] = field(default_factory=dict)
    skips: int = 0
    spikes: int = 0
    drops: dict[int, int] = field(default_factory=dict)

    @property
    def baseline(self) -> Baseline:
        return next(reversed(self.baselines.values()))

    def turn_to(self, setting: str) -> None:
        self.baselines[setting] = self.baselines.pop(setting, Baseline())
        if len(self.baselines) > _MOST_SETTINGS:
            del self.baselines[next(iter(self.baselines))]

    def enter(self, outcome: Outcome, patience: int, shares_statistics: bool) -> Action | None:
        self.drops = {rank: self.drops.get(rank, 0) + 1 for rank in outcome.dropped if not outcome.is_skipped}
        self.skips = self.skips + 1 if outcome.is_skipped else 0
        spikes, self.spikes = self.spikes, self.spikes + math.isfinite(outcome.norm) if outcome.is_bad else 0
        if not outcome.is_bad:
            self.baseline.add(
                outcome.norm, outcome.samples, float(outcome.losses.max()) if outcome.has_loss else math.nan
            )
        elif outcome.sets_level(spikes + 1 >= patience):
            self.start_over()
        if self.skips >= patience:
            return actions.stop_for_skips(outcome, self.skips)
        if shares_statistics and self.drops.get(0, 0) >= patience:
            return actions.stop_for_rank_0(self.drops[0])
        return None

    def start_over(self) -> None:
        if self.spikes:  # what lasts this long is no spike
            self.baselines.clear()
        self.skips, self.spikes, self.drops = 0, 0, {}


class Ledger:
    """`patience` is the number of steps in a row after which a fault is no longer a passing one."""

    def __init__(self, patience: int) -> None:
        self.patience = patience
        self.shares_statistics = False  # whether rank 0's forward passes feed running statistics that all ranks use
        self.counts: Counter[str] = Counter()
        self.accounts: dict[int, Account] = {}

    def account(self, optimizer: int, setting: str) -> Account:
        account = self.accounts.setdefault(optimizer, Account())
        account.turn_to(setting)
        return account

    def enter(self, optimizer: int, outcome: Outcome, is_undone: bool) -> Action | None:
        """The stop that is now due, if one is."""
        self.counts.update(outcome.kinds)
        if is_undone or outcome.is_overflow or outcome.norm == 0:  # the last had no backward pass, or learnt nothing
            return None
        return self.accounts[optimizer].enter(outcome, self.patience, self.shares_statistics)

    def state_dict(self) -> dict[str, Any]:
        accounts = {index: dataclasses.asdict(account) for index, account in self.accounts.items()}
        return {"version": _VERSION, "counts": dict(self.counts), "accounts": accounts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["version"] > _VERSION:
            raise ConfigurationError("The checkpoint's SpikeGuard state is from a newer raygrad. Upgrade.")
        self.counts, self.accounts = Counter(state["counts"]), {}
        for index, saved in copy.deepcopy(state["accounts"]).items():
            baselines = {setting: Baseline(**each) for setting, each in saved["baselines"].items()}
            self.accounts[index] = Account(**saved | {"baselines": baselines})
