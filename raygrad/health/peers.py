"""Comparing each rank with the others."""

import numpy as np

from raygrad.stats.record import Floats


def median(values: Floats) -> Floats:
    """Along axis 0, which is kept with length 1, leaving NaN out. np.nanmedian is ten times slower, and warns."""
    ordered = np.sort(values, axis=0)
    if not np.isnan(ordered[-1]).any():
        return (ordered[None, (len(values) - 1) // 2] + ordered[None, len(values) // 2]) / 2
    count = (~np.isnan(values)).sum(axis=0, keepdims=True)
    low, high = (np.take_along_axis(ordered, index, axis=0) for index in ((count - 1) // 2, count // 2))
    return (low + high) / 2


def typical_of_others(values: Floats) -> Floats:
    """What the other ranks show, along axis 0: the median, or with two ranks the other one."""
    return values[::-1] if len(values) == 2 else np.broadcast_to(median(values), values.shape)
