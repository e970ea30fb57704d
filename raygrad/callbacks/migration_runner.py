"""Carrying out the orders of one fit, on one rank, at the boundaries between optimizer steps."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer

from raygrad.callbacks.migration_gradients import LastGradients
from raygrad.callbacks.migration_rates import RateKeeper
from raygrad.callbacks.migration_readings import Readings
from raygrad.callbacks.migration_trainer import check_clipping, check_optimizer_index, replace_optimizer, schedulers_of
from raygrad.errors import MigrationError
from raygrad.log import logger
from raygrad.migration.agenda import Agenda, parse_order
from raygrad.migration.code_rates import CodeRates
from raygrad.migration.migration import Migration, aborted
from raygrad.migration.order import MigrationOrder
from raygrad.migration.probation import Band, Probation, rolled_back
from raygrad.migration.report import MigrationReport, MigrationStatus
from raygrad.migration.snapshot import Snapshot
from raygrad.migration.target import Target
from raygrad.migration.trial import Trial
from raygrad.migration.voting import Voters

# A source with no state has only its last gradient to go by. One that is missing or was skipped is worth a short wait.
_MOST_WATCHED_STEPS = 16


class Runner:
    """Every rank makes the same calls, and so gives the same reports."""

    def __init__(
        self,
        trainer: Trainer,
        agenda: Agenda,
        voters: Voters,
        probation: int,
        tell: Callable[[str, MigrationReport], None],
        code_rates: Sequence[CodeRates],
    ) -> None:
        self._trainer, self._agenda, self._voters = trainer, agenda, voters
        self._probation, self._tell = probation, tell
        self.readings = Readings(voters)
        self.trial: Trial | None = None
        self.accumulating: set[int] = set()
        """The optimizers that have not stepped since the last batch began."""
        self._watching_since: dict[str, int] = {}
        self.gradients = LastGradients(trainer.optimizers)
        self._keepers = [RateKeeper(trainer, *each) for each in zip(trainer.optimizers, code_rates, strict=True)]

    def carry_out_due(self, epochs_done: int) -> None:
        held_up = set(self.accumulating)
        for order in self._agenda.due(self._trainer.global_step, epochs_done):
            # A probation that is a step from failing gets that step.
            if order.optimizer in held_up or (self.trial and self.trial.band.strikes):
                continue
            with self.gradients.in_place():
                report = self.carry_out(order)
            if report is None:
                held_up.add(order.optimizer)
            else:
                self.finish(order, report)
        self.gradients.forget()

    def finish(self, order: MigrationOrder, report: MigrationReport) -> None:
        report = dataclasses.replace(report, optimizer=order.optimizer)
        self._watching_since.pop(order.id, None)
        self._agenda.finish(order, report)
        self._tell(order.id, report)

    def refuse(self, order: MigrationOrder, reason: str) -> MigrationReport:
        optimizers = self._trainer.optimizers
        optimizer = optimizers[order.optimizer] if order.optimizer < len(optimizers) else None
        return aborted(optimizer, order.to, reason, self._trainer.global_step, self._voters.size)

    def carry_out(
        self, order: MigrationOrder, target: Target | None = None, schedulers: list[Any] | None = None
    ) -> MigrationReport | None:
        """None if it must wait for a gradient. With a `target` of the caller's it neither waits nor is on probation."""
        trainer, steps, model = self._trainer, self._trainer.global_step, self._trainer.lightning_module
        try:
            self._voters.vote("reading the request", lambda: self._check(order))
            parsed, probation = (target, 0) if target else parse_order(order, self._probation)
            old = trainer.optimizers[order.optimizer]
            self._keepers[order.optimizer].follow(old)
            schedulers = schedulers_of(trainer, old) if schedulers is None else schedulers
            skipped = self.gradients.were_skipped(order.optimizer)
            migration = Migration(old, parsed, schedulers, model, steps, self._voters, skipped=skipped)
            report = migration.prepare()
            self._voters.vote("checking the request", lambda: check_clipping(trainer, migration.new))
            watched = steps - self._watching_since.setdefault(order.id, steps)
            if migration.lacks_gradients and watched < _MOST_WATCHED_STEPS and steps and target is None:
                return None
            if order.dry_run:
                return dataclasses.replace(report, watched_steps=watched)
            kept = self._kept(lambda: Probation(migration, model, trainer.optimizers)) if probation else None
        except MigrationError as error:
            return self.refuse(order, str(error))
        report = dataclasses.replace(migration.commit(), watched_steps=watched, optimizer=order.optimizer)
        replace_optimizer(trainer, old, migration.new)
        self._keepers[order.optimizer].note_switch(migration.new, migration.rates.factors, schedulers)
        notes = [f"this ends the probation of the switch at step {self.trial.report.step}"] if self.trial else []
        self.trial = None
        if kept:
            self.trial = Trial(order.id, report, kept, Band(self.readings.recent_losses()), probation, kept.settings)
            notes.append(f"on probation for {probation} steps")
        return dataclasses.replace(report, notes=(*report.notes, *notes))

    def resume_trial(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        snapshot = self._kept(lambda: Snapshot(trainer.lightning_module, trainer.optimizers))
        self.trial = Trial.from_state(state, snapshot)
        if trainer.is_global_zero:
            logger.info("The probation of %s goes on for %d steps.", self.trial.report.to_kind, self.trial.steps_left)

    def before_step(self, index: int, optimizer: torch.optim.Optimizer) -> None:
        if self.trial and self.trial.report.optimizer == index:
            self.readings.note_gradients(optimizer, getattr(self._trainer.precision_plugin, "scaler", None))
        is_manual = not self._trainer.lightning_module.automatic_optimization
        self.gradients.before_step(index, optimizer, copy=is_manual and bool(self._watching_since))
        self._keepers[index].follow(optimizer)

    def judge_step(self) -> None:
        """After each step of the optimizer that is on probation."""
        trial = self.trial
        assert trial is not None
        trial.steps_left -= 1
        skipped = self.gradients.were_skipped(trial.report.optimizer)
        if reason := trial.band.judge(*self.readings.last_step(skipped)):
            self.trial = None
            self._go_back(trial, reason)
        elif trial.steps_left <= 0 and not trial.band.strikes:
            self.trial = None

    def _go_back(self, trial: Trial, reason: str) -> None:
        trainer, index = self._trainer, trial.report.optimizer
        order = MigrationOrder(f"{trial.order_id}-rollback", trial.report.from_kind, optimizer=index)
        new, report = trainer.optimizers[index], trial.report
        self._keepers[index].follow(new)
        if isinstance(trial.kept, Probation):
            replace_optimizer(trainer, new, old := trial.kept.roll_back(trainer.optimizers))
            self._keepers[index].note_switch(old, trial.kept.inverse_factors, list(trial.kept.schedulers))
            note = f"the weights and {report.from_kind} are back as they were at step {report.step}"
        else:
            trial.kept.restore(trainer.optimizers)
            new.zero_grad()  # the gradients are of the weights that went wrong
            back = self.carry_out(order, trial.way_back(new))
            assert back is not None
            outcome = f"could not return: {back.reason}" if back.status == MigrationStatus.ABORTED else "is back"
            note = f"the weights are as they were at step {report.step}, and {report.from_kind} {outcome}"
        self.readings.forget()  # the failed steps must not widen the next band
        self.finish(order, rolled_back(report, reason, trainer.global_step, note))

    def _check(self, order: MigrationOrder) -> None:
        check_optimizer_index(self._trainer, order)
        parse_order(order)

    def _kept(self, take: Callable[[], Any]) -> Any:
        kept: list[Any] = []
        self._voters.vote("taking a snapshot", lambda: kept.append(take()))
        return kept[0]
