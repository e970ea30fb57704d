"""How far above its level a loss may be before it counts as high."""

import itertools
import math
import statistics
from collections.abc import Iterable

_DEVIATIONS = 4.0
_LEAST_MARGIN = 0.05


def step_noise(losses: Iterable[float]) -> float:
    """From step to step, so that a falling loss does not pass for noise."""
    return math.sqrt(statistics.fmean((b - a) * (b - a) for a, b in itertools.pairwise(losses)) / 2)


def upper_limit(level: float, noise: float) -> float:
    return level + max(_DEVIATIONS * noise, _LEAST_MARGIN * abs(level))
