"""Carrying out the orders of one fit, on one rank, at the boundaries between optimizer steps."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from raygrad.callbacks.migration_readings import Readings
from raygrad.callbacks.migration_trainer import check_clipping, check_optimizer_index, replace_optimizer, schedulers_of
from raygrad.errors import MigrationError
from raygrad.log import logger
from raygrad.migration.agenda import Agenda, parse_order
from raygrad.migration.groups import parameters_of
from raygrad.migration.migration import Migration, aborted
from raygrad.migration.order import MigrationOrder
from raygrad.migration.probation import Band, Probation, rolled_back
from raygrad.migration.report import MigrationReport, MigrationStatus
from raygrad.migration.snapshot import Snapshot
from raygrad.migration.target import Target
from raygrad.migration.trial import Trial
from raygrad.migration.voting import Voters

# A source with no state has only its last gradient to go by. One that is missing or overflowed is worth a short wait.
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
    ) -> None:
        self._trainer, self._agenda, self._voters = trainer, agenda, voters
        self._probation, self._tell = probation, tell
        self.readings = Readings(voters)
        self.trial: Trial | None = None
        self.accumulating: set[int] = set()
        """The optimizers that have not stepped since the last batch began."""
        self._watching_since: dict[str, int] = {}
        self._watched_gradients: dict[torch.Tensor, torch.Tensor] = {}
        self._unscheduled: dict[int, MigrationReport] = {}

    def carry_out_due(self, epochs_done: int) -> None:
        held_up = set(self.accumulating)
        for order in self._agenda.due(self._trainer.global_step, epochs_done):
            # A probation that is a step from failing gets that step.
            if order.optimizer in held_up or (self.trial and self.trial.band.strikes):
                continue
            with self._with_watched_gradients():
                report = self.carry_out(order)
            if report is None:
                held_up.add(order.optimizer)
            else:
                self.finish(order, report)
        self._watched_gradients = {}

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
            schedulers = schedulers_of(trainer, old) if schedulers is None else schedulers
            migration = Migration(old, parsed, schedulers, model, steps, self._voters)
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
        notes = [f"this ends the probation of the switch at step {self.trial.report.step}"] if self.trial else []
        self.trial = None
        if kept:
            self.trial = Trial(order.id, report, kept, Band(self.readings.recent_losses()), probation, kept.settings)
            notes.append(f"on probation for {probation} steps")
        if (
            not (schedulers or target)
            and report.lr_before[0]
            and not math.isclose(report.lr_before[0], report.lr_after[0], rel_tol=0.2)
        ):
            self._unscheduled[order.optimizer] = report
        return dataclasses.replace(report, notes=(*report.notes, *notes))

    def resume_trial(self, state: Mapping[str, Any]) -> None:
        """The first snapshot is in no checkpoint, so the probation goes on from a new one."""
        trainer = self._trainer
        self.trial = Trial.from_state(state, self._kept(lambda: Snapshot(trainer.lightning_module, trainer.optimizers)))
        self._say("The probation of %s goes on, and can go back as far as this checkpoint.", self.trial.report.to_kind)

    def before_step(self, index: int, optimizer: torch.optim.Optimizer) -> None:
        if self.trial and self.trial.report.optimizer == index:
            self.readings.note_gradients(optimizer, getattr(self._trainer.precision_plugin, "scaler", None))
        if self._watching_since and not self._trainer.lightning_module.automatic_optimization:
            held = [each for each in parameters_of(optimizer) if each.grad is not None]
            self._watched_gradients |= {each: each.grad.clone() for each in held if each.grad is not None}
        if (report := self._unscheduled.get(index)) and float(optimizer.param_groups[0]["lr"]) != report.lr_after[0]:
            del self._unscheduled[index]
            self._say(
                "Something other than a scheduler has set the rate of %s to %.3g, from the %.3g of the migration. If "
                "your code computes rates for %s, it must now multiply them by %.3g.",
                *(report.to_kind, optimizer.param_groups[0]["lr"], report.lr_after[0], report.from_kind),
                report.lr_after[0] / report.lr_before[0],
            )

    def judge_step(self) -> None:
        """After each step of the optimizer that is on probation."""
        trial = self.trial
        assert trial is not None
        trial.steps_left -= 1
        if reason := trial.band.judge(*self.readings.last_step()):
            self.trial = None
            self._go_back(trial, reason)
        elif trial.steps_left <= 0 and not trial.band.strikes:
            self.trial = None

    def _go_back(self, trial: Trial, reason: str) -> None:
        trainer, index = self._trainer, trial.report.optimizer
        order = MigrationOrder(f"{trial.order_id}-rollback", trial.report.from_kind, optimizer=index)
        new, report = trainer.optimizers[index], trial.report
        if isinstance(trial.kept, Probation):
            replace_optimizer(trainer, new, trial.kept.roll_back(trainer.optimizers))
            note = f"the weights and {report.from_kind} are back as they were at step {report.step}"
        else:
            trial.kept.restore(trainer.optimizers)
            back = self.carry_out(order, trial.way_back(new))
            assert back is not None
            outcome = f"could not return: {back.reason}" if back.status == MigrationStatus.ABORTED else "is back"
            note = f"the weights are those that the run resumed with, and {report.from_kind} {outcome}"
        self.readings.forget()  # the failed steps must not widen the next band
        self._unscheduled.pop(index, None)
        self.finish(order, rolled_back(report, reason, trainer.global_step, note))

    def _check(self, order: MigrationOrder) -> None:
        check_optimizer_index(self._trainer, order)
        parse_order(order)

    def _kept(self, take: Callable[[], Any]) -> Any:
        kept: list[Any] = []
        self._voters.vote("taking a snapshot", lambda: kept.append(take()))
        return kept[0]

    @contextlib.contextmanager
    def _with_watched_gradients(self) -> Iterator[None]:
        """Manual optimization has zeroed the gradients by the end of the batch."""
        present = {parameter: parameter.grad for parameter in self._watched_gradients}
        try:
            for parameter, gradient in self._watched_gradients.items():
                parameter.grad = gradient
            yield
        finally:
            for parameter, own in present.items():
                parameter.grad = own

    def _say(self, message: str, *values: Any) -> None:
        if self._trainer.is_global_zero:
            logger.warning(message, *values)
