"""Running a batch again, to find the first module whose output is not finite."""

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from raygrad.probes.batches import tensors_in
from raygrad.probes.shares import local


class Replay:
    """Made at the start of a batch."""

    def __init__(self, trainer: Trainer, batch: Any, batch_idx: int) -> None:
        self._trainer, self._batch, self._batch_idx = trainer, batch, batch_idx
        device = trainer.strategy.root_device
        self._gpus = [device] if device.type == "cuda" else []
        self._cpu_random = torch.get_rng_state()
        self._gpu_random = [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]

    def failed_module(self, loss: Tensor) -> str | None:
        """Every rank calls this before the weights change, and all replay or none: the step may hold collectives."""
        failed_here = not bool(local(loss).isfinite().all())
        if not self._trainer.strategy.reduce_boolean_decision(failed_here, all=False):
            return None
        module, failed = self._trainer.lightning_module, list[str]()
        takes_index = len(inspect.signature(module.training_step).parameters) > 1
        with self._as_before(module), contextlib.ExitStack() as hooks:
            for name, part in module.named_modules():
                hooks.enter_context(part.register_forward_hook(partial(_check_output, failed, name)))
            module.training_step(self._batch, *[self._batch_idx] * takes_index)
        if not failed_here:
            return None
        if any(tensor.isnan().any() for tensor in tensors_in(self._batch)):
            return "the data loader (the batch holds NaN)"
        return next((name for name in failed if name), "training_step itself, after all modules")

    @contextlib.contextmanager
    def _as_before(self, module: LightningModule) -> Iterator[None]:
        """The same random numbers and precision as the first time, and no trace left in logs or buffers."""
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        with (
            torch.random.fork_rng(self._gpus),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            self._trainer.precision_plugin.train_step_context(),
            mock.patch.object(module, "log"),
        ):
            torch.set_rng_state(self._cpu_random)
            for gpu, state in zip(self._gpus, self._gpu_random, strict=True):
                torch.cuda.set_rng_state(state, gpu)
            try:
                yield
            finally:
                for buffer, before in buffers:
                    buffer.copy_(before)


def _check_output(failed: list[str], name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
    if any(not local(tensor).isfinite().all() for tensor in tensors_in(output) if not tensor.is_sparse):
        failed.append(name)
