"""Running a batch again, to find the first module whose output is not finite."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, override
from unittest import mock

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from raygrad.arguments import taken_by
from raygrad.callbacks.either import Attendant
from raygrad.log import logger
from raygrad.probes.batches import tensors_in
from raygrad.stats.local import local


class Replay(Attendant):
    """Apart from the Recorder, which one rank alone may give up on, because the ranks vote here on every batch."""

    def __init__(self) -> None:
        self.enabled = False
        self.failed_module: str | None = None  # in this rank's last batch
        self._batch: tuple[Any, int] = (None, 0)
        self._random: list[Tensor] = []
        self._failed_here = False

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.enabled:
            self._batch = batch, batch_idx
            self._random = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus(pl_module))]

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._failed_here = self.enabled and not local(loss).isfinite().all()

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """All ranks replay or none, since the step may hold collectives."""
        self.failed_module = None
        if self.enabled and trainer.strategy.reduce_boolean_decision(self._failed_here, all=False):
            try:
                culprit = self._replay(pl_module)
                self.failed_module = culprit if self._failed_here else None
            except Exception:
                logger.warning("raygrad could not replay the batch. Training goes on.", exc_info=True)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.enabled, self._batch = False, (None, 0)

    def _replay(self, module: LightningModule) -> str:
        (batch, batch_idx), failed, negative = self._batch, list[str](), list[str]()
        with self._as_before(module), contextlib.ExitStack() as hooks:
            for name, part in list(module.named_modules())[1:]:
                hooks.enter_context(part.register_forward_hook(partial(_check_output, failed, negative, name)))
            call_training_step(module, batch, batch_idx)
        if any(tensor.isnan().any() for tensor in tensors_in(batch)):
            return "the data loader (the batch holds NaN)"
        # An output whose only fault is -inf is most often a mask.
        return [*failed, *negative[-1:], "training_step itself, after all modules"][0]

    @contextlib.contextmanager
    def _as_before(self, module: LightningModule) -> Iterator[None]:
        """The same random numbers and precision as the first time, and no trace left in logs or buffers."""
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        sharded = [part for part in module.modules() if isinstance(part, FSDPModule)]
        with (
            torch.random.fork_rng(_gpus(module)),
            # A step may take gradients itself, as for a penalty. FSDP2 would then expect a backward pass.
            torch.set_grad_enabled(not sharded),
            torch.compiler.set_stance("force_eager"),
            module.trainer.precision_plugin.train_step_context(),
            mock.patch.object(module, "log"),
        ):
            torch.set_rng_state(self._random[0])
            for gpu, state in zip(_gpus(module), self._random[1:], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            try:
                yield
            finally:
                for buffer, before in buffers:
                    buffer.detach().copy_(before)
                for part in sharded:
                    part.reshard()


def call_training_step(module: LightningModule, batch: Any, batch_idx: int) -> Any:
    """As Lightning does: with the index only if it takes one."""
    takes_index = len(taken_by(module.training_step)) > 1
    return module.training_step(batch, *[batch_idx] * takes_index)


def _gpus(module: LightningModule) -> list[torch.device]:
    return [module.device] if module.device.type == "cuda" else []


def _check_output(failed: list[str], negative: list[str], name: str, module: Any, inputs: Any, output: Any) -> None:
    for tensor in (local(tensor) for tensor in tensors_in(output) if not tensor.is_sparse):
        if not tensor.isfinite().all():
            (negative if (tensor.isfinite() | (tensor == -math.inf)).all() else failed).append(name)
