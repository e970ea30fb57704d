"""Watching the first steps after a migration, and going back to the old optimizer if they go wrong."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from raygrad.migration import schedulers as schedules
from raygrad.migration.lineage import settings_of
from raygrad.migration.migration import Migration
from raygrad.migration.pieces import is_sharded
from raygrad.migration.registry import rule_of
from raygrad.migration.report import MigrationReport, MigrationStatus
from raygrad.migration.snapshot import Snapshot
from raygrad.optim import handover
from raygrad.optim.shardable import arguments_of
from raygrad.stats.loss_band import step_noise, upper_limit

NORM_FACTOR = 10.0
PATIENCE = 2
"""Steps in a row outside the band. One alone may be a bad batch."""
_LOSS_MARGIN_UNKNOWN_NOISE = 0.5
_WINDOW = 8


class Band:
    """Where the loss and the gradient norm should stay. Every rank feeds it the same numbers.

    The first step after the switch still has the old weights, so it counts toward the levels.
    """

    def __init__(self, losses: Sequence[float]) -> None:
        self._before = [loss for loss in losses if math.isfinite(loss)]
        self._after: list[float] | None = None
        self._norm_limit: float | None = None
        self.strikes = 0

    def judge(self, loss: float | None, norm: float | None, skipped: bool = False) -> str | None:
        """Why the migration has failed, if it has. A step that was `skipped` has done no harm, whatever it saw."""
        for name, value in (("loss", loss), ("gradient norm", norm)):
            if value is not None and not math.isfinite(value):
                self.strikes += 1
                return f"the {name} is {value}" if self.strikes >= PATIENCE or not skipped else None
        for name, value, limit in [*self._loss_tests(loss), *self._norm_tests(norm, skipped)]:
            if value > limit:
                self.strikes += 1
                return f"the {name} is {value:.4g}, above its band's {limit:.4g}" if self.strikes >= PATIENCE else None
        self.strikes = 0
        return None

    def _norm_tests(self, norm: float | None, skipped: bool) -> list[tuple[str, float, float]]:
        if not norm or (skipped and not self._norm_limit):
            return []
        self._norm_limit = self._norm_limit or NORM_FACTOR * norm
        return [("gradient norm", norm, self._norm_limit)]

    def _loss_tests(self, loss: float | None) -> list[tuple[str, float, float]]:
        if loss is None:
            return []
        if self._after is None:
            self._before, self._after = [*self._before, loss], []
            return []
        self._after = [*self._after, loss][-_WINDOW:]
        level = statistics.median(self._before[-_WINDOW:])
        if len(self._before) < _WINDOW:
            return [("loss", loss, max(self._before) + _LOSS_MARGIN_UNKNOWN_NOISE * abs(level))]
        noise = step_noise(self._before)
        tests = [("loss", loss, noise)]
        if len(self._after) >= _WINDOW // 2:  # a median's noise is less, so it shows a lasting rise that is smaller
            spread = noise * math.sqrt(math.pi / 2 * (1 / len(self._after) + 1 / _WINDOW))
            tests.append(("median loss", statistics.median(self._after), spread))
        return [(name, value, upper_limit(level, spread)) for name, value, spread in tests]


class Probation:
    """Made between a migration's `prepare` and its `commit`. It holds no device memory."""

    def __init__(
        self, migration: Migration, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        self.snapshot = Snapshot(model, optimizers)
        self._index = list(optimizers).index(migration.old)
        self._rule, self._defaults = rule_of(migration.old), dict(migration.old.defaults)
        # A sharded optimizer holds buffers beside its state, so it is let go and built again if need be.
        self._old = None if is_sharded(migration.old) else migration.old
        self._groups = [dict(group) for group in migration.old.param_groups]
        self.settings = settings_of(migration.old)
        self.inverse_factors = [1 / factor if factor else 0.0 for factor in migration.rates.factors]
        self.schedulers = migration.schedulers
        self._cycles = [(each, vars(each).get("cycle_momentum")) for each in schedules.with_inner(self.schedulers)]

    def roll_back(self, optimizers: Sequence[Any]) -> torch.optim.Optimizer:
        """Restore the snapshot, and return the old optimizer, with its schedule moved on to the present."""
        new, inverse = optimizers[self._index], self.inverse_factors
        # A group that was added in the meantime takes the first group's settings, with its own parameters.
        first = {name: value for name, value in self._groups[0].items() if name not in ("matrices", "param_names")}
        added = new.param_groups[len(self._groups) :]
        own = [{name: group[name] for name in ("params", "param_names") if name in group} for group in added]
        before, inverse = self._groups + [first | each for each in own], inverse + inverse[:1] * len(added)
        groups = [
            saved | schedules.rescaled_rates({name: current[name] for name in saved if name in current}, [back])
            if back
            else saved
            for saved, current, back in zip(before, new.param_groups, inverse, strict=True)
        ]
        new.state.clear()  # to make room
        old = self._old or handover.successor(new, self._rule, groups, **arguments_of(self._rule, self._defaults))
        old.defaults.update(self._defaults)
        for group in groups[len(old.param_groups) :]:
            old.add_param_group(group)
        for group, settings in zip(old.param_groups, groups, strict=True):
            group.update(settings)
        self.snapshot.restore([old if each is new else each for each in optimizers])
        for scheduler, cycled in self._cycles:
            fields = vars(scheduler) | ({"cycle_momentum": True} if cycled else {})
            vars(scheduler).update(
                schedules.scheduler_changes(fields, inverse[: len(vars(scheduler).get("base_lrs", inverse))], groups)
            )
        schedules.hand_over(self.schedulers, old)
        return old


def rolled_back(report: MigrationReport, reason: str, step: int, note: str) -> MigrationReport:
    return dataclasses.replace(report, status=MigrationStatus.ROLLED_BACK, reason=reason, step=step, notes=(note,))
