"""Running unchanged code in a wider dtype, whatever it casts to and whichever tensors it has captured."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from raygrad.checking.tensors import is_differentiable

_CASTS = {Tensor.float, Tensor.half, Tensor.bfloat16}
_DETACHES = {Tensor.detach, torch.detach}
_WIDENED = {torch.float16, torch.bfloat16, torch.float32, torch.complex64}
# These need the very tensor that they are given, or would have a whole data set copied for one look at it.
_KEEP_ARGUMENTS = {"__get__", "__set__", "__getitem__", "__len__", "size", "dim", "numel", "view", "grad", "backward"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


class Precision(TorchFunctionMode):
    """With no dtype, it only puts `stand_ins` (by the id of what they replace) in place and watches.

    Attributes:
        seen: The floating dtypes of all results.
        detached: If a list, each `.detach()` gives the value at its place in it, and adds those that are missing.
    """

    def __init__(self, dtype: torch.dtype | None, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.dtype, self._stand_ins = dtype, stand_ins
        self.seen: set[torch.dtype] = set()
        self.detached: list[Tensor] | None = None
        self._detaches = 0

    def rewind(self) -> None:
        self._detaches = 0

    def widen(self, dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(dtype, self.dtype) if self.dtype and dtype in _WIDENED else dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        widens = name not in _KEEP_ARGUMENTS
        args = [self._convert(one, widens and not (in_place and place == 0)) for place, one in enumerate(args)]
        kwargs = {key: self._convert(one, widens and key != "out") for key, one in (kwargs or {}).items()}
        if self.dtype and func in _CASTS:
            func, args = Tensor.to, [args[0], self.dtype]
        if self.dtype == torch.float32:  # autocast leaves float64 alone by itself
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if isinstance(result, torch.dtype):
            return self.widen(result)
        if not isinstance(result, Tensor) or not is_differentiable(result):
            return result
        if self.detached is not None and func in _DETACHES and args[0].requires_grad and torch.is_grad_enabled():
            return self._held(self.detached, result)
        result = result if in_place or name == "view" else self._convert(result, True)
        if result.itemsize > 1:
            self.seen.add(result.dtype)
        return result

    def _convert(self, item: Any, widens: bool) -> Any:
        if isinstance(item, Tensor):
            item = self._stand_ins.get(id(item), item)
            return item.to(self.widen(item.dtype)) if widens and self.dtype and item.dtype in _WIDENED else item
        if type(item) in (list, tuple):
            return type(item)([self._convert(one, widens) for one in item])
        return self.widen(item) if widens and isinstance(item, torch.dtype) else item

    def _held(self, detached: list[Tensor], value: Tensor) -> Tensor:
        if self._detaches == len(detached):
            detached.append(value.clone())
        self._detaches += 1
        return detached[self._detaches - 1].clone()


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Without TF32 and the like, whose rounding would pass for a wrong gradient. cuDNN uses it by default."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with contextlib.ExitStack() as undo:
        for switch in backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn:
            if switch.fp32_precision not in ("none", "ieee"):
                undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield
