"""Alert, and the finding that a detector hands over to become one."""

from dataclasses import dataclass
from typing import Any

from raygrad.values import Value


@dataclass(frozen=True)
class Alert(Value):
    """One incident. A field that does not apply, or cannot be told, is None.

    Attributes:
        kind: `nonfinite`, `explosion`, `vanishing`, `outlier_rank`, `replica_drift`, `straggler` or `silent_rank`;
            or what SpikeGuard did: `skipped`, `clipped`, `rank_dropped`, `rollback` or `stopped`.
        rank: The rank at fault; None if all are alike.
        sample_ids: Of that rank's batch, if `GradientMonitor` was given `sample_ids=`.
    """

    kind: str
    step: int
    rank: int | None
    node: str | None
    parameter: str | None
    epoch: int | None
    batch_idx: int | None
    message: str
    sample_ids: list[Any] | None = None

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Finding:
    """Reads as "step 412: {what} on {rank}, batch 118, in {parameter}. {detail}"."""

    kind: str
    what: str
    rank: int | None = None
    parameter: int | None = None
    detail: str = ""


def some_ranks(ranks: list[int]) -> str:
    """As in "rank 3", "ranks 0, 1" or "ranks 0, 1, 2, 3 and 60 more"."""
    more = f" and {len(ranks) - 4} more" if len(ranks) > 4 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:4]))}{more}"
