"""What a checkpoint records of its optimizers' kinds, and what a resumed run makes of that."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raygrad.errors import ConfigurationError
from raygrad.log import logger
from raygrad.migration.adapter import Adapter, Group
from raygrad.migration.code_rates import CodeRates
from raygrad.migration.evidence import reference_rates
from raygrad.migration.groups import CYCLE_KEYS, find_matrices, parameters_of
from raygrad.migration.identify import identify, recognize, telling_settings
from raygrad.migration.kinds import OptimizerKind
from raygrad.migration.pieces import successor
from raygrad.migration.registry import find_adapter, kind_name, recorded_adapter
from raygrad.migration.schedulers import rescaled_rates
from raygrad.migration.target import Target
from raygrad.optim.muon import takes_muon

KEY, VERSION = "raygrad_migration", 1


def read_record(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    record = checkpoint.get(KEY) or {"version": VERSION, "optimizers": []}
    if record["version"] > VERSION:
        raise ConfigurationError("The checkpoint was written by a newer raygrad. Upgrade raygrad to load it.")
    return record


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Each group's values of the constructor's arguments."""
    adapter = find_adapter(optimizer)
    return [_settings(adapter, group) if adapter else {} for group in optimizer.param_groups]


def defaults_in(adapter: Adapter, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What a group that is added later takes over. Its rate follows the code's instead."""
    return {name: settings[name] for name in adapter.arguments() if name in settings and name != "lr"}


def saved_kind(entry: Mapping[str, Any] | None, saved: Mapping[str, Any] | None, from_kind: str | None) -> Adapter:
    """`entry` is a checkpoint's record of one optimizer and `saved` its state dict; one may be missing."""
    if entry and (adapter := recorded_adapter(entry["kind"])):
        return adapter
    if saved is None or (entry and from_kind is None):
        raise ConfigurationError(
            f"The checkpoint holds the state of {(entry or {}).get('kind')}, which raygrad does not know. Add its kind "
            "with raygrad.register_kind or, if its state means the same as a known kind's, name that with from_kind=."
        )
    return identify(saved, from_kind)


def describe(optimizer: torch.optim.Optimizer, began_as: str, model: torch.nn.Module | None) -> dict[str, Any]:
    """One optimizer's entry in the record: strings and numbers, so that the checkpoint loads with weights_only."""
    names: dict[torch.Tensor, str] = (
        {} if model is None else {parameter: name for name, parameter in model.named_parameters()}
    )
    return {
        "kind": kind_name(optimizer),
        "began_as": began_as,
        "settings": settings_of(optimizer),
        "defaults": defaults_in(adapter, optimizer.defaults) if (adapter := find_adapter(optimizer)) else {},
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
    schedule: Sequence[Mapping[str, Any]] = ()
    """The rate of each of the code's groups, and what its schedulers keep there."""
    uncut: Sequence[float] = ()
    """The rates that the checkpoint's groups would have with no schedule, if it was saved with the callback."""

    def continued(self, on_plateau: bool) -> Target:
        """The code's settings and base rates, at the place in the schedule that the loaded state has reached."""
        assert self.wanted is not None
        groups = self.loader.param_groups
        bases = [_base(group) for group in groups]
        if on_plateau and "initial_lr" not in groups[0]:  # it does not record how far it has cut the rate
            if len(self.uncut) != len(groups):
                return Target(self.wanted, groups=self.settings)
            bases = list(map(max, bases, self.uncut))
        places = [rate / base if base else 0.0 for rate, base in zip(reference_rates(groups), bases, strict=True)]
        rates = tuple(_base(code) * place for code, place in zip(self.schedule, places, strict=True))
        return Target(self.wanted, lr=rates, groups=self.settings)

    def restarted(self) -> Target:
        """The code's settings and rates, with the checkpoint's schedule taken out of the loaded groups."""
        assert self.wanted is not None
        rates = reference_rates(self.schedule)
        for group, rate in zip(self.loader.param_groups, rates, strict=True):
            loaded = float(group["lr"])
            for name in _schedule(group):
                del group[name]
            group["lr"] = loaded or rate
        return Target(self.wanted, lr=tuple(rates), groups=self.settings)


def resume(
    built: torch.optim.Optimizer,
    entry: Mapping[str, Any] | None,
    saved: Mapping[str, Any] | None,
    from_kind: str | None,
) -> Resumption:
    """`entry` is the checkpoint's record of this optimizer and `saved` its state dict; either may be missing."""
    own = find_adapter(built)
    if entry and own is None and entry["kind"].endswith(f".{type(built).__qualname__}"):  # its module may have moved
        return Resumption(built)
    if not entry and (saved is None or (own is None and from_kind is None and _looks_like(built, saved))):
        return Resumption(built)
    current = saved_kind(entry, saved, from_kind)
    code_changed = not entry or entry["began_as"] != kind_name(built)
    rates = CodeRates(**entry["code_rates"]) if entry else CodeRates()
    is_adamw_too = own is not None and own.name == "adam" and built.defaults.get("decoupled_weight_decay")
    if current is own or (is_adamw_too and not entry and current.name == "adamw"):
        return Resumption(built) if code_changed else _as_migrated(built, built, rates, entry)
    if own is None:
        raise ConfigurationError(
            f"The checkpoint holds the state of {current.name}, and the code builds {type(built).__qualname__}, which "
            "raygrad cannot migrate to. Add its kind with raygrad.register_kind, or go back to the old optimizer."
        )
    loader = _loader(built, current, saved["param_groups"] if saved else (entry or {})["settings"])
    if not code_changed:
        return _as_migrated(loader, built, rates, entry)
    uncut = [rate * rates.factor(number) for number, rate in enumerate(rates.built)]
    return Resumption(loader, own, settings_of(built), [_schedule(group) for group in built.param_groups], uncut)


def _loader(built: torch.optim.Optimizer, kind: Adapter, settings: Sequence[Group]) -> torch.optim.Optimizer:
    """An optimizer of the checkpoint's kind and settings, for the code's parameters."""
    if len(settings) != len(built.param_groups):
        raise ConfigurationError(
            f"The checkpoint has {len(settings)} parameter groups, and the code {len(built.param_groups)}. "
            "A migration keeps the groups: build the same ones."
        )
    groups = [
        kind.arguments()
        | {name: saved_group[name] for name in (*kind.arguments(), "matrices") if name in saved_group}
        | {name: group[name] for name in ("params", "param_names") if name in group}
        for group, saved_group in zip(built.param_groups, settings, strict=True)
    ]
    for group, code in zip(groups, built.param_groups, strict=True):
        group |= {name: value for name, value in code.items() if name not in (*built.defaults, "matrices")}
    return successor(built, kind, groups)


def _as_migrated(
    loader: torch.optim.Optimizer, built: torch.optim.Optimizer, rates: CodeRates, entry: Mapping[str, Any] | None
) -> Resumption:
    """No state dict holds the settings of a group that is added later, which the run's migrations have changed."""
    if entry and rates.has_switched:
        loader.defaults.update(entry["defaults"])
    loader.defaults["lr"] = built.defaults["lr"] * rates.factor(0)
    return Resumption(loader)


def _schedule(group: Mapping[str, Any]) -> dict[str, Any]:
    return rescaled_rates(group, [1.0]) | {name: group[name] for name in CYCLE_KEYS if name in group}


def _base(group: Mapping[str, Any]) -> float:
    return float(group.get("initial_lr", group["lr"]))


def _settings(adapter: Adapter, group: dict[str, Any]) -> dict[str, Any]:
    """Muon's matrices are spelled out: where a group names none, a migration would pick others than the class does."""
    settings = {name: group[name] for name in adapter.arguments() if name in group}
    return settings | ({"matrices": takes_muon(group)} if adapter.name == OptimizerKind.MUON else {})


def _looks_like(built: torch.optim.Optimizer, saved: Mapping[str, Any]) -> bool:
    """For a class that raygrad does not know: it has the saved settings, and so has the kind that they resemble."""
    resembled, own = recognize(saved), built.defaults.keys() - {"differentiable"}
    if not own <= saved["param_groups"][0].keys() or (resembled and not telling_settings(resembled) <= own):
        return False
    if resembled and not isinstance(built, resembled.optimizer_class):
        name = type(built).__qualname__
        logger.warning("The checkpoint's state is taken for %s's own, though it could be %s's.", name, resembled.name)
    return True
