"""Which adapter serves which name and which optimizer class."""

import inspect

import torch

from raygrad.errors import ConfigurationError
from raygrad.migration.adapter import Adapter
from raygrad.migration.adapters import BUILT_IN
from raygrad.migration.kinds import OptimizerKind, normalize_kind, parse_kind

_ADAPTERS: dict[str, Adapter] = {adapter.name: adapter for adapter in BUILT_IN}


def register_kind(adapter: Adapter) -> None:
    """Make a kind of your own a source and a target of migrations. Call it on every rank."""
    if not isinstance(adapter, Adapter):
        raise ConfigurationError(f"register_kind takes an instance of a subclass of raygrad.Adapter, not {adapter!r}.")
    adapter.name = normalize_kind(adapter.name)
    if isinstance(adapter.name, OptimizerKind):
        raise ConfigurationError(f"'{adapter.name}' is a built-in kind. Give your adapter another name.")
    _ADAPTERS[adapter.name] = adapter


def adapters() -> list[Adapter]:
    return list(_ADAPTERS.values())


def adapter_named(kind: str) -> Adapter:
    return _ADAPTERS[parse_kind(kind, _ADAPTERS)]


def rule_of(optimizer: torch.optim.Optimizer) -> type:
    """The class whose update rule the optimizer applies: a sharded optimizer wraps one."""
    return getattr(optimizer, "optimizer_class", type(optimizer))


def find_adapter(optimizer: torch.optim.Optimizer) -> Adapter | None:
    """A subclass is of its parent's kind unless it has a `step` of its own, which may be another algorithm."""
    by_class = {adapter.optimizer_class: adapter for adapter in _ADAPTERS.values()}
    by_class[torch.optim.Muon] = _ADAPTERS[OptimizerKind.MUON]
    rule = rule_of(optimizer)
    for parent in rule.__mro__:
        if parent in by_class and inspect.unwrap(parent.step) is inspect.unwrap(rule.step):  # type: ignore[attr-defined]
            return by_class[parent]
    return None


def adapter_of(optimizer: torch.optim.Optimizer) -> Adapter:
    if adapter := find_adapter(optimizer):
        return adapter
    raise ConfigurationError(
        f"{rule_of(optimizer).__qualname__} cannot be migrated, since raygrad does not know what its state means. "
        f"These kinds can: {', '.join(_ADAPTERS)}. raygrad.register_kind adds one of your own."
    )


def kind_name(optimizer: torch.optim.Optimizer) -> str:
    """Its kind, or else its class's dotted name, so that somebody else's Muon is never taken for the built-in one."""
    adapter = find_adapter(optimizer)
    return str(adapter.name) if adapter else _dotted(rule_of(optimizer))


def recorded_adapter(name: str) -> Adapter | None:
    """For a `kind_name`. A class that was unknown when it was recorded may have been registered since."""
    if "." not in name:
        return adapter_named(name)
    return next((adapter for adapter in _ADAPTERS.values() if _dotted(adapter.optimizer_class) == name), None)


def _dotted(rule: type) -> str:
    return f"{rule.__module__}.{rule.__qualname__}"
