"""What a migration did, or why it did not."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any

from raygrad.migration.kinds import normalize_kind
from raygrad.values import Value

_JSON_KEYS = {"from_kind": "from", "to_kind": "to"}


class MigrationStatus(enum.StrEnum):
    COMMITTED = "committed"
    DRY_RUN = "dry run"
    ABORTED = "aborted"
    ROLLED_BACK = "rolled back"


@dataclasses.dataclass(frozen=True)
class MigrationReport(Value):
    """Counts are of parameter tensors, each once however it is split, so they are the same at any world size."""

    params_migrated: int = 0
    """Parameters that had been stepped."""
    params_with_transferred_momentum: int = 0
    params_with_reset_momentum: int = 0
    """Parameters whose momentum was dropped: the target keeps none, or `transfer_momentum=False`."""
    steps_preserved: int = 0
    steps_reset: int = 0
    from_kind: str = "unknown"
    to_kind: str = "unknown"
    status: MigrationStatus = MigrationStatus.COMMITTED
    step: int | None = None
    """Optimizer steps done at the switch; None if nothing counted them."""
    lr_before: tuple[float, ...] = ()
    """One rate a parameter group."""
    lr_after: tuple[float, ...] = ()
    lr_choice: str = ""
    """How `lr_after` was chosen."""
    watched_steps: int = 0
    """Steps spent watching gradients, to estimate a second moment that the source lacks."""
    ranks: int = 1
    seconds: float = 0.0
    """The pause in training, on the slowest rank."""
    reason: str = ""
    """Why it was aborted or rolled back."""
    notes: tuple[str, ...] = ()
    """What else changed: weight decay, a scheduler's momentum cycle."""
    optimizer: int = 0

    def __post_init__(self) -> None:
        for name in _JSON_KEYS:
            object.__setattr__(self, name, normalize_kind(getattr(self, name)))
        for name in ("lr_before", "lr_after", "notes"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "status", MigrationStatus(self.status))

    @classmethod
    def combine(cls, reports: Iterable["MigrationReport"]) -> "MigrationReport":
        """One report from one a rank. The ranks have voted, so each one's counts and rates are the whole model's."""
        reports = list(reports)
        failed = [report for report in reports if report.reason]
        return dataclasses.replace(
            (failed or reports)[0],
            ranks=sum(report.ranks for report in reports),
            seconds=max(report.seconds for report in reports),
            reason="; ".join(dict.fromkeys(report.reason for report in failed)),
        )

    def to_dict(self) -> dict[str, Any]:
        return {_JSON_KEYS.get(name, name): value for name, value in super().to_dict().items()}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "MigrationReport":
        keys = {field.name: _JSON_KEYS.get(field.name, field.name) for field in dataclasses.fields(cls)}
        return cls(**{name: fields[key] for name, key in keys.items() if key in fields})

    def __str__(self) -> str:
        which = f" of optimizer {self.optimizer}" if self.optimizer else ""
        when = "" if self.step is None else f" at step {self.step}"
        ranks = f"{self.ranks} rank{'s' * (self.ranks != 1)}"
        rows = [("reason", self.reason)] if self.reason else []
        if self.status != MigrationStatus.ABORTED:
            momentum = f"{self.params_with_transferred_momentum} transferred, {self.params_with_reset_momentum} reset"
            rows += [
                ("parameters", f"{self.params_migrated} migrated"),
                ("momentum", momentum),
                ("step counts", f"{self.steps_preserved} preserved, {self.steps_reset} reset"),
                ("rate", f"{_rates(self.lr_before)} -> {_rates(self.lr_after)} ({self.lr_choice})"),
            ]
        if self.watched_steps:
            rows.append(("watched", f"{self.watched_steps} steps' gradients before the switch"))
        rows += [("note", note) for note in self.notes]
        head = f"Migration{which} from {self.from_kind} to {self.to_kind}: {self.status}{when}"
        return "\n".join([f"{head} ({ranks}, {self.seconds:.3f} s)", *(f"  {name:<12}{text}" for name, text in rows)])


def _rates(rates: tuple[float, ...]) -> str:
    distinct = list(dict.fromkeys(f"{rate:.3g}" for rate in rates))
    return ", ".join(distinct if len(distinct) <= 4 else [*distinct[:2], "...", distinct[-1]])
