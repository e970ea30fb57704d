"""The figures of one optimizer step, from one rank or merged from many.

Axis P runs over the model's parameters. In an array of norms, NaN means that there is no figure, and infinity that the
gradient held a value that is not finite.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raygrad.stats import record
from raygrad.stats.record import Floats

# The columns of `StepFigures.per_rank`. The last four are seconds.
RANK, BATCH, LOSS, SAMPLES, DATA, COMPUTE, WAIT, UPDATE = range(8)


@dataclass(slots=True)
class Clue:
    """What one rank knows about its batch, should an alert name it."""

    micro_batch: int = 0  # which of the step's backward passes this is about
    first_nonfinite: int | None = None  # the parameter, in the order of the backward pass
    forward_failed: bool = False  # the loss was not finite
    module: str | None = None  # the first with an output that is not finite, from a replay
    sample_ids: list[Any] | None = None


@dataclass(frozen=True, slots=True)
class Action:
    """Something that SpikeGuard did, in the parts of its alert: "{what} on rank 3, batch 118. {detail}"."""

    kind: str
    what: str
    rank: int | None
    detail: str


@dataclass(slots=True)
class WeightCopy:
    """The weights as some ranks hold them. Ranks with equal records share one copy."""

    ranks: list[int]
    records: Floats  # [P, WIDTH]
    shards: NDArray[np.int64]  # [P]: which shard of each parameter this is; equal numbers mean replicas


@dataclass(slots=True)
class StepFigures:
    step: int
    optimizer: int
    epoch: int
    lr: float
    per_rank: Floats  # [ranks, the columns above]
    members: NDArray[np.bool_]  # [P]: this optimizer's parameters
    log_step: int | None = None  # where Lightning's loggers put this step, if they log it
    loss_scale: float | None = None
    clip_limit: float | None = None  # the norm that the Trainer clips to
    backward_order: NDArray[np.int64] | None = None
    own_norms: Floats | None = None  # [ranks, P], before averaging
    gradient: Floats | None = None  # [P, WIDTH]: these ranks' share of the averaged gradient
    weights: list[WeightCopy] = field(default_factory=list)
    sums: dict[str, NDArray[Any]] = field(default_factory=dict)  # shares that merge by addition; keys below
    clues: dict[int, Clue] = field(default_factory=dict)
    actions: list[Action] = field(default_factory=list)  # the same on every rank

    @property
    def ranks(self) -> NDArray[np.int64]:
        return self.per_rank[:, RANK].astype(np.int64)


CLIPPED_SQUARE = "clipped square"  # [1]: of the whole gradient's norm, after clipping
UPDATE_SQUARES = "update squares"  # [2, P]: of the norms of the step's change and of the weights before it
NONFINITE_BEFORE = "nonfinite before"  # [P]: how many weights were not finite before the first step
HISTOGRAMS = ("gradients", "weights")  # [P, BINS] each


def combine(parts: Sequence[StepFigures]) -> StepFigures:
    """Merge the figures that different ranks took of one step."""
    if len(parts) == 1:
        return parts[0]
    parts = sorted(parts, key=lambda part: part.per_rank[0, RANK])
    per_rank = np.concatenate([part.per_rank for part in parts])
    by_rank = per_rank[:, RANK].argsort()
    own_norms = [part.own_norms for part in parts if part.own_norms is not None]
    gradients = [part.gradient for part in parts if part.gradient is not None]
    return dataclasses.replace(
        parts[0],
        per_rank=per_rank[by_rank],
        own_norms=np.concatenate(own_norms)[by_rank] if len(own_norms) == len(parts) else None,
        gradient=record.merge(np.stack(gradients)) if len(gradients) == len(parts) else None,
        weights=_distinct([copy for part in parts for copy in part.weights]),
        sums={
            key: np.sum([part.sums[key] for part in parts], axis=0)
            for key in parts[0].sums
            if all(key in part.sums for part in parts)
        },
        clues={rank: clue for part in parts for rank, clue in part.clues.items()},
    )


def _distinct(copies: list[WeightCopy]) -> list[WeightCopy]:
    distinct: dict[bytes, WeightCopy] = {}
    for copy in copies:
        key = copy.records.tobytes() + copy.shards.tobytes()
        distinct.setdefault(key, WeightCopy([], copy.records, copy.shards)).ranks += copy.ranks
    return list(distinct.values())


def gradient_norms(records: Floats) -> Floats:
    norms = np.sqrt(record.squared_norm(records))
    norms[records[..., record.COUNT] == 0] = np.nan
    norms[records[..., record.NONFINITE] > 0] = np.inf
    return norms


def first_replicas(copies: Sequence[WeightCopy]) -> NDArray[np.int64]:
    """[copies, P]: the first copy that holds the same shard of the parameter."""
    shards = np.stack([copy.shards for copy in copies])
    columns = np.arange(shards.shape[1])
    first = np.full((shards.max() + 1, len(columns)), len(copies))
    np.minimum.at(first, (shards, columns), np.arange(len(copies))[:, None])
    return first[shards, columns]


def whole_weights(copies: Sequence[WeightCopy]) -> Floats:
    """[P, WIDTH]: the records of the whole parameters, with each shard counted once."""
    if len(copies) == 1:
        return copies[0].records
    records = np.stack([copy.records for copy in copies])
    records[first_replicas(copies) != np.arange(len(copies))[:, None]] = record.EMPTY
    return record.merge(records)
