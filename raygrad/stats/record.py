"""The mergeable record: seven float64 figures that describe a set of values.

Arrays of records have the figures on their last axis. The same merge serves chunks, shards, ranks and nodes.
"""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# COUNT is of the finite values, and all but NONFINITE describe only those. M2 is the sum of squared deviations.
COUNT, MEAN, M2, MIN, MAX, ZEROS, NONFINITE = range(7)
WIDTH = 7

# A value of smaller magnitude counts as a zero.
ZERO_THRESHOLD = 1e-8
# The largest such magnitude in each precision. The nearest float32 to the threshold lies under it.
LARGEST_ZERO_32 = float(np.float32(ZERO_THRESHOLD))
LARGEST_ZERO_64 = float(np.nextafter(ZERO_THRESHOLD, 0))

# The record of no values, which a merge leaves out.
EMPTY = (0.0, 0.0, 0.0, np.inf, -np.inf, 0.0, 0.0)


def empty(*shape: int) -> Floats:
    return np.full((*shape, WIDTH), EMPTY)


def merge[Array](records: Array, xp: ModuleType = np) -> Array:
    """Merge along the first axis: [pieces, ..., WIDTH] -> [..., WIDTH]. For a tensor, pass `xp=torch`."""
    pieces: Any = records
    merged = pieces.sum(axis=0)
    if not len(pieces):
        merged[..., MIN], merged[..., MAX] = np.inf, -np.inf
        return merged
    counts, means = pieces[..., COUNT], pieces[..., MEAN]
    low, high = xp.amin(pieces[..., MIN], axis=0), xp.amax(pieces[..., MAX], axis=0)
    mean = (counts / merged[..., COUNT].clip(min=1) * means).sum(axis=0)
    mean = xp.where(low == high, low, mean)  # so that rounding gives equal values no spread
    merged[..., M2] += (counts * (means - mean) * (means - mean)).sum(axis=0)
    merged[..., MEAN], merged[..., MIN], merged[..., MAX] = mean, low, high
    return merged


def squared_norm[Array](records: Array) -> Array:
    """The sum of squares of the finite values."""
    rows: Any = records
    return rows[..., M2] + rows[..., COUNT] * rows[..., MEAN] ** 2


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
