"""The callback that changes the optimizer of a live run."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from raygrad.callbacks.base import RunCallback
from raygrad.callbacks.migration_resume import Resumer
from raygrad.callbacks.migration_rules import OnAlert, OnPlateau
from raygrad.callbacks.migration_runner import Runner
from raygrad.callbacks.migration_trainer import check_optimizer_index
from raygrad.errors import ConfigurationError
from raygrad.health.alert import Alert
from raygrad.log import logger
from raygrad.migration import lineage
from raygrad.migration.agenda import Agenda, Request, check_probation, is_live, make_order, parse_schedule
from raygrad.migration.mailbox import Mailbox
from raygrad.migration.order import MigrationOrder
from raygrad.migration.registry import adapter_named, adapter_of
from raygrad.migration.report import MigrationReport
from raygrad.migration.voting import Voters

Rule = OnPlateau | OnAlert | Callable[[Any, Any], Any]


class OptimizerMigration(RunCallback):
    """Changes the optimizer on all ranks or on none, between two steps, and lets a resumed run change its class.

    With no arguments it serves `Run.migrate`, `raygrad migrate` and resuming.

    Args:
        schedule: From a time to a request: `{2000: "muon", "epoch 8": {"to": "sgd", "lr": 0.01}}`. A time is the
            optimizer steps, or the epochs, that are done. A list of requests serves several optimizers.
        rules: `OnPlateau`, `OnAlert`, or functions of the trainer and the module that return None or a request.
            They are called on every rank after each step, and rank 0's answer counts, each distinct one once.
        probation: For this many steps after a migration, go back if the loss or the gradient norm leaves its band.
            A request's own `probation` comes first.
        from_kind: The kind in a checkpoint from which it cannot be told, or a list with one an optimizer.
    """

    def __init__(
        self,
        schedule: Mapping[int | str, Any] | None = None,
        *,
        rules: Sequence[Rule] = (),
        probation: int = 0,
        from_kind: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self._entries = parse_schedule(schedule or {})
        self._rules: list[Any] = list(rules) if isinstance(rules, Sequence) else [rules]
        for rule in self._rules:
            if not (isinstance(rule, OnPlateau | OnAlert) or callable(rule)):
                raise ConfigurationError(
                    f"{rule!r} is no rule. Give OnPlateau, OnAlert or a function(trainer, module)."
                )
        self._probation = check_probation(probation)
        self._from_kind = from_kind
        for kind in [from_kind] if isinstance(from_kind, str) else from_kind or ():
            adapter_named(kind)
        self._agenda = Agenda(self._entries)
        self._resumer = Resumer(from_kind)
        self._runner: Runner | None = None
        self._mailbox: Mailbox[MigrationOrder] = Mailbox(Voters())
        self._is_first_batch = True
        self._stepped: set[int] = set()

    @property
    def reports(self) -> list[MigrationReport]:
        """This run's so far, oldest first, on every rank and whether or not Ray is up."""
        return list(self._agenda.done.values())

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._agenda, self._resumer = Agenda(self._entries), Resumer(self._from_kind)
            for rule in self._rules_of(OnPlateau).values():
                rule.state = rule.first_state()

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or self._runner:
            return
        self._resumer.note_checkpoint(checkpoint)
        record = lineage.read_record(checkpoint)
        if "agenda" in record:
            self._agenda.load_state_dict(record["agenda"])
            for number, rule in self._rules_of(OnPlateau).items():
                rule.state = dict(record["plateaus"].get(number, rule.state))

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.session.accept_orders()
        self.session.on_alert(functools.partial(self._hear_alert, trainer))
        requests = [rule.request for rule in self._rules if isinstance(rule, OnPlateau | OnAlert)]
        for order in [*(entry.order for entry in self._entries), *(make_order("", each) for each in requests)]:
            check_optimizer_index(trainer, order)
            adapter_of(trainer.optimizers[order.optimizer])
        self._resumer.before_state_is_loaded(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        voters = Voters.on_host(trainer.world_size)
        self._mailbox = Mailbox(voters)
        code_rates = self._resumer.code_rates()
        self._runner = Runner(trainer, self._agenda, voters, self._probation, self._tell, code_rates)
        self._resumer.after_state_is_loaded(trainer, self._runner)
        for order in self.session.earlier_orders:
            self._receive(order)
        self._is_first_batch = True

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if runner := self._runner:
            if self._is_first_batch:
                self._drop_past(trainer, mid_epoch=batch_idx > 0)
            runner.carry_out_due(trainer.current_epoch)
            runner.accumulating, self._stepped = set(range(len(trainer.optimizers))), set()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if (runner := self._runner) and optimizer in trainer.optimizers:
            self._stepped.add(index := trainer.optimizers.index(optimizer))
            runner.before_step(index, optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not (runner := self._runner):
            return
        runner.readings.note_batch(outputs, stepped=bool(self._stepped))
        if not self._stepped:
            return
        runner.accumulating -= self._stepped
        if runner.trial and runner.trial.report.optimizer in self._stepped:
            runner.judge_step()
        for number, rule in enumerate(self._rules):
            if callable(rule) and (request := rule(trainer, pl_module)):
                self._ask(trainer, number, request, rounds=1)
        self._mailbox.orders += self.session.take_orders()
        for order in self._mailbox.round():
            self._receive(order)
        epoch_is_over = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        runner.carry_out_due(trainer.current_epoch + epoch_is_over)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._runner and not trainer.sanity_checking:
            self._check_plateaus(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._check_plateaus(trainer)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[lineage.KEY] = {
            "version": lineage.VERSION,
            "optimizers": self._resumer.describe(trainer),
            "agenda": self._agenda.state_dict(on_their_way=self._mailbox.orders),
            "trial": self._runner.trial.state_dict() if self._runner and self._runner.trial else None,
            "plateaus": {number: dict(rule.state) for number, rule in self._rules_of(OnPlateau).items()},
        }

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (runner := self._runner):
            return
        self._mailbox.orders += self.session.take_orders()
        for order in self._mailbox.close():
            self._receive(order)
        for order in list(self._agenda.waiting):
            if is_live(order):
                runner.finish(order, runner.refuse(order, "training ended first"))
            elif trainer.is_global_zero:
                logger.info("Training ended before the migration to %s. A resumed run carries it out.", order.to)
        if (group := self._mailbox.voters.group) is not None:
            dist.destroy_process_group(group)
        self._let_go()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._let_go()

    def _drop_past(self, trainer: Trainer, mid_epoch: bool) -> None:
        self._is_first_batch = False
        # Lightning counts an epoch that max_steps cut short as done, so only the agenda can tell if one has begun.
        begun = mid_epoch and not self._agenda.was_restored
        for entry in self._agenda.drop_past(trainer.global_step, trainer.current_epoch + begun):
            if trainer.is_global_zero:
                logger.info("The schedule's entry at %s %d is past, and does not fire.", entry.unit, entry.count)

    def _let_go(self) -> None:
        if self._runner:
            self._runner.gradients.close()
        self._runner, self._mailbox = None, Mailbox(Voters())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("_runner", "_mailbox", "_resumer"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._mailbox, self._resumer = Mailbox(Voters()), Resumer(self._from_kind)

    def _receive(self, order: MigrationOrder) -> None:
        if order.id in self._agenda.done:  # asked again after a restart
            self._tell(order.id, self._agenda.done[order.id])
        self._agenda.add(order)

    def _tell(self, order_id: str, report: MigrationReport) -> None:
        self.session.report_migration(order_id, dataclasses.replace(report, ranks=1))

    def _rules_of(self, kind: type) -> dict[int, Any]:
        return {number: rule for number, rule in enumerate(self._rules) if isinstance(rule, kind)}

    def _check_plateaus(self, trainer: Trainer) -> None:
        for number, rule in self._rules_of(OnPlateau).items():
            metrics = trainer.callback_metrics  # on every rank, since reading them may reduce them
            if trainer.is_global_zero and rule.has_plateaued(metrics):
                self._ask(trainer, number, rule.request, rounds=2)

    def _hear_alert(self, trainer: Trainer, alert: Alert) -> None:
        for number, rule in self._rules_of(OnAlert).items():
            if rule.matches(alert):
                self._ask(trainer, number, rule.request, rounds=0)

    def _ask(self, trainer: Trainer, number: int, request: Request, rounds: int) -> None:
        """The order names the step at which the ranks will have it, so that a resumed run keeps to that step."""
        order_id = f"rule-{number}-{hashlib.sha256(repr(request).encode()).hexdigest()[:8]}"
        asked = self._agenda.knows(order_id) or any(order.id == order_id for order in self._mailbox.orders)
        if trainer.is_global_zero and not asked:
            step = trainer.global_step + (rounds if trainer.world_size > 1 else 0)
            try:
                self._mailbox.orders.append(make_order(order_id, request, step))
            except ConfigurationError:  # the ranks refuse it together, and the run goes on
                self._mailbox.orders.append(make_order(order_id, repr(request), step))
