"""The monitors' shared callback, which follows each step through Lightning's hooks and hands its figures over."""

import functools
from collections.abc import Callable
from typing import Any, override

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from raygrad.callbacks.either import Attendant
from raygrad.callbacks.recording import GradientOptions, Recording, WeightOptions
from raygrad.callbacks.replay import Replay
from raygrad.callbacks.session import Session
from raygrad.log import logger
from raygrad.probes.draft import Draft


def _harmless[Hook: Callable[..., None]](hook: Hook) -> Hook:
    """A fault in watching costs figures, never the run."""

    @torch.compiler.disable
    @functools.wraps(hook)
    def guarded(self: "Recorder", *args: Any, **kwargs: Any) -> None:
        try:
            hook(self, *args, **kwargs)
        except Exception as error:
            self.give_up(error)

    return guarded


class Recorder(Attendant):
    def __init__(self) -> None:
        self.gradients: GradientOptions | None = None
        self.weights: WeightOptions | None = None
        self.replay: Replay | None = None
        self._recording: Recording | None = None

    @property
    def draft(self) -> Draft | None:
        return self._recording.draft if self._recording else None

    def give_up(self, error: Exception) -> None:
        logger.warning("raygrad stops measuring on this rank. Training goes on.", exc_info=error)
        self._detach()

    @override
    @_harmless
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.gradients or self.weights:
            self._recording = Recording(trainer, Session.of(trainer), self.gradients, self.weights, self.give_up)

    @override
    @_harmless
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._recording:
            self._recording.start_batch(batch, batch_idx)

    @override
    @_harmless
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._recording:
            self._recording.start_backward(loss)

    @override
    @_harmless
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recording:
            self._recording.end_backward(self.replay.failed_module if self.replay else None)

    @override
    @_harmless
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._recording:
            self._recording.start_step(optimizer)

    @override
    @_harmless
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._recording:
            self._recording.end_batch()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._interrupt_timing()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._interrupt_timing()

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset()

    @override
    @_harmless
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            if self._recording:
                self._recording.abandon_step()
        finally:
            self._reset()

    def _interrupt_timing(self) -> None:
        if self._recording:
            self._recording.stopwatch.lose_track()

    def _detach(self) -> None:
        if self._recording:
            self._recording.detach()
        self._recording = None

    def _reset(self) -> None:
        self._detach()
        self.gradients = self.weights = self.replay = None
