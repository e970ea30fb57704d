"""All figures of any number of tensors, from one pass over their memory."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from raygrad.stats import plain, record
from raygrad.stats.dense import to_dense
from raygrad.stats.weight_stats import WeightStats


def measure(tensors: Mapping[str, Tensor]) -> dict[str, WeightStats]:
    """The figures of each tensor, by name."""
    records = measure_records(list(tensors.values()))
    return dict(zip(tensors, WeightStats.from_records(records.cpu().numpy()), strict=True))


def measure_records(tensors: Sequence[Tensor]) -> Tensor:
    """A float64 record for each tensor, [len(tensors), record.WIDTH], on the first tensor's device."""
    rows = []
    for tensor in tensors:
        values, repeats, zeros = to_dense(tensor)
        row = plain.records([values])[0]
        for column in (record.COUNT, record.M2, record.ZEROS, record.NONFINITE):
            row[column] *= repeats
        if zeros:
            row = record.merge(torch.stack([row, row.new_tensor([zeros, 0, 0, 0, 0, zeros, 0])]), torch)
        rows.append(row.to(tensors[0].device))
    return torch.stack(rows) if rows else torch.from_numpy(record.empty(0))
