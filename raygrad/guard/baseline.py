"""The recent level of a gradient's norm, and how far above it a spike begins."""

import math
import statistics
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

_LEVEL_STEPS = 15  # few, so that the level follows a norm that grows steadily
_MEMORY = 256
_LOSS_STEPS = 64
_LOSS_RANGES = 3
_WARM_UP = 5
_YOUTH = 20  # a baseline of this many steps asks for twice the rise
# A spike's rise is beyond these multiples of these quantiles. The first is five standard deviations if the norm's
# logarithm is normal, and the second allows for a heavier tail.
_MARGINS = ((0.9, 4.0), (0.99, 2.0))
_LARGEST_RISE = 100.0


class Limits(NamedTuple):
    level: float = 0.0
    spike: float = sys.float_info.max  # finite, so that an infinite norm is above it
    samples: float = 0.0  # in a usual step, on all ranks together; 0 if unknown
    loss: float = math.inf  # if any rank's is above this, a spike begins at half the norm


@dataclass
class Baseline:
    """It is given healthy steps only, so neither a spike nor a NaN can move it.

    Attributes:
        rises: For each step, the logarithm of its norm over the level before it.
        losses: The highest among the ranks.
    """

    norms: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    rises: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def add(self, norm: float, samples: float, loss: float = math.nan) -> None:
        if math.isfinite(loss):
            self.losses = [*self.losses[1 - _LOSS_STEPS :], loss]
        if self.norms:
            self.rises.append(math.log(norm) - math.log(self._level()))
        self.norms.append(norm)
        self.samples.append(samples)
        del self.norms[:-_MEMORY], self.rises[:-_MEMORY], self.samples[:-_LEVEL_STEPS]

    def limits(self, least_factor: float) -> Limits:
        if len(self.norms) < _WARM_UP:
            return Limits()
        level, count = self._level(), len(self.rises)
        rises = sorted(self.rises)
        rise = max(multiple * rises[int(quantile * (count - 1))] for quantile, multiple in _MARGINS)
        factor = max(least_factor, math.exp(min(rise, _LARGEST_RISE))) * (1 + _YOUTH / count)
        ordinary = sorted(self.norms)[int(0.9 * count)]  # a return to that, after some easy batches, is no spike
        return Limits(level, max(level * factor, 2 * ordinary), statistics.median(self.samples), self._loss_limit())

    def _loss_limit(self) -> float:
        if len(self.losses) < _LOSS_STEPS:
            return math.inf
        level = statistics.median(self.losses)
        return level + _LOSS_RANGES * (max(self.losses) - level)

    def _level(self) -> float:
        return statistics.median(self.norms[-_LEVEL_STEPS:])
