"""Giving a module the same random numbers in two dtypes."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from raygrad.checking.snapshot import Snapshot
from raygrad.checking.tensors import Dice, real

_NORMAL = {"randn", "randn_like", "normal_"}
_WHOLE = {"randint", "randint_like", "randperm"}


class SameDraws(TorchFunctionMode):
    """Standard normal and whole numbers come out alike in any dtype, and count as not drawn since `state`.

    `shared` is a state of the generators that both dtypes know.
    """

    def __init__(self, state: Snapshot, shared: Snapshot) -> None:
        super().__init__()
        self._state, self._shared, self._dice = state, shared, Dice(0)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_shifted = name == "normal_" and (len(args) > 1 or "mean" in kwargs or "std" in kwargs)
        if not (name in _NORMAL or name in _WHOLE) or is_shifted or self._state.has_drawn():
            return func(*args, **kwargs)
        self._shared.restore_generators()
        result = func(*args, **kwargs)
        self._state.restore_generators()
        if name in _NORMAL:
            values = real(result.data)
            values.copy_(self._dice.normal(values))
        return result
