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
    """What to go back to: the run before the switch or, after a resume, the checkpoint."""
    band: Band
    steps_left: int
    old_settings: list[dict[str, Any]]

    def state_dict(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("order_id", "steps_left", "old_settings")}
        return plain | {"report": self.report.to_dict(), "band": dict(vars(self.band))}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], snapshot: Snapshot) -> "Trial":
        band = Band(())
        vars(band).update(state["band"])
        return cls(**{**state, "report": MigrationReport.from_dict(state["report"]), "band": band}, kept=snapshot)

    def way_back(self, optimizer: torch.optim.Optimizer) -> Target:
        """The old kind with its old settings, at the rates that its schedule would have reached."""
        before, after = max(self.report.lr_before), max(self.report.lr_after)
        rates = tuple(float(group["lr"]) * before / after for group in optimizer.param_groups) if after else None
        settings = self.old_settings + [{}] * (len(optimizer.param_groups) - len(self.old_settings))
        return Target(adapter_named(self.report.from_kind), lr=rates, groups=settings)
