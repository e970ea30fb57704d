"""The mergeable record: seven float64 figures that describe a set of values.

Arrays of records have the figures on their last axis. The same merge serves chunks, shards, ranks and nodes.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# COUNT is of the finite values, and all but NONFINITE describe only those. M2 is the sum of squared deviations.
COUNT, MEAN, M2, MIN, MAX, ZEROS, NONFINITE = range(7)
WIDTH = 7

# A value of smaller magnitude counts as a zero.
ZERO_THRESHOLD = 1e-8

# The record of no values, which a merge leaves out.
EMPTY = (0.0, 0.0, 0.0, np.inf, -np.inf, 0.0, 0.0)


def empty(*shape: int) -> Floats:
    return np.tile(EMPTY, (*shape, 1))


def merge(records: Floats) -> Floats:
    """Merge along the first axis: [pieces, ..., WIDTH] -> [..., WIDTH]."""
    counts, means = records[..., COUNT], records[..., MEAN]
    merged = records.sum(axis=0)
    mean = (counts / np.maximum(merged[..., COUNT], 1) * means).sum(axis=0)
    merged[..., MEAN] = mean
    merged[..., M2] += (counts * (means - mean) ** 2).sum(axis=0)
    merged[..., MIN] = records[..., MIN].min(axis=0, initial=np.inf)
    merged[..., MAX] = records[..., MAX].max(axis=0, initial=-np.inf)
    return merged


def squared_norm(records: Floats) -> Floats:
    """The sum of squares of the finite values."""
    return records[..., M2] + records[..., COUNT] * records[..., MEAN] ** 2


def figures(records: Floats) -> dict[str, Floats]:
    """The fields of WeightStats, for any number of records. Those that no values can have are NaN."""
    count = np.where(records[..., COUNT] > 0, records[..., COUNT], np.nan)
    nan_if_empty = count * 0
    return {
        "mean": records[..., MEAN] + nan_if_empty,
        "std": np.sqrt(records[..., M2] / count),
        "min": records[..., MIN] + nan_if_empty,
        "max": records[..., MAX] + nan_if_empty,
        "sparsity": records[..., ZEROS] / np.maximum(records[..., COUNT], 1),
        "count": records[..., COUNT],
        "nonfinite": records[..., NONFINITE],
        "norm": np.sqrt(squared_norm(records)),
    }
