"""What a checkpoint records of its optimizers' kinds, and what a resumed run makes of that."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raygrad.errors import ConfigurationError
from raygrad.migration.adapter import Adapter
from raygrad.migration.groups import find_matrices, parameters_of
from raygrad.migration.identify import identify, recognize
from raygrad.migration.kinds import OptimizerKind
from raygrad.migration.pieces import successor
from raygrad.migration.rates import reference_rates
from raygrad.migration.registry import adapter_named, find_adapter, kind_name
from raygrad.migration.target import Target
from raygrad.optim.muon import takes_muon

KEY, VERSION = "raygrad_migration", 1


def read_record(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    record = checkpoint.get(KEY) or {"version": VERSION, "optimizers": []}
    if record["version"] > VERSION:
        raise ConfigurationError("The checkpoint was written by a newer raygrad. Upgrade raygrad to load it.")
    return record


def describe(optimizer: torch.optim.Optimizer, began_as: str, model: torch.nn.Module | None) -> dict[str, Any]:
    """One optimizer's entry in the record: strings and numbers, so that the checkpoint loads with weights_only."""
    names: dict[torch.Tensor, str] = (
        {} if model is None else {parameter: name for name, parameter in model.named_parameters()}
    )
    adapter = find_adapter(optimizer)
    known = [*adapter.arguments(), "matrices"] if adapter else []
    return {
        "kind": kind_name(optimizer),
        "began_as": began_as,
        "settings": [{name: group[name] for name in known if name in group} for group in optimizer.param_groups],
        "names": [names.get(parameter) for parameter in parameters_of(optimizer)],
        "matrices": sorted(find_matrices(optimizer, model)),
    }


@dataclasses.dataclass
class Resumption:
    """How one optimizer that the code has just built takes up a checkpoint."""

    loader: torch.optim.Optimizer
    """Of the checkpoint's kind, for the state to be loaded into: the code's own optimizer if that is."""
    wanted: Adapter | None = None
    """The code's kind, if the state must be migrated to it once it is loaded."""
    settings: Sequence[Mapping[str, Any]] = ()
    base_rates: Sequence[float] = ()

    def target(self, on_plateau: bool) -> Target:
        """The code's settings and base rates, at the place in the schedule that the loaded state has reached."""
        assert self.wanted is not None
        groups = self.loader.param_groups
        if on_plateau and "initial_lr" not in groups[0]:  # it does not record how far it has cut the rate
            return Target(self.wanted, groups=self.settings)
        bases = [float(group.get("initial_lr", group["lr"])) for group in groups]
        places = [rate / base if base else 0.0 for rate, base in zip(reference_rates(groups), bases, strict=True)]
        rates = tuple(base * place for base, place in zip(self.base_rates, places, strict=True))
        return Target(self.wanted, lr=rates, groups=self.settings)


def resume(
    built: torch.optim.Optimizer,
    entry: Mapping[str, Any] | None,
    saved: Mapping[str, Any] | None,
    from_kind: str | None,
) -> Resumption:
    """`entry` is the checkpoint's record of this optimizer and `saved` its state dict; either may be missing."""
    own = find_adapter(built)
    if entry is not None:
        if entry["kind"] == kind_name(built):
            return Resumption(built)
        current, settings, code_changed = (
            adapter_named(entry["kind"]),
            entry["settings"],
            entry["began_as"] != kind_name(built),
        )
    elif saved is None or (own is None and from_kind is None and _looks_like(built, saved)):
        return Resumption(built)
    else:
        current, settings, code_changed = identify(saved, from_kind), saved["param_groups"], True
        if current is own:
            return Resumption(built)
    if own is None:
        raise ConfigurationError(
            f"The checkpoint holds the state of {current.name}, and the code builds {type(built).__qualname__}, which "
            "raygrad cannot migrate to. Add its kind with raygrad.register_kind, or go back to the old optimizer."
        )
    if len(settings) != len(built.param_groups):
        raise ConfigurationError(
            f"The checkpoint has {len(settings)} parameter groups, and the code {len(built.param_groups)}. "
            "A migration keeps the groups: build the same ones."
        )
    groups = [
        current.arguments()
        | {name: saved_group[name] for name in (*current.arguments(), "matrices") if name in saved_group}
        | {name: group[name] for name in ("params", "param_names") if name in group}
        for group, saved_group in zip(built.param_groups, settings, strict=True)
    ]
    for group, code in zip(groups, built.param_groups, strict=True):
        group |= {name: value for name, value in code.items() if name not in (*built.defaults, "matrices")}
    loader = successor(built, current, groups)
    if not code_changed:
        return Resumption(loader)
    bases = [float(group.get("initial_lr", group["lr"])) for group in built.param_groups]
    return Resumption(loader, own, [_settings(own, group) for group in built.param_groups], bases)


def _settings(adapter: Adapter, group: dict[str, Any]) -> dict[str, Any]:
    settings = {name: group[name] for name in adapter.arguments() if name in group}
    return settings | ({"matrices": takes_muon(group)} if adapter.name == OptimizerKind.MUON else {})


def _looks_like(built: torch.optim.Optimizer, saved: Mapping[str, Any]) -> bool:
    """For a class that raygrad does not know: it has the saved settings, and so has the kind that they resemble."""
    resembled = recognize(saved)
    inherits = resembled is not None and isinstance(built, resembled.optimizer_class)
    return built.defaults.keys() - {"differentiable"} <= saved["param_groups"][0].keys() and (
        resembled is None or inherits
    )
