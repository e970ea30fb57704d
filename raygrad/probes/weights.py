"""Measuring the weights, and how far a step moves them."""

import torch
from torch import Tensor

from raygrad.probes import transfer
from raygrad.probes.draft import Draft
from raygrad.probes.interval import Interval
from raygrad.probes.shares import Shares
from raygrad.probes.transfer import Measurement
from raygrad.stats.histogram import histogram
from raygrad.stats.measure import measure_records

# The copy of the weights is made only if this many times its size is free, so that the optimizer still finds room.
_HEADROOM = 4


class WeightProbe:
    def __init__(self, shares: Shares, updates: Interval, histograms: Interval) -> None:
        self._shares, self._updates, self._histograms = shares, updates, histograms
        self._is_first_step = True
        self._before: tuple[list[int], list[Tensor]] | None = None

    def before_step(self, draft: Draft) -> bool:
        """False if the step's update should be measured, and there is no room for that."""
        if self._is_first_step:
            indices, weights = self._shares.weights(self._shares.mine)
            draft.first_weights, self._is_first_step = Measurement(indices, measure_records(weights)), False
        if not self._updates.is_due(draft.step):
            return True
        indices, weights = self._shares.weights([index for index in self._shares.mine if draft.members[index]])
        if not _has_room_for(weights):
            return False
        # At least float32, in which the difference of two 16-bit weights is exact.
        copies = [one.detach().to(torch.promote_types(one.dtype, torch.float32), copy=True) for one in weights]
        self._before = indices, copies
        return True

    def after_step(self, draft: Draft) -> None:
        indices, weights = self._shares.weights(range(len(draft.members)))
        draft.weights, draft.shards = Measurement(indices, measure_records(weights)), self._shares.shards
        if self._before:
            (indices, copies), self._before = self._before, None
            before = Measurement(indices, measure_records(copies))
            for copy, weight in zip(copies, self._shares.weights(indices)[1], strict=True):
                copy.sub_(weight.detach())
            draft.update = Measurement(indices, measure_records(copies)), before
        if self._histograms.is_due(draft.step):
            indices, weights = self._shares.weights(self._shares.mine)
            draft.histograms["weights"] = indices, transfer.to_host(histogram(weights))


def _has_room_for(weights: list[Tensor]) -> bool:
    if not (weights and weights[0].is_cuda):
        return True
    device = weights[0].device
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free > _HEADROOM * sum(weight.numel() * max(4, weight.element_size()) for weight in weights)
