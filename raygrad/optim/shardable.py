"""Which optimizer classes can be run on pieces of their parameters, and which parameters must stay whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from raygrad.arguments import taken_by
from raygrad.errors import ConfigurationError
from raygrad.stats.local import is_dtensor
from raygrad.torch_private import is_fsdp_flattened

Group = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    whole: bool | Callable[[Group], Sequence[bool]]
    listed: tuple[str, ...]

    def whole_parameters(self, groups: Sequence[Group]) -> list[bool]:
        """For each parameter of all the groups, whether it must stay whole."""
        if callable(self.whole):
            return [flag for group in groups for flag in self.whole(group)]
        return [self.whole] * len(parameters_in(groups))


_rules: dict[type[Optimizer], Rule] = {}


def register(
    optimizer_class: type[Optimizer],
    whole: bool | Callable[[Group], Sequence[bool]] = False,
    listed: tuple[str, ...] = (),
) -> None:
    """Declare that a class can be sharded. Its subclasses are not covered, as they may change the update.

    The class must accept an empty group, update each parameter from that parameter's gradient and state alone, and
    keep all that changes in `param_groups` and `state`.

    Args:
        whole: Whether the update needs whole tensors, or a function that tells for each parameter of a group.
        listed: The group keys that hold a list with an entry for each parameter.
    """
    _rules[optimizer_class] = Rule(whole, ("param_names", *listed))


def knows(optimizer_class: type[Optimizer]) -> bool:
    return optimizer_class in _rules


def rule_for(optimizer_class: type[Optimizer]) -> Rule:
    if not knows(optimizer_class):
        raise ConfigurationError(
            f"Cannot shard {optimizer_class.__name__}: it is not known whether its update is elementwise. Use one of "
            f"{', '.join(sorted({known.__name__ for known in _rules}))}, or call raygrad.optim.shardable.register."
        )
    return _rules[optimizer_class]


def arguments_of(optimizer_class: type[Optimizer], defaults: dict[str, Any]) -> dict[str, Any]:
    """`defaults` may hold more than the constructor takes: AdamW's has decoupled_weight_decay."""
    accepted = taken_by(optimizer_class)
    return {key: value for key, value in defaults.items() if key in accepted}


def parameters_in(groups: Sequence[Group]) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def label(groups: Sequence[Group], parameter: Tensor) -> str:
    """How an error names a parameter."""
    for number, group in enumerate(groups):
        for position, candidate in enumerate(group["params"]):
            if candidate is parameter and "param_names" in group:
                return repr(group["param_names"][position])
            if candidate is parameter:
                return f"parameter {position} of group {number} (shape {list(parameter.shape)})"
    raise LookupError("not one of the optimizer's parameters")


def check(groups: Sequence[Group]) -> None:
    if reason := obstacle(groups):
        raise ConfigurationError(f"Cannot shard the optimizer: {reason}")


def obstacle(groups: Sequence[Group]) -> str | None:
    """Why these groups cannot be sharded, and what to do about it."""
    seen = set()
    for group in groups:
        if group.get("differentiable"):
            return "differentiable=True needs autograd to follow the update across ranks. Use torch's optimizer."
        for parameter in group["params"]:
            if is_dtensor(parameter) or is_fsdp_flattened(parameter):
                problem = "is already sharded, by FSDP or as a DTensor. Use torch's optimizer, whose state follows it."
            elif parameter.layout != torch.strided:
                problem = "is a sparse tensor. Give it to a torch optimizer of its own."
            elif id(parameter) in seen:
                problem = "is listed twice, and torch would step it twice. List a tied parameter once."
            else:
                seen.add(id(parameter))
                continue
            return f"{label(groups, parameter)} {problem}"
    if pair := _sharing_memory(parameters_in(groups)):
        first, second = (label(groups, parameter) for parameter in pair)
        return f"{first} shares memory with {second}. Tie weights by using one Parameter in both places."
    return None


def _sharing_memory(parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    held = [each for each in parameters if not is_lazy(each) and each.numel() and not each.is_meta]
    held.sort(key=lambda each: (str(each.device), each.data_ptr()))
    return next(((a, b) for a, b in pairwise(held) if a.device == b.device and end(a) > b.data_ptr()), None)


for _name in ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "NAdam", "RAdam", "Adamax"):
    register(getattr(torch.optim, _name))
register(torch.optim.Muon, whole=True)
register(torch.optim.Adafactor, whole=True)
