"""The last step's gradients, which a migration goes by where the old optimizer keeps no second moment."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from raygrad.migration.groups import parameters_of
from raygrad.migration.pieces import skip_flags
from raygrad.migration.registry import find_adapter


class LastGradients:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._copies: dict[torch.Tensor, torch.Tensor] = {}
        self._flags: dict[int, list[torch.Tensor]] = {}
        self._not_stepped: set[int] = set()
        # An optimizer's successors inherit its hooks.
        self._hooks = [self._watch(index, each) for index, each in enumerate(optimizers) if find_adapter(each)]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def before_step(self, index: int, optimizer: torch.optim.Optimizer, copy: bool) -> None:
        """Manual optimization zeroes the gradients before the batch ends, so it needs a `copy`."""
        self._flags[index] = skip_flags(optimizer)
        self._not_stepped.add(index)
        if copy:
            self._copies |= {each: each.grad.clone() for each in parameters_of(optimizer) if each.grad is not None}

    def were_skipped(self, index: int) -> bool:
        """Whether a scaler or a guard kept the optimizer from taking them. It waits for the device."""
        return index in self._not_stepped or any(self._flags.get(index, ()))

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        present = {parameter: parameter.grad for parameter in self._copies}
        try:
            for parameter, gradient in self._copies.items():
                parameter.grad = gradient
            yield
        finally:
            for parameter, own in present.items():
                parameter.grad = own

    def forget(self) -> None:
        self._copies = {}

    def _watch(self, index: int, optimizer: torch.optim.Optimizer) -> Any:
        def after_step(stepped: torch.optim.Optimizer, *_: Any) -> None:
            if index in self._not_stepped:
                self._not_stepped.remove(index)
                self._flags[index] += skip_flags(stepped)

        return optimizer.register_step_post_hook(after_step)
