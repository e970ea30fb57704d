"""Comparing each rank with the others."""

import numpy as np

from raygrad.stats.record import Floats


def typical_of_others(values: Floats) -> Floats:
    """What the other ranks show, along axis 0: their median, or with two ranks the other one. NaN is left out."""
    if len(values) == 2:
        return values[::-1]
    # np.nanmedian is ten times slower, and warns.
    ordered = np.sort(values, axis=0)
    count = (~np.isnan(values)).sum(axis=0, keepdims=True)
    low, high = (np.take_along_axis(ordered, index, axis=0) for index in ((count - 1) // 2, count // 2))
    return np.broadcast_to((low + high) / 2, values.shape)
