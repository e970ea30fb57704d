"""A step's figures while they are being taken, and their conversion once they have reached the host."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from raygrad.probes import transfer
from raygrad.probes.accumulation import Pass, own_is_mixed
from raygrad.probes.stopwatch import Lap
from raygrad.probes.transfer import Mark, Measurement
from raygrad.stats import bins, record, step
from raygrad.stats.record import Floats
from raygrad.stats.step import Action, Clue, StepFigures, WeightCopy


@dataclass(slots=True)
class Draft:
    step: int
    optimizer: int
    epoch: int
    batch_idx: int
    rank: int
    lr: float | Tensor
    members: NDArray[np.bool_]
    log_step: int | None
    passes: list[Pass]
    watches_gradients: bool = False
    alone: bool = False  # the only rank, whose own gradient is the average
    own_is_known: bool = False
    gradient: Measurement | None = None
    clip_limit: float | None = None
    clipped: Measurement | None = None  # this rank's share
    clipped_norm: Tensor | None = None  # of the whole gradient, from an optimizer that clips
    weights: Measurement | None = None
    first_weights: Measurement | None = None  # before the first step
    shards: NDArray[np.int64] | None = None
    update: tuple[Measurement, Measurement] | None = None  # of the step's change, and of the weights before it
    histograms: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)
    laps: list[Lap] = field(default_factory=list)
    actions: Callable[[], list[Action]] = list  # SpikeGuard's, which are known once the figures are
    done: Mark = 0.0

    def is_ready(self) -> bool:
        return transfer.has_passed(self.done)

    def finish(self) -> StepFigures:
        losses = [_loss(backward) for backward in self.passes]
        own = self._own_norms_by_pass()
        suspect, clue = self._suspect(losses, own)
        row = np.zeros(step.UPDATE + 1)
        row[step.RANK] = self.rank
        row[step.BATCH] = suspect.batch_idx if suspect else self.batch_idx
        row[step.LOSS] = math.nan if None in losses or not losses else sum(losses) / len(losses)  # type: ignore[arg-type]
        row[step.SAMPLES] = sum(backward.samples for backward in self.passes) or math.nan
        for column, start, end in self.laps:
            row[column] += math.nan if start is None else transfer.seconds_between(start, end)

        figures = StepFigures(
            self.step, self.optimizer, self.epoch, float(self.lr), row[None], self.members, self.log_step
        )
        figures.actions = self.actions()
        if suspect and suspect.scale is not None:
            figures.loss_scale = suspect.scale.item()
        if suspect and suspect.order and self.rank == 0:
            figures.backward_order = np.array(suspect.order)
        if clue != Clue(clue.micro_batch):
            figures.clues[self.rank] = clue
        if self.watches_gradients:
            self._add_gradients(figures, own)
        if self.weights and self.shards is not None:
            figures.weights = [WeightCopy([self.rank], self._records(self.weights), self.shards)]
        if self.first_weights:
            figures.sums[step.NONFINITE_BEFORE] = self._records(self.first_weights)[:, record.NONFINITE]
        if self.update:
            figures.sums[step.UPDATE_SQUARES] = np.array([self._squares(part) for part in self.update])
        for subject, (indices, counts) in self.histograms.items():
            figures.sums[subject] = np.zeros((len(self.members), bins.BINS), np.int64)
            figures.sums[subject][indices] = counts.numpy()
            if subject == "gradients":
                figures.sums[subject][~self.members] = 0
        return figures

    def _add_gradients(self, figures: StepFigures, own: list[Floats]) -> None:
        figures.own_norms = np.full((1, len(self.members)), np.nan)
        if self.gradient:
            figures.gradient = self._records(self.gradient, only_members=True)
        if self.alone and figures.gradient is not None:
            figures.own_norms[0] = step.gradient_norms(figures.gradient)
        elif own and self.own_is_known and not own_is_mixed(self.passes):
            figures.own_norms[0] = own[-1]
        if self.clipped_norm is not None:
            figures.sums[step.CLIPPED_SQUARE] = np.square([self.clipped_norm.item() if self.rank == 0 else 0.0])
        elif self.clipped:
            figures.sums[step.CLIPPED_SQUARE] = self._squares(self.clipped).sum(keepdims=True)
        else:
            figures.clip_limit = self.clip_limit

    def _own_norms_by_pass(self) -> list[Floats]:
        if not any(backward.own for backward in self.passes):
            return []
        records = record.empty(len(self.members))
        return [
            np.where(
                self.members, step.gradient_norms(backward.own.write_into(records) if backward.own else records), np.nan
            )
            for backward in self.passes
        ]

    def _suspect(self, losses: list[float | None], own: list[Floats]) -> tuple[Pass | None, Clue]:
        """The pass to name in an alert: the first that was not finite, or else the one that added most to the norm."""
        if not self.passes:
            return None, Clue()
        failed = [index for index, loss in enumerate(losses) if loss is not None and not math.isfinite(loss)]
        spoilt = [index for index, norms in enumerate(own) if np.isinf(norms).any()]
        # Under a scaler an infinite gradient may be routine, and must not hide a later loss that is not finite.
        faults = failed if failed and self.passes[0].scale is not None else failed + spoilt
        if faults:
            index = min(faults)
        elif len(own) > 1:
            index = int(np.diff(np.sqrt(np.nansum(np.square(own), axis=1)), prepend=0).argmax())
        else:
            index = len(self.passes) - 1
        suspect = self.passes[index]
        clue = Clue(index, None, index in failed, suspect.failed_module, _plain_ids(suspect.sample_ids))
        if index in spoilt:
            order = np.array(suspect.order)
            clue.first_nonfinite = int(order[np.isinf(own[index][order]).argmax()])
        return suspect, clue

    def _records(self, measurement: Measurement, only_members: bool = False) -> Floats:
        records = measurement.write_into(record.empty(len(self.members)))
        if only_members:
            records[~self.members] = record.EMPTY
        return records

    def _squares(self, measurement: Measurement) -> Floats:
        norms = step.gradient_norms(self._records(measurement, only_members=True))
        return np.where(np.isnan(norms), 0, np.square(norms))


def _loss(backward: Pass) -> float | None:
    if backward.loss is None:
        return None
    scale = 1.0 if backward.scale is None else backward.scale.item()
    return backward.loss.item() * backward.loss_factor / scale if scale else None


def _plain_ids(ids: Any) -> list[Any] | None:
    """Numbers and strings only, which any process can unpickle and JSON can hold."""
    if ids is None:
        return None
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    items = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    items = (item.tolist() if hasattr(item, "tolist") else item for item in items)
    return [item if isinstance(item, int | float) else str(item) for item in items]
