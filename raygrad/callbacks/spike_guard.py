"""The callback that keeps a bad step from harming the run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, override

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from raygrad import arguments
from raygrad.callbacks.guarding import Guarding, GuardOptions
from raygrad.callbacks.monitors import Monitor
from raygrad.callbacks.recording import GradientOptions
from raygrad.callbacks.terrain import shows_tensors
from raygrad.errors import ConfigurationError
from raygrad.guard.ledger import Ledger
from raygrad.health.alert import Alert

_ROLLBACK_INTERVAL = 100


class SpikeGuard(Monitor):
    """Skips a step whose gradient spikes or is not finite. If only some ranks' are not finite, it leaves those out.

        L.Trainer(callbacks=[raygrad.SpikeGuard()]).fit(model)

    Args:
        action: What becomes of a spike: "skip" the step, or "clip" the gradient to its recent level.
        threshold: The least multiple of the norm's recent level that is a spike. A noisy norm needs more.
        rollback: Steps between snapshots in host memory, or True for 100. If the loss stays high, training goes back
            to the last good one and on with later batches.
        max_skips: This many skipped steps in a row stop training, with a checkpoint and `TrainingStopped`.
        max_rollbacks: So does a high loss after this many rollbacks in a row.
        save_batches: Save each batch that was at fault in the run folder.
        on_alert: Called on rank 0 with each of the run's alerts, on a background thread.
    """

    def __init__(
        self,
        action: Literal["skip", "clip"] = "skip",
        *,
        threshold: float = 4.0,
        rollback: int | bool | None = None,
        max_skips: int = 50,
        max_rollbacks: int = 3,
        save_batches: bool = False,
        on_alert: Callable[[Alert], object] | None = None,
    ) -> None:
        super().__init__(on_alert, log_layers=False)
        if action not in ("skip", "clip"):
            raise ConfigurationError(f"action={action!r} cannot work: give 'skip' or 'clip'.")
        if isinstance(rollback, bool):
            rollback = _ROLLBACK_INTERVAL if rollback else None
        self._options = GuardOptions(
            action == "clip",
            arguments.number("threshold", threshold, above=1),
            arguments.count("rollback", rollback),
            arguments.required_count("max_rollbacks", max_rollbacks),
            save_batches,
        )
        self._ledger = Ledger(arguments.required_count("max_skips", max_skips))
        self._guarding: Guarding | None = None
        self._this_folder: Path | None = None

    @property
    def counts(self) -> dict[str, int]:
        """How often it has acted, by the kind of alert: on every rank, whether or not Ray is up, and across resumes."""
        return dict(self._ledger_now().counts)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if not shows_tensors(trainer.strategy):
            raise ConfigurationError(
                f"SpikeGuard cannot work under {type(trainer.strategy).__name__}, which hides the gradients. Use DDP, "
                "raygrad.ShardedStrategy, or FSDP2 through ModelParallelStrategy."
            )
        recorder = self._join(trainer, pl_module)
        recorder.gradients = recorder.gradients or GradientOptions(None, None, None)
        self._this_folder = None
        self.session.on_begin(lambda folder: setattr(self, "_this_folder", folder))
        if not trainer.global_step:  # a checkpoint is loaded later
            self._ledger = Ledger(self._ledger.patience)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._guarding = Guarding(trainer, self._options, self._ledger, self._this_folder)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._guarding:
            self._guarding.start_batch(batch, batch_idx)

    @override
    @torch.compiler.disable
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._guarding:
            self._guarding.inquiry.start_backward(loss)

    @override
    @torch.compiler.disable
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._guarding:
            self._guarding.start_step(optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._guarding:
            self._guarding.end_batch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._guarding:
            self._guarding.finish()
        self._let_go()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._let_go()

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._ledger_now().state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._ledger.load_state_dict(state_dict)

    def _ledger_now(self) -> Ledger:
        return self._guarding.ledger_now() if self._guarding else self._ledger

    def _let_go(self) -> None:
        if self._guarding:
            self._guarding.detach()
        self._guarding = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_guarding": None}
