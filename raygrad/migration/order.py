"""A request to migrate, as it travels from whoever asked to the ranks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from raygrad.errors import ConfigurationError
from raygrad.migration.kinds import normalize_kind
from raygrad.values import Value


@dataclasses.dataclass(frozen=True)
class MigrationOrder(Value):
    """The ranks judge `to` and `options`, since a kind may be registered in the training process alone."""

    id: str
    to: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """`lr`, `transfer_momentum`, `reset_step`, `momentum_scale`, `probation` and the target's own arguments."""
    optimizer: int = 0
    dry_run: bool = False
    step: int | None = None
    """Hold the order until this many optimizer steps are done. None or a past step: as soon as possible."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "to", normalize_kind(self.to))
        for name, value in (("optimizer", self.optimizer), ("step", 0 if self.step is None else self.step)):
            if not isinstance(value, int) or value < 0:
                raise ConfigurationError(f"{name}={value!r} cannot work: give a whole number, 0 or more.")

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "MigrationOrder":
        return cls(**fields)
