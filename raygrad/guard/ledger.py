"""What SpikeGuard remembers from step to step, and keeps in checkpoints. It is the same on every rank."""

import copy
import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

from raygrad.errors import ConfigurationError
from raygrad.guard import actions
from raygrad.guard.baseline import Baseline
from raygrad.guard.verdict import Outcome
from raygrad.stats.step import Action

_VERSION = 1


@dataclass
class Account:
    """One optimizer's. The counts are of steps in a row."""

    baseline: Baseline
    skips: int = 0
    clips: int = 0
    drops: int = 0

    def enter(self, outcome: Outcome, most_in_a_row: int) -> Action | None:
        self.drops = self.drops + 1 if outcome.dropped else 0
        self.skips = self.skips + 1 if outcome.is_skipped else 0
        self.clips = self.clips + (not outcome.is_skipped) if outcome.is_bad else 0
        if not outcome.is_bad and not outcome.dropped:
            self.baseline.add(outcome.norm, outcome.samples)
        if self.clips >= most_in_a_row:  # what lasts this long is no spike
            self.baseline, self.clips = Baseline(self.baseline.setting), 0
        return actions.stop_for_skips(outcome, self.skips) if self.skips >= most_in_a_row else None


class Ledger:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.accounts: dict[int, Account] = {}

    def account(self, optimizer: int, setting: str) -> Account:
        account = self.accounts.setdefault(optimizer, Account(Baseline(setting)))
        if account.baseline.setting != setting:
            account.baseline = Baseline(setting)
        return account

    def enter(self, optimizer: int, outcome: Outcome, most_in_a_row: int, is_undone: bool) -> Action | None:
        """The stop that is now due, if one is."""
        self.counts.update(outcome.kinds)
        return None if is_undone or outcome.is_overflow else self.accounts[optimizer].enter(outcome, most_in_a_row)

    def state_dict(self) -> dict[str, Any]:
        accounts = {index: dataclasses.asdict(account) for index, account in self.accounts.items()}
        return {"version": _VERSION, "counts": dict(self.counts), "accounts": accounts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["version"] > _VERSION:
            raise ConfigurationError("The checkpoint's SpikeGuard state is from a newer raygrad. Upgrade.")
        self.counts = Counter(state["counts"])
        self.accounts = {
            index: Account(**saved | {"baseline": Baseline(**copy.deepcopy(saved["baseline"]))})
            for index, saved in state["accounts"].items()
        }
