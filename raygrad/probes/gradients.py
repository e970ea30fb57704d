"""Measuring this rank's share of the averaged gradient."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raygrad.optim.sharded import ShardedOptimizer
from raygrad.probes import transfer
from raygrad.probes.draft import Draft
from raygrad.probes.interval import Interval
from raygrad.probes.shares import Shares
from raygrad.probes.transfer import Measurement
from raygrad.stats.histogram import histogram
from raygrad.stats.measure import measure_records


class GradientProbe:
    """`.grad` is measured right after the backward pass, since code may clip it at any time from then on.

    Wherever a `scale` is passed, it is what a loss scaler has left the gradients multiplied by.
    """

    def __init__(self, shares: Shares, histogram_interval: Interval, replaceable: Sequence[Tensor]) -> None:
        """`replaceable` are the parameters whose `.grad` the user's code may set between backward and step."""
        self._shares, self._histogram_interval, self._replaceable = shares, histogram_interval, replaceable
        self._measurement: Measurement | None = None
        self._histograms: tuple[list[int], Tensor] | None = None
        self._measured: list[weakref.ref[Tensor] | None] | None = None  # the tensors that their `.grad` held

    def measure(self, step: int, scale: Tensor | None, own: Measurement | None = None) -> None:
        """`own`, if given, is a measurement of the same tensors, which saves a pass if it covers them all."""
        self._measured = [None if (grad := one.grad) is None else weakref.ref(grad) for one in self._replaceable]
        self._measurement = self._histograms = None
        if (found := self._shares.gradients()) is None:
            return
        indices, gradients = found
        self._measurement = own if own and sorted(own.indices) == indices else _measure(indices, gradients, scale)
        if self._histogram_interval.is_due(step):
            self._histograms = indices, _histograms(gradients, scale)

    def forget(self) -> None:
        self._measured = None

    def is_current(self, members: NDArray[np.bool_]) -> bool:
        """Clipping changes a gradient in place. Another tensor in `.grad` is another gradient."""
        return self._measured is not None and all(
            then is None if now.grad is None else then is not None and then() is now.grad
            for then, now, is_member in zip(self._measured, self._replaceable, members, strict=False)
            if is_member
        )

    def fill(self, draft: Draft) -> None:
        draft.gradient = self._measurement
        if self._histograms and self._histogram_interval.is_due(draft.step):
            draft.histograms["gradients"] = self._histograms

    def fill_from_pieces(self, draft: Draft, indices: Sequence[int | None], optimizer: ShardedOptimizer) -> None:
        """From a sharded optimizer, which alone has the average, and has measured its pieces of it for clipping."""
        rows = [row for row, index in enumerate(indices) if index is not None]
        known = [index for index in indices if index is not None]
        if (records := optimizer.gradient_records()) is None:
            return
        draft.gradient = Measurement(known, records.clone(), rows=rows)
        if self._histogram_interval.is_due(draft.step):
            pieces = zip(indices, optimizer.gradient_pieces() or (), strict=True)
            held = {index: piece for index, piece in pieces if index is not None and piece is not None}
            draft.histograms["gradients"] = list(held), _histograms(list(held.values()), None)

    def fill_clipped(self, draft: Draft, scale: Tensor | None) -> None:
        if found := self._shares.gradients():
            draft.clipped = _measure(*found, scale)


def _measure(indices: list[int], gradients: list[Tensor], scale: Tensor | None) -> Measurement:
    return Measurement(indices, measure_records(gradients), None if scale is None else transfer.to_host(scale))


def _histograms(gradients: list[Tensor], scale: Tensor | None) -> Tensor:
    if scale is None or not gradients:
        return transfer.to_host(histogram(gradients))
    return transfer.to_host(torch.cat([histogram([gradient / scale]) for gradient in gradients]))
