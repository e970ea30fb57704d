"""The new optimizer's parameter groups: the same groups, with the settings that carry over."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from raygrad.errors import ConfigurationError
from raygrad.migration.adapter import Adapter
from raygrad.migration.kinds import OptimizerKind
from raygrad.migration.target import Target
from raygrad.optim.muon import hidden_matrices, takes_muon
from raygrad.optim.shardable import parameters_in

CYCLE_KEYS = ("base_momentum", "max_momentum")
"""OneCycleLR and CyclicLR keep these in a group while they cycle its momentum."""
_COMMON_ARGUMENTS = ("lr", "maximize", "capturable")
_OUTER_LAYER = re.compile(r"embed|(^|\.)(wte|wpe|emb|head|lm_head|classifier)(\.|$)")


def target_groups(
    optimizer: torch.optim.Optimizer, source: Adapter, target: Target, matrices: Collection[int]
) -> list[dict[str, Any]]:
    """The rates and the weight decay are still the old ones. `matrices` are the indices of Muon's parameters."""
    adapter, groups, first = target.adapter, [], 0
    accepted = adapter.arguments()
    for number, old in enumerate(optimizer.param_groups):
        if source is adapter:
            group = accepted | old
        else:
            own = {*source.arguments(), *optimizer.defaults, "matrices"}
            shared = {common: old[name] for name, common in source.shared.items() if name in old}
            carried = {name: shared[common] for name, common in adapter.shared.items() if common in shared}
            carried |= {name: old[name] for name in _COMMON_ARGUMENTS if name in old}
            carried["decoupled_weight_decay"] = source.decoupled(old) and adapter.name != OptimizerKind.ADAM
            group = {name: value for name, value in old.items() if name not in own} | accepted
            group |= {name: value for name, value in carried.items() if name in accepted}
        if old.get("maximize") and "maximize" not in accepted:
            raise ConfigurationError(f"The optimizer has maximize=True, which {adapter.name} lacks. Pick another kind.")
        group |= {name: value for name, value in target.given(number).items() if name != "lr"}
        _continue_cycle(old, group, adapter, ends="momentum" in target.arguments or "betas" in target.arguments)
        if adapter.name == OptimizerKind.MUON and source is not adapter:
            group.setdefault("matrices", [first + offset in matrices for offset in range(len(old["params"]))])
        first += len(old["params"])
        groups.append(group | {"params": list(old["params"])})
    if adapter.name == OptimizerKind.MUON and not any(any(takes_muon(group)) for group in groups):
        raise ConfigurationError(
            "muon takes hidden 2-D matrices, and this optimizer has none: only embeddings, a last layer, convolutions "
            "or vectors. It would be AdamW by another name. Pick adamw, or another kind."
        )
    return groups


def _continue_cycle(old: dict[str, Any], group: dict[str, Any], adapter: Adapter, ends: bool) -> None:
    if CYCLE_KEYS[0] not in old:
        return
    momentum = old["betas"][0] if "betas" in old else old["momentum"]
    if ends or adapter.memory(group) is None or not ("betas" in group or "momentum" in group):
        for key in CYCLE_KEYS:
            del group[key]
    elif "betas" in group:
        group["betas"] = (momentum, *group["betas"][1:])
    else:
        group["momentum"] = momentum


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return parameters_in(optimizer.param_groups)


def find_matrices(optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> set[int]:
    """The indices of the hidden matrices. Without the model, names and order must tell the embeddings and the head."""
    parameters = parameters_of(optimizer)
    if model is not None:
        return {index for index, hidden in enumerate(hidden_matrices(model, parameters)) if hidden}
    names = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    return guess_matrices([tuple(parameter.shape) for parameter in parameters], names)


def guess_matrices(shapes: Sequence[tuple[int, ...]], names: Sequence[str]) -> set[int]:
    found = [index for index, shape in enumerate(shapes) if len(shape) == 2]
    if len(found) < 2:
        return set(found)
    if named := {index for index in found if names and _OUTER_LAYER.search(names[index])}:
        return set(found) - named
    # The last is the head. A leading matrix with no bias behind it is taken for an embedding, two at the most.
    leading = {index for index in found[:2] if shapes[index + 1] != shapes[index][:1] and index == found.index(index)}
    return set(found[:-1]) - leading
