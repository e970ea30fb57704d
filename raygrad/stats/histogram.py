"""Histograms of tensors over the fixed bins of `raygrad.stats.bins`."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from raygrad.stats import bins
from raygrad.stats.backends import rows_of
from raygrad.stats.batch import Batch


def histogram(tensors: Sequence[Tensor]) -> Tensor:
    """Counts of each tensor's finite values, int64 [len(tensors), bins.BINS], on the first one's device.

    It takes the same tensors as `measure_records`, and likewise does not wait for a GPU.
    """
    return rows_of(tensors, _counts) if len(tensors) else torch.zeros(0, bins.BINS, dtype=torch.int64, device="cpu")


def _counts(backend: ModuleType, batch: Batch) -> Tensor:
    counts = backend.histograms(batch)
    for index, repeats, zeros in batch.implied:
        counts[index].mul_(repeats)[bins.CENTER].add_(zeros)
    return counts
