"""What a function holds besides its input, which its many calls must not change."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raygrad.checking.snapshot import Snapshot
from raygrad.errors import ConfigurationError


def modules_behind(function: Any) -> list[nn.Module]:
    """Itself, the one whose method it is, and those that its code names."""
    if isinstance(function, functools.partial):
        parts = (function.func, *function.args, *function.keywords.values())
        return [module for part in parts for module in modules_behind(part)]
    held = [function, getattr(function, "__self__", None)]
    with contextlib.suppress(TypeError, ValueError):  # not written in Python, or a name is not bound yet
        names = inspect.getclosurevars(function)
        held += [*names.nonlocals.values(), *names.globals.values()]
    modules = [one for one in held if isinstance(one, nn.Module)]
    if any(nn.parameter.is_lazy(one) for module in modules for one in (*module.parameters(), *module.buffers())):
        raise ConfigurationError("The function uses a lazy module that has no values yet. Run it once first.")
    return modules


class Held(Snapshot):
    """With the values of buffers and plain tensors, since a function runs on these and not on copies."""

    def __init__(self, *roots: object, devices: Iterable[torch.device]) -> None:
        super().__init__(*roots, devices=devices)
        plain = (one for one in self.tensors.values() if not (one.requires_grad or isinstance(one, nn.Parameter)))
        self._values = [(one, one.clone()) for one in plain if one.layout == torch.strided and not one.is_nested]

    def restore(self, stand_ins: Mapping[int, Tensor] | None = None) -> None:
        super().restore(stand_ins)
        for tensor, values in self._values:
            if not ((tensor == values) | (values != values)).all():  # an expanded tensor cannot be written to
                tensor.data.copy_(values)
