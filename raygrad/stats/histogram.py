"""Histograms of tensors over the fixed bins of `raygrad.stats.bins`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raygrad.stats import bins, plain
from raygrad.stats.dense import to_dense


def histogram(tensors: Sequence[Tensor]) -> Tensor:
    """Counts of each tensor's finite values, int64 [len(tensors), bins.BINS], on the first tensor's device."""
    rows = []
    for tensor in tensors:
        values, repeats, zeros = to_dense(tensor)
        row = plain.histograms([values])[0] * repeats
        row[bins.CENTER] += zeros
        rows.append(row.to(tensors[0].device))
    return torch.stack(rows) if rows else torch.zeros(0, bins.BINS, dtype=torch.int64)
