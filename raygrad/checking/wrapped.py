"""A user's function of tensors, arrays or numbers, in the one form that is checked."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raygrad.checking.held import Held, modules_behind
from raygrad.checking.snapshot import Snapshot
from raygrad.checking.tensors import is_differentiable, real, tensors_of
from raygrad.errors import ConfigurationError


def as_tensor(value: Any, what: str) -> Tensor:
    """Python's numbers become float64."""
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and any(isinstance(one, Tensor) for one in value):
            return torch.stack([as_tensor(one, what) for one in value])
        array = np.array(value)
        return torch.from_numpy(array.astype(np.float64) if array.dtype.kind in "iub" else array)
    except (RuntimeError, TypeError, ValueError):
        raise ConfigurationError(f"{what} must be numbers, an array or a tensor, not {value!r:.80}.") from None


class Function:
    """The user's function, as one from its differentiable arguments to a flat, real tensor.

    Attributes:
        point: The given values of those arguments, by name.
        constants: The names of floating-point tensors that are left out, as they require no gradient and others do.
        held: What else it may change.
    """

    def __init__(self, function: Callable[..., Any], given: Any, names: Sequence[str] = ()) -> None:
        if not callable(function):
            raise ConfigurationError(f"function={function!r:.80} cannot be called.")
        self.function, self.evaluations, self.gives_tensors = function, 0, False
        several = isinstance(given, tuple) and any(isinstance(one, Tensor | np.ndarray) for one in given)
        arguments = given if several else (given,)
        names = names or [f"input{number if len(arguments) > 1 else ''}" for number in range(len(arguments))]
        self._arguments = dict(zip(names, arguments, strict=True))
        tensors = {
            name: one for name, one in self._arguments.items() if isinstance(one, Tensor) and is_differentiable(one)
        }
        is_marked = any(one.requires_grad for one in tensors.values())
        self.constants = [name for name, one in tensors.items() if is_marked and not one.requires_grad]
        self.point = {
            name: tensor.detach()
            for name, one in self._arguments.items()
            if not several or isinstance(one, Tensor) or (isinstance(one, np.ndarray) and one.dtype.kind in "fc")
            if name not in self.constants
            if is_differentiable(tensor := as_tensor(one, "input")) and tensor.numel()
        }
        if not self.point:
            raise ConfigurationError("The input holds no floating-point number, so there is no gradient to check.")
        if not all(one.isfinite().all() for one in self.point.values()):
            raise ConfigurationError("The input holds a value that is not finite, where there is no gradient to check.")
        others = [one for name, one in self._arguments.items() if several and name not in self.point]
        self.held: list[object] = [function, *modules_behind(function), *others]

    def snapshot(self) -> Snapshot:
        return Held(*self.held, devices=[one.device for one in self.point.values()])

    def call(self, function: Callable[..., Any], values: Sequence[Tensor]) -> Any:
        """On copies, which it may change. What was given as an array is passed as one."""
        copies: dict[str, Any] = {name: one.clone() for name, one in zip(self.point, values, strict=True)}
        copies |= {
            name: one.detach().numpy() for name, one in copies.items() if isinstance(self._arguments[name], np.ndarray)
        }
        return function(*(self._arguments | copies).values())

    def __call__(self, *values: Tensor) -> Tensor:
        self.evaluations += 1
        output = self.call(self.function, values)
        is_nest = isinstance(output, tuple | dict) or (
            isinstance(output, list) and all(isinstance(one, Tensor) for one in output)
        )
        several = is_nest and tensors_of(output, is_differentiable)
        self.gives_tensors = bool(several) or isinstance(output, Tensor)
        parts = several or [as_tensor(output, "What the function returns")]
        if not any(one.numel() for one in parts):
            raise ConfigurationError("The function returns no number, so there is no gradient to check.")
        return torch.cat([real(one).flatten() for one in parts])
