"""Carrying out the orders of one fit, on one rank, at the boundaries between optimizer steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer

from raygrad.callbacks.migration_readings import Readings
from raygrad.errors import ConfigurationError, MigrationError
from raygrad.migration.agenda import Agenda, parse_order
from raygrad.migration.migration import Migration, aborted
from raygrad.migration.order import MigrationOrder
from raygrad.migration.probation import Band, Probation, rolled_back
from raygrad.migration.report import MigrationReport
from raygrad.migration.target import Target
from raygrad.migration.voting import Voters

# A source with no state has only its last gradient to go by. One that is missing or overflowed is worth a short wait.
_MOST_WATCHED_STEPS = 16


@dataclasses.dataclass
class _Trial:
    order: MigrationOrder
    report: MigrationReport
    probation: Probation
    band: Band
    steps_left: int


class Runner:
    """Every rank makes the same calls, and so gives the same reports."""

    def __init__(
        self,
        trainer: Trainer,
        agenda: Agenda,
        voters: Voters,
        probation: int,
        tell: Callable[[str, MigrationReport], None],
    ) -> None:
        self._trainer, self._agenda, self._voters, self._probation, self._tell = (
            trainer,
            agenda,
            voters,
            probation,
            tell,
        )
        self.readings = Readings(voters)
        self.trial: _Trial | None = None
        self.accumulating: set[int] = set()
        """The optimizers that have not stepped since the last batch began."""
        self._watching_since: dict[str, int] = {}

    def carry_out_due(self, epochs_done: int) -> None:
        held_up = set(self.accumulating)
        for order in self._agenda.due(self._trainer.global_step, epochs_done):
            if (self.trial and not order.dry_run) or order.optimizer in held_up:
                continue
            if (report := self.carry_out(order)) is None:
                held_up.add(order.optimizer)
            else:
                self.finish(order, report)

    def finish(self, order: MigrationOrder, report: MigrationReport) -> None:
        report = dataclasses.replace(report, optimizer=order.optimizer)
        self._agenda.finish(order, report)
        self._tell(order.id, report)

    def refuse(self, order: MigrationOrder, reason: str) -> MigrationReport:
        optimizers = self._trainer.optimizers
        optimizer = optimizers[order.optimizer] if order.optimizer < len(optimizers) else None
        return aborted(optimizer, order.to, reason, self._trainer.global_step, self._voters.size)

    def carry_out(self, order: MigrationOrder, target: Target | None = None) -> MigrationReport | None:
        """None if it must wait for a gradient."""
        trainer, steps = self._trainer, self._trainer.global_step
        try:
            self._voters.vote("reading the request", lambda: self._check(order))
            parsed, probation = parse_order(order, self._probation)
            old = trainer.optimizers[order.optimizer]
            migration = Migration(
                old, target or parsed, schedulers_of(trainer, old), trainer.lightning_module, steps, self._voters
            )
            report = migration.prepare()
            watched = steps - self._watching_since.setdefault(order.id, steps)
            if migration.lacks_gradients and watched < _MOST_WATCHED_STEPS and steps and target is None:
                return None
            if order.dry_run:
                return dataclasses.replace(report, watched_steps=watched)
            kept: list[Probation] = []
            if probation and target is None:
                model, optimizers = trainer.lightning_module, trainer.optimizers
                self._voters.vote("taking a snapshot", lambda: kept.append(Probation(migration, model, optimizers)))
        except MigrationError as error:
            return self.refuse(order, str(error))
        report = dataclasses.replace(migration.commit(), watched_steps=watched)
        replace_optimizer(trainer, old, migration.new)
        if kept:
            self.trial = _Trial(order, report, kept[0], Band(self.readings.recent_losses()), probation)
            report = dataclasses.replace(report, notes=(*report.notes, f"on probation for {probation} steps"))
        return report

    def judge_step(self) -> None:
        """After each step of the optimizer that is on probation."""
        trial, trainer = self.trial, self._trainer
        assert trial is not None
        trial.steps_left -= 1
        if reason := trial.band.judge(*self.readings.last_step()):
            self.trial, new = None, trainer.optimizers[trial.order.optimizer]
            replace_optimizer(trainer, new, old := trial.probation.roll_back(trainer.optimizers))
            order = dataclasses.replace(trial.order, id=f"{trial.order.id}-rollback")
            self.finish(order, rolled_back(trial.report, reason, trainer.global_step, old))
        elif trial.steps_left <= 0 and not trial.band.strikes:
            self.trial = None

    def _check(self, order: MigrationOrder) -> None:
        check_optimizer_index(self._trainer, order)
        parse_order(order)


def check_optimizer_index(trainer: Trainer, order: MigrationOrder) -> None:
    if order.optimizer >= (count := len(trainer.optimizers)):
        raise ConfigurationError(f"optimizer={order.optimizer} does not exist: the run has {count}, counted from 0.")


def schedulers_of(trainer: Trainer, optimizer: torch.optim.Optimizer) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs if config.scheduler.optimizer is optimizer]


def replace_optimizer(trainer: Trainer, old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Also where the module keeps it in an attribute, by itself or in a list, as manual optimization may."""
    if new is old:
        return
    module, before = trainer.lightning_module, list(trainer.optimizers)
    trainer.strategy.optimizers = [new if each is old else each for each in before]
    # Lightning has made new wrappers for all of them, and a step through an old wrapper would not be counted.
    wrappers = module.optimizers()
    rewrapped: dict[Any, Any] = dict(zip(before, wrappers if isinstance(wrappers, list) else [wrappers], strict=True))

    def current(value: Any) -> Any:
        if not isinstance(value, torch.optim.Optimizer):
            return value
        return new if value is old else rewrapped.get(getattr(value, "optimizer", None), value)

    for name, value in list(vars(module).items()):
        several = type(value) in (list, tuple) and value and isinstance(value[0], torch.optim.Optimizer)
        vars(module)[name] = type(value)(map(current, value)) if several else current(value)
    old.state.clear()
