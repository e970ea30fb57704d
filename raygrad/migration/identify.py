"""Telling the kind of an optimizer from its state dict, which does not say."""

from collections.abc import Mapping
from typing import Any

import torch

from raygrad.errors import ConfigurationError
from raygrad.migration.adapter import Adapter, Group, NeutralState, Place
from raygrad.migration.factors import Factors
from raygrad.migration.registry import adapter_named, adapters

# These say nothing of the algorithm: older versions of torch lack some, and torch's Muon the last three.
_UNTELLING = {"maximize", "foreach", "capturable", "differentiable", "fused"}
_UNTELLING |= {"adamw_lr_ratio", "adamw_betas", "adamw_eps"}
_DECOUPLED = "decoupled_weight_decay"


def identify(saved: Mapping[str, Any], from_kind: str | None = None) -> Adapter:
    """The one kind whose settings and state these are, or `from_kind` if the state fits it."""
    if from_kind is not None:
        adapter = adapter_named(from_kind)
        if _state_fits(adapter, saved):
            return adapter
        raise ConfigurationError(f"from_kind={from_kind!r} cannot be right: {_describe(saved)}{_candidates(saved)}")
    if found := recognize(saved):
        return found
    raise ConfigurationError(
        f"The kind of the checkpoint's optimizer cannot be told: {_describe(saved)}{_candidates(saved)}"
    )


def recognize(saved: Mapping[str, Any]) -> Adapter | None:
    groups = saved["param_groups"]
    if "amsgrad" in groups[0] and not any(group.get("weight_decay") for group in groups):
        # Before torch 2.6 nothing marked AdamW, but with no decay it is Adam.
        groups = [{_DECOUPLED: False} | group for group in groups]
    sizes = {}
    for adapter in adapters():
        settings = telling_settings(adapter)
        if settings <= groups[0].keys() and _state_fits(adapter, saved) and _decay_fits(adapter, groups[0]):
            sizes[adapter] = len(settings)
    # NAdam's settings include RAdam's, so the kind that explains the most is the one.
    best = [adapter for adapter, size in sizes.items() if size == max(sizes.values())]
    return best[0] if len(best) == 1 else None


def telling_settings(adapter: Adapter) -> set[str]:
    toy = adapter.optimizer_class([torch.empty(1, 1)], **adapter.defaults)
    return set(toy.defaults) - _UNTELLING


def _decay_fits(adapter: Adapter, group: Group) -> bool:
    if adapter.name not in ("adam", "adamw"):
        return "amsgrad" not in group or "amsgrad" in adapter.arguments()
    return group[_DECOUPLED] == (adapter.name == "adamw")


def _state_fits(adapter: Adapter, saved: Mapping[str, Any]) -> bool:
    for group in saved["param_groups"]:
        layouts = _layouts(adapter, adapter.arguments() | group)
        if any(
            keys and keys not in layouts for keys in (_keys(saved["state"].get(key, {})) for key in group["params"])
        ):
            return False
    return True


def _layouts(adapter: Adapter, group: Group) -> list[set[str]]:
    """The keys of the state that the kind keeps for a matrix and for a vector."""
    shapes, empty = [(1, 1), (1,)], torch.empty(0)
    routes = adapter.routes({**group, "params": [torch.empty(shape) for shape in shapes], "matrices": None})
    layouts = []
    for shape, (rule, settings) in zip(shapes, routes, strict=True):
        factors = Factors.zeros(shape, empty) if rule.factored and len(shape) > 1 else None
        layouts.append(set(rule.write(NeutralState(empty, empty, 1, factors), settings, Place(shape))))
    return layouts


def _keys(state: Mapping[str, Any]) -> set[str]:
    return {key for key, value in state.items() if value is not None}


def _describe(saved: Mapping[str, Any]) -> str:
    settings = ", ".join(name for name in saved["param_groups"][0] if name != "params")
    keys = ", ".join(sorted({key for state in saved["state"].values() for key in state})) or "nothing"
    return f"its settings are {settings}, and its state holds {keys}."


def _candidates(saved: Mapping[str, Any]) -> str:
    if fitting := [adapter.name for adapter in adapters() if _state_fits(adapter, saved)]:
        return f" Say which it is with from_kind= (--from-kind), one of: {', '.join(fitting)}."
    kinds = ", ".join(adapter.name for adapter in adapters())
    return f" That fits none of {kinds}. Add its kind with raygrad.register_kind, then name it with from_kind=."
