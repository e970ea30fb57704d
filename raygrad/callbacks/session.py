"""One Trainer's connection to its run: begun at the start of training, closed at the end of fit."""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, override

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from raygrad.callbacks import meeting
from raygrad.callbacks.announcer import Announcer
from raygrad.callbacks.either import Attendant
from raygrad.cluster import worker
from raygrad.cluster.couriers import FigureCourier, MigrationCourier, Unfinished
from raygrad.errors import ConfigurationError, RunFolderError, TrainingStopped
from raygrad.health.alert import Alert
from raygrad.health.silence import Place
from raygrad.log import logger
from raygrad.migration.order import MigrationOrder
from raygrad.migration.report import MigrationReport
from raygrad.run import Run
from raygrad.store import attempts
from raygrad.store.attempts import Lineage
from raygrad.store.manifest import FORMAT, Attempt
from raygrad.torch_private import WRAPPED_MODULES

_CHECKPOINT_KEY = "raygrad_run"
# Seconds of silence from the actors that a checkpoint, and the end of fit, put up with.
_CHECKPOINT_PATIENCE = 2.0
_CLOSING_PATIENCE = 15.0


class Session(Attendant):
    """raygrad's callbacks add this one to their Trainer, ahead of all others, and share it."""

    def __init__(self) -> None:
        self.parameters: dict[str, nn.Parameter] = {}
        self.frozen_at_start: list[nn.Parameter] = []
        self.announcer = Announcer()
        self._settings: dict[str, Any] = {}
        self._on_begin: list[Callable[[Path], None]] = []
        self._lineage: Lineage | None = None
        self._resumed = False
        self._meeting: meeting.Meeting | None = None
        self._figures: FigureCourier | None = None
        self._migrations: MigrationCourier | None = None
        self._progress = (0, 0)
        self._module: int | None = None

    @classmethod
    def of(cls, trainer: Trainer) -> "Session":
        if trainer.world_size > 1 and not torch.distributed.is_initialized():
            raise ConfigurationError(
                f"raygrad's callbacks need torch.distributed, which {type(trainer.strategy).__name__} does not use."
            )
        return cls.added_to(trainer)

    def configure(self, **settings: Any) -> None:
        """Set fields of the next `Attempt`."""
        self._settings |= settings

    def on_begin(self, function: Callable[[Path], None]) -> None:
        self._on_begin.append(function)

    def on_alert(self, function: Callable[[Alert], None]) -> None:
        """Have it called on rank 0's training thread, at the end of a batch."""
        self.announcer.listeners.append(function)

    def accept_orders(self) -> None:
        self.configure(takes_orders=True)

    @property
    def earlier_orders(self) -> list[MigrationOrder]:
        """On every rank, after a restart: the live requests that are still open, or that the restart has undone."""
        return self._meeting.earlier_orders if self._meeting else []

    def take_orders(self) -> list[MigrationOrder]:
        """The live requests that the migration actor has sent to rank 0 since the last call."""
        return self._migrations.take_orders() if self._migrations else []

    def report_migration(self, order_id: str, report: MigrationReport) -> None:
        """Every rank calls this with its own report."""
        if self._migrations:
            self._migrations.send(order_id, report)

    def send(self, step: int, figures: Unfinished) -> None:
        if self._figures:
            self._figures.send(step, figures)

    @torch.compiler.disable
    def enter(self, phase: str, trainer: Trainer, batch_idx: int | None = None) -> None:
        """Note where this rank is, in case it is the last place."""
        if self._figures:
            batch_idx = self._figures.place.batch_idx if batch_idx is None else batch_idx
            batches, phases = self._progress
            self._progress = progress = (batches + 1, 0) if phase == "forward" else (batches, phases + 1)
            self._figures.place = Place(phase, trainer.global_step, trainer.current_epoch, batch_idx, progress)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.announcer.speaks, self._progress = trainer.is_global_zero, (0, 0)
        if self._module != id(pl_module) and not self._resumed:
            self._lineage = None  # another model's levels say nothing of this one's
        self._module = id(pl_module)
        # Now, because after any forward pass FSDP2 may have its gathered copies in the parameters' places.
        self.parameters = {
            ".".join(part for part in name.split(".") if part not in WRAPPED_MODULES): parameter
            for name, parameter in pl_module.named_parameters()
        }
        self.frozen_at_start = [parameter for parameter in self.parameters.values() if not parameter.requires_grad]

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lineage = self._lineage if trainer.global_step else None
        goes_on = not self._resumed and not worker.current()
        folder = lineage.folder if lineage and goes_on else meeting.choose_folder(trainer)
        shapes = {
            name: [] if nn.parameter.is_lazy(parameter) else list(parameter.shape)
            for name, parameter in self.parameters.items()
        }
        attempt = Attempt(trainer.global_step, [], **self._settings)
        self._meeting = met = meeting.meet(trainer, folder, shapes, attempt, lineage)
        self._lineage, self._resumed = None, False
        if met is None:
            return
        for function in self._on_begin:
            function(met.run.folder)
        rank, announcer = trainer.global_rank, self.announcer
        place = Place("data loading", trainer.global_step, trainer.current_epoch, 0, (0, 0))
        self._figures = FigureCourier(
            met.connect(), met.run, rank, met.node_size, len(shapes), place, announcer.hear, announcer.warn
        )
        self._figures.series = lineage.series if lineage else None
        if attempt.takes_orders:
            self._migrations = MigrationCourier(
                met.connect(), met.run, rank, trainer.world_size, announcer.report, announcer.warn
            )

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.enter("forward", trainer, batch_idx)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self.enter("backward", trainer)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self.enter("optimizer step", trainer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.enter("data loading", trainer, batch_idx + 1)
        if self._figures:
            self._figures.channel.check()
        self.announcer.hand_over(trainer.loggers)

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.enter("validation", trainer, batch_idx)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.enter("data loading", trainer)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._figures and self._meeting:
            self.enter("checkpoint", trainer)
            if migrations := self._migrations:  # a run resumed from here would not report them again
                migrations.channel.wait_until(lambda: not migrations.unstored, _CHECKPOINT_PATIENCE, _CLOSING_PATIENCE)
            series = self._figures.wait_for_series(_CHECKPOINT_PATIENCE)
            self._lineage = Lineage(self._meeting.run.folder, self._meeting.run.attempt, series)
        if lineage := self._lineage:
            # Strings, numbers and tensors only, so that the checkpoint loads with weights_only=True.
            checkpoint[_CHECKPOINT_KEY] = {
                "format": FORMAT,
                "folder": str(lineage.folder),
                "attempt": lineage.attempt,
                "series": torch.frombuffer(bytearray(lineage.series), dtype=torch.uint8) if lineage.series else None,
            }

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._meeting or trainer.state.fn != "fit":
            return
        self._lineage, self._resumed = None, True
        if saved := checkpoint.get(_CHECKPOINT_KEY):
            if saved["format"] > FORMAT:
                raise RunFolderError(f"The checkpoint is from a newer raygrad (format {saved['format']}). Upgrade.")
            series = None if saved["series"] is None else saved["series"].cpu().numpy().tobytes()
            self._lineage = Lineage(Path(saved["folder"]), saved["attempt"], series)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(trainer, "finished", _CLOSING_PATIENCE)
        trainer.strategy.barrier()  # so that the run is complete on every rank

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        is_orderly = isinstance(exception, worker.Stopped | TrainingStopped)
        patience = _CLOSING_PATIENCE if is_orderly else _CHECKPOINT_PATIENCE
        if worker.current() and not is_orderly:
            self.announcer.speaks = False  # the cause comes first, and a restart replays the steps that lack figures
        # A launch may yet start again, so its driver says when the run has ended.
        self._close(trainer, "running" if worker.current() else "failed", patience)

    def _close(self, trainer: Trainer, state: Any, patience: float) -> None:
        met, figures, migrations = self._meeting, self._figures, self._migrations
        self._meeting = self._figures = self._migrations = None
        if met and figures:
            if migrations:
                migrations.wait_to_close(patience)
            complete = figures.wait_to_close(patience)
            self._lineage = Lineage(met.run.folder, met.run.attempt, figures.series)
            if trainer.is_global_zero:
                self._sign_off(met, state, trainer.global_step, complete)
        self.announcer.close(trainer.loggers)
        self.announcer, self._settings, self._on_begin = Announcer(), {}, []

    def _sign_off(self, met: meeting.Meeting, state: Any, end_step: int, complete: bool) -> None:
        if met.relay:
            met.relay.release() if complete else met.relay.stop()
        if not complete:
            self.announcer.warn("its Ray actors do not answer")
        try:
            worker.beside_run_folder(attempts.end, met.run.folder, met.run.attempt, state, end_step)
            dropped = worker.beside_run_folder(operator.attrgetter("dropped_steps"), Run(met.run.folder))
        except (OSError, RunFolderError) as error:
            self.announcer.warn(f"the run folder cannot be written ({error})")
            return
        if self.announcer.speaks and (dropped or self.announcer.warned):
            cause = f" Ray would not stay up: {met.relay.failure}" if met.relay and met.relay.failure else ""
            logger.warning("raygrad dropped the figures of %d steps.%s", dropped, cause)
