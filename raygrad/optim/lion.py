"""Lion (Chen et al. 2023, "Symbolic Discovery of Optimization Algorithms"), which torch.optim lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from raygrad.errors import ConfigurationError
from raygrad.optim import shardable
from raygrad.stats.local import is_dtensor, local
from raygrad.torch_private import foreach_add_, foreach_lerp, foreach_lerp_, foreach_mul_, foreach_neg, foreach_sign_

# The one temporary of a step covers this many elements: it stays in a CPU's cache, and is small beside a GPU's memory.
_CPU_BATCH = 1 << 16
_DEVICE_BATCH = 1 << 25


class Lion(torch.optim.Optimizer):
    """Moves each weight by `lr`, against the sign of a blend of its momentum and its gradient.

    Its rate is usually 3 to 10 times smaller than AdamW's, and its decoupled weight decay that much larger.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
            raise ConfigurationError(
                f"Lion got lr={lr}, betas={betas} and weight_decay={weight_decay}. "
                "Give a rate and a decay of 0 or more, and two betas from 0 up to but not including 1."
            )
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            batch: list[tuple[torch.Tensor, ...]] = []
            size = 0
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                limit = _CPU_BATCH if parameter.is_cpu else _DEVICE_BATCH
                for chunk in _chunks((parameter, parameter.grad, self._momentum(parameter)), limit):
                    batch.append(chunk)
                    size += chunk[0].numel()
                    if size >= limit:
                        _update(batch, group)
                        batch, size = [], 0
            if batch:
                _update(batch, group)
        return loss

    def _momentum(self, parameter: torch.Tensor) -> torch.Tensor:
        if parameter.is_complex() or (parameter.grad is not None and parameter.grad.is_sparse):
            raise ConfigurationError("Lion takes real parameters with dense gradients. Use SGD or Adagrad for others.")
        state = self.state[parameter]
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(parameter)
        return state["exp_avg"]


def _chunks(tensors: tuple[Any, ...], limit: int) -> list[tuple[torch.Tensor, ...]]:
    if is_dtensor(tensors[0]):  # torch 2.11's DTensor lacks some foreach operations
        tensors = tuple(local(each.redistribute(placements=tensors[0].placements)) for each in tensors)
    plain = all(type(tensor.data) is torch.Tensor and tensor.is_contiguous() for tensor in tensors)
    if tensors[0].numel() <= limit or not plain:
        return [tensors]
    return list(zip(*(tensor.view(-1).split(limit) for tensor in tensors), strict=True))


def _update(batch: list[tuple[torch.Tensor, ...]], group: dict[str, Any]) -> None:
    weights, gradients, momenta = (list(column) for column in zip(*batch, strict=True))
    lr, (blend, memory) = float(group["lr"]), group["betas"]
    if group.get("maximize"):
        gradients = list(foreach_neg(gradients))
    directions = foreach_lerp(momenta, gradients, 1 - blend)
    foreach_sign_(directions)
    if group["weight_decay"]:
        foreach_mul_(weights, 1 - lr * group["weight_decay"])
    foreach_add_(weights, directions, alpha=-lr)
    foreach_lerp_(momenta, gradients, 1 - memory)


shardable.register(Lion)
