"""A probation that is under way, and what a checkpoint keeps of it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from raygrad.migration.probation import Band, Probation
from raygrad.migration.registry import adapter_named
from raygrad.migration.report import MigrationReport
from raygrad.migration.snapshot import Snapshot
from raygrad.migration.target import Target


@dataclasses.dataclass
class Trial:
    order_id: str
    report: MigrationReport
    kept: Probation | Snapshot
    """What to go back to: the run before the switch. After a resume: its weights, and the checkpoint's optimizers."""
    band: Band
    steps_left: int
    old_settings: list[dict[str, Any]]

    def state_dict(self) -> dict[str, Any]:
        """Every rank calls this. The weights from before the switch are in it: the checkpoint's may be spoilt."""
        snapshot = self.kept.snapshot if isinstance(self.kept, Probation) else self.kept
        plain = {name: getattr(self, name) for name in ("order_id", "steps_left", "old_settings")}
        return plain | {"report": self.report.to_dict(), "band": dict(vars(self.band)), "weights": snapshot.weights()}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], snapshot: Snapshot) -> "Trial":
        band = Band(())
        vars(band).update(state["band"])
        snapshot.replace_weights(state["weights"])
        report = MigrationReport.from_dict(state["report"])
        return cls(state["order_id"], report, snapshot, band, state["steps_left"], state["old_settings"])

    def way_back(self, optimizer: torch.optim.Optimizer) -> Target:
        """The old kind and settings, at the rates that its schedule would have reached, with no spoilt momentum."""
        before, after = max(self.report.lr_before), max(self.report.lr_after)
        rates = tuple(float(group["lr"]) * before / after for group in optimizer.param_groups) if after else None
        settings = self.old_settings + [{}] * (len(optimizer.param_groups) - len(self.old_settings))
        return Target(adapter_named(self.report.from_kind), lr=rates, transfer_momentum=False, groups=settings)
