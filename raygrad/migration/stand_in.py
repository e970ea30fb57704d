"""An optimizer rebuilt from a saved state dict, with no model at hand."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from raygrad.migration.adapter import Adapter
from raygrad.migration.groups import guess_matrices, parameters_of


@dataclasses.dataclass
class StandIn:
    optimizer: torch.optim.Optimizer
    names: list[Any]
    """Each parameter's among the saved weights, or None."""
    knows_all_shapes: bool
    """False if some parameter has neither state nor a name."""

    def guess_matrices(self) -> set[int]:
        shapes = [tuple(parameter.shape) for parameter in parameters_of(self.optimizer)]
        return guess_matrices(shapes, [name or "" for name in self.names])


def stand_in(
    adapter: Adapter, saved: Mapping[str, Any], weights: Mapping[str, Any], names: list[Any] | None
) -> StandIn:
    """Its parameters are the saved `weights`, or zeros where none is found. `names` are guessed if they are missing."""
    states = [saved["state"].get(key, {}) for key in keys_of(saved)]
    shapes = [_shape(state, adapter) for state in states]
    names = names or _guess_names(saved, shapes, weights)
    parameters = [
        _parameter(weights.get(name), shape, state) for name, shape, state in zip(names, shapes, states, strict=True)
    ]
    knows_all_shapes = all(name or shape is not None for name, shape in zip(names, shapes, strict=True))
    return StandIn(_rebuild(adapter, saved, parameters), names, knows_all_shapes)


def keys_of(saved: Mapping[str, Any]) -> list[Any]:
    """By which the state dict knows each parameter: numbers or names."""
    return [key for group in saved["param_groups"] for key in group["params"]]


def _shape(state: Mapping[str, Any], adapter: Adapter) -> tuple[int, ...] | None:
    if "row_var" in state:
        return (*state["row_var"].shape[:-1], state["col_var"].shape[-1])
    tensors = [value for key, value in state.items() if torch.is_tensor(value) and key not in adapter.summary_keys]
    return tuple(tensors[0].shape) if tensors else None


def _guess_names(
    saved: Mapping[str, Any], shapes: list[tuple[int, ...] | None], weights: Mapping[str, Any]
) -> list[Any]:
    """A group lists its parameters in the model's order, so each is the next unclaimed tensor of its shape."""
    tensors = {name: each for name, each in weights.items() if torch.is_tensor(each) and each.is_floating_point()}
    first_names = {(each.data_ptr(), each.shape): name for name, each in reversed(tensors.items())}  # of tied weights
    free = [name for name in tensors if name in first_names.values()]
    if len(saved["param_groups"]) == 1 and len(free) == len(shapes) and not any(shapes):
        return free
    names: list[str | None] = []
    for group in saved["param_groups"]:
        later = list(free)
        for given in group.get("param_names") or [None] * len(group["params"]):
            shape = shapes[len(names)]
            name = given if given in later else next((each for each in later if tensors[each].shape == shape), None)
            names.append(name)
            if name is not None:
                later = later[later.index(name) + 1 :]
                free.remove(name)
    return names


def _parameter(weights: torch.Tensor | None, shape: tuple[int, ...] | None, state: Mapping[str, Any]) -> torch.Tensor:
    """Of the state's dtype, which is float32 beside half-precision weights that have masters."""
    like = next((value for value in state.values() if torch.is_tensor(value) and value.ndim), weights)
    dtype = torch.float32 if like is None else like.dtype
    return torch.zeros(shape or (), dtype=dtype) if weights is None else weights.detach().to(dtype)


def _rebuild(adapter: Adapter, saved: Mapping[str, Any], parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
    by_key = dict(zip(keys_of(saved), parameters, strict=True))
    optimizer = adapter.optimizer_class([{"params": []}], **adapter.defaults)
    groups = [
        optimizer.defaults | copy.deepcopy(group) | {"params": [by_key[key] for key in group["params"]]}
        for group in saved["param_groups"]
    ]
    optimizer.state.update({by_key[key]: dict(state) for key, state in saved["state"].items() if key in by_key})
    optimizer.__setstate__({"param_groups": groups})
    return optimizer
