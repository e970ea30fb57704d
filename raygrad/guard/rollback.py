"""Keeping a recent snapshot that is known to be good, and telling when to go back to it."""

import math
import statistics
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from raygrad.migration.snapshot import Snapshot
from raygrad.optim.shardable import parameters_in
from raygrad.stats.loss_band import step_noise, upper_limit

PATIENCE = 8
"""Steps in a row for which the loss must be high. As many healthy steps after a snapshot show that it is good."""
_HISTORY = 32


class _Point(NamedTuple):
    step: int
    snapshot: Snapshot
    losses: dict[int, list[float]]
    optimizers: object


class Rollback:
    """Every rank gives it the same losses, and so takes and restores its own snapshots at the same steps.

    Attributes:
        in_a_row: Rollbacks since a new snapshot last proved good.
    """

    def __init__(self, model: nn.Module, interval: int) -> None:
        self.in_a_row = 0
        self._model, self._interval = model, interval
        self._losses: dict[int, deque[float]] = {}  # of healthy steps, by optimizer
        self._high: dict[int, int] = {}
        self._good: _Point | None = None
        self._candidate: _Point | None = None
        self._healthy = 0  # steps since the last snapshot or rollback

    @property
    def good_step(self) -> int:
        assert self._good is not None
        return self._good.step

    @property
    def is_called_for(self) -> bool:
        return any(high >= PATIENCE for high in self._high.values())

    def keep_up(self, step: int, optimizers: Sequence[Optimizer]) -> None:
        """Between two steps."""
        if self._good is None:
            self._good = self._take(step, optimizers)
        is_due = self._healthy >= self._interval or self._good.optimizers != _identity(optimizers)
        if is_due and self._candidate is None and not any(self._high.values()):
            self._candidate = self._take(step, optimizers)

    def judge(self, optimizer: int, loss: float, is_healthy: bool) -> str | None:
        """Why to go back, if it is time."""
        losses = self._losses.setdefault(optimizer, deque(maxlen=_HISTORY))
        level = statistics.median(list(losses)[-PATIENCE:]) if losses else math.nan
        limit = upper_limit(level, step_noise(losses)) if len(losses) >= PATIENCE else math.inf
        if not math.isfinite(loss) or loss > limit:
            self._high[optimizer] = high = self._high.get(optimizer, 0) + 1
            usual = f", where it was about {level:.4g}" if losses else ""
            reason = f"The loss has been high for {high} steps: {loss:.4g}{usual}."
            return reason if high >= PATIENCE and self._good else None
        self._high[optimizer] = 0
        if is_healthy:
            losses.append(loss)
            self._healthy += not any(self._high.values())
        if self._candidate and self._healthy >= PATIENCE:
            self._good, self._candidate, self.in_a_row = self._candidate, None, 0
        return None

    def go_back(self, optimizers: Sequence[Optimizer]) -> None:
        assert self._good is not None
        if self._good.optimizers == _identity(optimizers):
            self._good.snapshot.restore(optimizers)
        else:
            self._good.snapshot.restore_model()
        self._losses = {index: deque(losses, _HISTORY) for index, losses in self._good.losses.items()}
        self._candidate, self._high, self._healthy = None, {}, 0
        self.in_a_row += 1

    def _take(self, step: int, optimizers: Sequence[Optimizer]) -> _Point:
        self._healthy = 0
        losses = {index: list(losses) for index, losses in self._losses.items()}
        return _Point(step, Snapshot(self._model, optimizers), losses, _identity(optimizers))


def _identity(optimizers: Sequence[Optimizer]) -> object:
    """Changes with a migration, or a new group."""
    return [(weakref.ref(each), len(parameters_in(each.param_groups))) for each in optimizers]
