"""The backward passes that add up to one optimizer's gradient."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from raygrad import torch_private
from raygrad.probes.transfer import Measurement
from raygrad.stats.local import local
from raygrad.stats.weight_stats import WeightStats


@dataclass(slots=True)
class Pass:
    """One backward pass. Its tensors are on the host."""

    batch_idx: int
    samples: float
    sample_ids: Any
    loss: Tensor | None
    loss_factor: float  # Lightning divides the loss by the number of batches that it accumulates
    scale: Tensor | None
    averages: bool  # it ends with `.grad` averaged over the ranks
    order: list[int] | None = None
    own: Measurement | None = None  # of the gradients that it added to, earlier passes included
    failed_module: str | None = None


class Accumulation:
    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self._witness: tuple[Tensor, weakref.ref[Tensor], int] | None = None

    def add(self, backward: Pass, parameter: Tensor | None) -> None:
        """`parameter` is any of the optimizer's that the pass reached."""
        self.passes.append(backward)
        if parameter is not None and parameter.grad is not None:
            self._witness = parameter, weakref.ref(parameter.grad), torch_private.version_of(parameter.grad)

    def forget_if_zeroed(self) -> None:
        """Under manual optimization a pass may be thrown away, as a GAN's generator pass is for the discriminator."""
        if self._witness:
            parameter, gradient, version = self._witness
            now = parameter.grad
            untouched = now is not None and now is gradient() and torch_private.version_of(now) == version
            # Zeroed in place, or only clipped? Nothing but the values can tell, and reading them waits for a GPU.
            if now is None or not (untouched or _holds_anything(now)):
                self.take()

    def take(self) -> list[Pass]:
        passes, self.passes, self._witness = self.passes, [], None
        return passes


def _holds_anything(gradient: Tensor) -> bool:
    stats = WeightStats.of(local(gradient))
    return stats.norm != 0 or stats.nonfinite > 0


def own_is_mixed(passes: list[Pass]) -> bool:
    """Whether a pass added this rank's gradient to an average, after which the two cannot be told apart."""
    return any(backward.averages for backward in passes[:-1])
