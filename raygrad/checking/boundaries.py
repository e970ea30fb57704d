"""Finding where an error enters: the last boundary between modules at which the gradient is already wrong.

A tensor of zeros is added to what crosses a boundary. Its gradient is that at the boundary, and is checked as a
parameter's is.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raygrad.checking.survey import GROUP
from raygrad.checking.tensors import rms
from raygrad.checking.torch_private import map_tensors
from raygrad.checking.trial import Trial


class Boundary(NamedTuple):
    """One tensor on its way into or out of one call of a module."""

    module: str
    is_exit: bool
    caller: str | None
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    scale: float


Visit = Callable[[str, str, bool, str | None, Tensor], Tensor]


@contextlib.contextmanager
def _visiting(root: nn.Module, visit: Visit) -> Iterator[None]:
    """Calls `visit(key, module, is_exit, caller, tensor)` for each tensor with a gradient, and passes its result on."""
    stack, counts = list[str](), Counter[tuple[str, bool]]()

    def cross(name: str, is_exit: bool, nest: Any) -> Any:
        def one(tensor: Tensor) -> Tensor:
            if not (tensor.requires_grad and torch.is_grad_enabled() and tensor.layout == torch.strided):
                return tensor
            if tensor.is_nested or not tensor.numel():
                return tensor
            counts[name, is_exit] += 1
            return visit(
                f"{name} {is_exit} {counts[name, is_exit]}", name, is_exit, stack[-1] if stack else None, tensor
            )

        return map_tensors(one, nest)

    def enter(name: str, part: nn.Module, args: Any, kwargs: Any) -> Any:
        crossed = cross(name, False, (args, kwargs))
        stack.append(name)
        return crossed

    def leave(name: str, part: nn.Module, args: Any, output: Any) -> Any:
        stack.pop()
        return cross(name, True, output)

    with contextlib.ExitStack() as hooks:
        for name, part in root.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(
                    part.register_forward_pre_hook(partial(enter, name), with_kwargs=True, prepend=True)
                )
                hooks.enter_context(part.register_forward_hook(partial(leave, name)))
        yield


def boundaries_of(trial: Trial) -> dict[str, Boundary]:
    """In the order of the forward pass."""
    found: dict[str, Boundary] = {}

    def note(key: str, module: str, is_exit: bool, caller: str | None, tensor: Tensor) -> Tensor:
        with torch.no_grad():
            found[key] = Boundary(module, is_exit, caller, tensor.shape, tensor.dtype, tensor.device, rms(tensor))
        return tensor

    trial.loss(partial(_visiting, trial.module, note))
    return found


class Taps:
    """The added zeros at some boundaries of one trial."""

    def __init__(self, trial: Trial, boundaries: Mapping[str, Boundary]) -> None:
        self._trial = trial
        self.tensors = {
            key: torch.zeros(one.shape, dtype=one.dtype, device=one.device, requires_grad=True)
            for key, one in boundaries.items()
        }
        self._hooks = partial(_visiting, trial.module, self._add)

    def _add(self, key: str, module: str, is_exit: bool, caller: str | None, tensor: Tensor) -> Tensor:
        return tensor + self.tensors[key].to(tensor.dtype) if key in self.tensors else tensor

    def loss(self) -> float:
        return self._trial.loss(self._hooks)

    def gradients(self) -> dict[str, Tensor]:
        return self._trial.gradients(self.tensors, self._hooks)


class Place(NamedTuple):
    module: str | None
    explanation: str
    failures: list[str]  # the likeliest culprit first


def locate(trial: Trial, failures: Sequence[str], last_wrong: Callable[[dict[str, Boundary]], str | None]) -> Place:
    """`last_wrong` gives the key of the last of some boundaries whose gradient is wrong."""
    boundaries = boundaries_of(trial)
    keys, wrong = list(boundaries), None
    for stop in range(len(keys), 0, -GROUP):
        if wrong := last_wrong({key: boundaries[key] for key in keys[max(stop - GROUP, 0) : stop]}):
            keys = keys[: keys.index(wrong) + 1]
            break

    # The error reaches first those parameters that were used last before it.
    times = {boundaries[key].module: time for time, key in enumerate(keys)}
    ordered = sorted(failures, key=lambda name: -times.get(_owner(name), -1))
    if wrong is None:
        module: str | None = _owner(ordered[0])
        text = f"The error enters in the gradient of {ordered[0]} itself, in {_describe(trial.module, module)}."
        return Place(module, text, ordered)
    boundary = boundaries[wrong]
    module = boundary.caller if boundary.is_exit else boundary.module
    ordered.sort(key=lambda name: _owner(name) != module)
    text = f"The error enters in {_describe(trial.module, module)}"
    if boundary.is_exit:
        return Place(
            module, f"{text}, in what it does with the output of {_describe(trial.module, boundary.module)}.", ordered
        )
    return Place(module, f"{text}, in the gradient of its input.", ordered)


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _describe(root: nn.Module, name: str | None) -> str:
    if name is None:
        return "the loss function"
    return f"{name or 'the root module'} ({type(root.get_submodule(name)).__name__})"
