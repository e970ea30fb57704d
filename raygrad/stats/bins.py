"""The fixed bins of histograms: one for each sign and power of two. Histograms merge by addition."""

import numpy as np
from numpy.typing import NDArray

from raygrad.stats.record import Floats

LOWEST_EXPONENT = -64
CENTER = 127
BINS = 2 * CENTER + 1


def edges() -> Floats:
    """The BINS + 1 ascending edges: -2**63, ..., -2**-64, 2**-64, ..., 2**63.

    A value on an edge counts in the bin further from zero. Bin CENTER holds the zeros, and the outermost bins
    also hold the finite values beyond them.
    """
    positive = 2.0 ** np.arange(LOWEST_EXPONENT, LOWEST_EXPONENT + CENTER + 1)
    return np.concatenate([-positive[::-1], positive])


def trim(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], Floats]:
    """One histogram without the empty bins at its ends, as `numpy.histogram`'s (counts, edges)."""
    occupied = np.flatnonzero(counts)
    start, stop = (occupied[0], occupied[-1] + 1) if len(occupied) else (CENTER, CENTER + 1)
    return counts[start:stop], edges()[start : stop + 1]
