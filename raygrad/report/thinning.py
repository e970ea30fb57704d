"""Fewer points for the same picture. A spike, or a step that was not finite, is never thinned away."""

import numpy as np
from numpy.typing import NDArray

from raygrad.stats.record import Floats


def starts(length: int, most: int) -> NDArray[np.int64]:
    """Where each of at most `most` nearly equal buckets begins."""
    buckets = min(length, most)
    return np.arange(buckets) * length // max(buckets, 1)


def extremes(values: Floats, most: int) -> NDArray[np.int64]:
    """The indices of about `most` of these finite values: both ends, and each bucket's least and greatest."""
    if len(values) <= most:
        return np.arange(len(values))
    width = -(-2 * len(values) // most)
    buckets = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    offsets = np.arange(len(buckets)) * width
    return np.unique([0, len(values) - 1, *(offsets + buckets.argmin(axis=1)), *(offsets + buckets.argmax(axis=1))])


def peaks(values: Floats, most: int) -> Floats:
    """The greatest of each bucket, along the first axis."""
    return np.fmax.reduceat(values, starts(len(values), most)) if len(values) else values


def stretches(steps: Floats, chosen: NDArray[np.bool_], gap: float) -> list[tuple[float, float]]:
    """The first and last step of each stretch of chosen ones. Those less than `gap` steps apart are joined."""
    if not len(indices := np.flatnonzero(chosen)):
        return []
    breaks = (np.diff(indices) > 1) & (np.diff(steps[indices]) >= gap)
    firsts, lasts = steps[indices[np.r_[True, breaks]]], steps[indices[np.r_[breaks, True]]]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def finite_median(values: Floats, axis: int) -> Floats:
    """The lower median, with the axis kept; NaN where nothing is finite. numpy's nanmedian is slow and warns."""
    ordered = np.sort(np.where(np.isfinite(values), values, np.nan), axis=axis)
    middle = (np.isfinite(ordered).sum(axis=axis, keepdims=True) - 1) // 2
    return np.take_along_axis(ordered, middle, axis=axis)
