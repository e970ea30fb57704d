"""A checked request: the kind to become, with which arguments, and how to treat the old state."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raygrad.errors import ConfigurationError
from raygrad.migration.adapter import Adapter
from raygrad.migration.registry import adapter_named

OPTIONS = ("transfer_momentum", "reset_step", "momentum_scale")


@dataclasses.dataclass(frozen=True)
class Target:
    adapter: Adapter
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The target's own arguments, the rate aside."""
    lr: float | Sequence[float] | None = None
    transfer_momentum: bool = True
    reset_step: bool = False
    momentum_scale: float = 1.0
    groups: Sequence[Mapping[str, Any]] = ()
    """Settings for each group, where the new optimizer has already been written down in code."""

    @classmethod
    def parse(cls, kind: str, options: Mapping[str, Any]) -> "Target":
        """Raises ConfigurationError for whatever can be judged without the optimizer."""
        adapter, arguments = adapter_named(kind), {name: _frozen(value) for name, value in options.items()}
        own = {name: arguments.pop(name) for name in ("lr", *OPTIONS) if name in arguments}
        if unknown := [name for name in arguments if name not in adapter.arguments()]:
            raise ConfigurationError(
                f"{adapter.name} has no argument {', '.join(map(repr, unknown))}. It takes "
                f"{', '.join(adapter.arguments())}; a migration also takes {', '.join(OPTIONS)}."
            )
        target = cls(adapter, arguments, **own)
        target._check_options()
        target.try_a_step(dict(adapter.defaults) | arguments, torch.device("cpu"))
        return target

    @property
    def keeps_state(self) -> bool:
        return self.transfer_momentum and not self.reset_step and self.momentum_scale == 1

    def given(self, number: int) -> dict[str, Any]:
        """The settings that were asked for in one group."""
        return dict(self.arguments) | dict(self.groups[number] if self.groups else {})

    def try_a_step(self, arguments: Mapping[str, Any], device: torch.device) -> None:
        """Step a toy, so that arguments which fail only in `step` are refused before the switch."""
        if device.type == "cpu":
            arguments = {name: value for name, value in arguments.items() if name != "capturable"}
        toy = torch.ones(2, 2, device=device)
        toy.grad = torch.ones_like(toy)
        try:
            self.adapter.optimizer_class([toy], **arguments).step()  # type: ignore[call-arg]
        except (TypeError, ValueError, IndexError, RuntimeError, AssertionError) as error:
            usual = ", ".join(f"{name}={value!r}" for name, value in self.adapter.arguments().items())
            raise ConfigurationError(
                f"{self.adapter.name} does not work with {dict(self.arguments)}: {error}. Its defaults are {usual}."
            ) from error

    def _check_options(self) -> None:
        rates = self.lr if isinstance(self.lr, tuple) else () if self.lr is None else (self.lr,)
        if not all(_is_number(rate) and rate >= 0 for rate in rates) or (self.lr is not None and not any(rates)):
            raise ConfigurationError(
                f"lr={self.lr!r} cannot work. Give a number above 0, or one a group, or none to have it calibrated."
            )
        if not (_is_number(self.momentum_scale) and self.momentum_scale >= 0):
            raise ConfigurationError(f"momentum_scale={self.momentum_scale!r} cannot work. Give a number, 0 or more.")
        defaults = self.adapter.arguments()
        flags = {name: value for name, value in self.arguments.items() if isinstance(defaults[name], bool)}
        flags |= {"transfer_momentum": self.transfer_momentum, "reset_step": self.reset_step}
        for name, value in flags.items():
            if not isinstance(value, bool):
                raise ConfigurationError(f"{name}={value!r} cannot work. Give True or False.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _frozen(value: Any) -> Any:
    """JSON and YAML turn a tuple into a list, and YAML reads 3e-4 as text."""
    if isinstance(value, list | tuple):
        return tuple(_frozen(element) for element in value)
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
