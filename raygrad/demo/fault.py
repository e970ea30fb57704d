"""The fault that the demo plants: one rank's backward pass makes a NaN in one layer, as a faulty GPU might."""

import math
from typing import Any, override

import lightning as L
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


class NaNInBackward(L.Callback):
    def __init__(self, step: int, rank: int, layer: str) -> None:
        self._when, self._layer = (step, rank), layer
        self._hook: RemovableHandle | None = None

    @override
    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        if self._hook:
            self._hook.remove()
        if (trainer.global_step, trainer.global_rank) == self._when:
            self._hook = pl_module.get_submodule(self._layer).register_forward_hook(_spoil_gradient)


def _spoil_gradient(layer: nn.Module, inputs: Any, output: Tensor) -> None:
    output.register_hook(lambda gradient: gradient * math.nan)
