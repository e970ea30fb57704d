"""Small sums over tensors, in full precision, and random numbers that leave the global generators alone."""

import math
import random
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from raygrad.checking.torch_private import map_tensors
from raygrad.optim.piece import real as real


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max((dtype.to_real() for dtype in dtypes), key=lambda dtype: torch.finfo(dtype).eps)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def norm(tensor: Tensor, order: float = 2) -> float:
    if order == math.inf:
        return max(abs(bound.item()) for bound in torch.aminmax(tensor))
    return torch.linalg.vector_norm(real(tensor.detach()), dtype=torch.float64).item()


def rms(tensor: Tensor) -> float:
    """Of the finite values: a mask's infinities say nothing of the scale."""
    size = norm(tensor)
    return (size if math.isfinite(size) else norm(tensor.nan_to_num(0, 0, 0))) / math.sqrt(tensor.numel())


def dot(gradient: Tensor, direction: Tensor) -> float:
    """An element that does not move counts for nothing, even if its gradient is not finite."""
    gradient, direction = gradient.double().flatten(), direction.double().flatten()
    product = torch.dot(gradient, direction).item()
    return product if math.isfinite(product) else torch.dot(gradient.where(direction != 0, 0), direction).item()


def tensors_of(nest: Any, where: Callable[[Tensor], bool]) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, nest)  # type: ignore[func-returns-value]
    return list(filter(where, found))


class Dice:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def normal(self, like: Tensor) -> Tensor:
        """Shaped like a real tensor, and at least float32."""
        generator = torch.Generator(like.device).manual_seed(self._random.getrandbits(63))
        values = torch.randn(like.shape, generator=generator, device=like.device, dtype=torch.float32)
        return values.to(torch.promote_types(like.dtype, torch.float32))

    def weights(self, like: Tensor) -> Tensor:
        """Of either sign and never near zero, so that no term of a sum is lost and none cancels another."""
        values = self.normal(like)
        return (values.tanh() + torch.ones_like(values).copysign(values)).to(like.dtype)

    def weight(self) -> float:
        return self._random.choice((-1, 1)) * self._random.uniform(1, 2)
