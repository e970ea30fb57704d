"""A function along one line: its slope by finite differences, and how far that slope can be trusted."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from raygrad.checking.config import Stencil

RUNG = 3  # the ratio of one step to the next
_PATIENCE = 2  # longer steps that may do no better before the search ends
_MOST_RUNGS = 40


class Estimate(NamedTuple):
    slope: float
    uncertainty: float
    step: float


class Noise(NamedTuple):
    """The rounding error of one value."""

    least: float  # between points that are a few roundings apart
    usual: float


class Line:
    """`function(t)` is NaN where it is undefined.

    Attributes:
        analytic_at: Gives the analytic slope at a distance, if that can be had.
        shortest: The least step that may be taken, and `longest` the greatest.
    """

    def __init__(
        self,
        function: Callable[[float], float],
        at_zero: float,
        noise: Noise,
        stencil: Stencil,
        shortest: float,
        longest: float,
    ) -> None:
        self._function, self._values, self._stencil = function, {0.0: at_zero}, stencil
        self.analytic_at: Callable[[float], float] | None = None
        self.noise, self.shortest, self.longest = noise, shortest, longest

    def _at(self, t: float) -> float:
        key = float(f"{t:.12g}")  # a step that is reached by two ways is computed once
        if key not in self._values:
            self._values[key] = self._function(t) - self._values[0.0]
        return self._values[key] if key else 0.0

    def slope(self, step: float) -> float:
        return sum(weight * self._at(offset * step) for offset, weight in self._stencil.weights.items()) / step

    def rounding(self, step: float) -> float:
        return self.noise.usual * sum(map(abs, self._stencil.weights.values())) / step

    def step_for(self, rounding: float) -> float:
        """The shortest at which the slope's rounding error is no more than this."""
        return self.bounded(self.rounding(1) / rounding if rounding else math.inf)

    def bounded(self, step: float) -> float:
        return min(max(step, self.shortest), self.longest)

    def is_flat(self, step: float) -> bool:
        return not any(self._at(offset * step) for offset in self._stencil.weights)

    def estimate(self, step: float) -> Estimate:
        slope, longer = self.slope(step), RUNG * step
        uncertainty = abs(slope - self.slope(longer)) / (RUNG - 1) + self.rounding(step)
        if not self._stencil.side:
            # Across a kink all steps agree on the mean of two slopes, but the gap between the two does not shrink.
            uncertainty += abs(self._gap(step) - self._gap(longer) / RUNG) / 2
        return Estimate(slope, uncertainty if math.isfinite(uncertainty) else math.inf, step)

    def _gap(self, step: float) -> float:
        return (self._at(step) + self._at(-step)) / step

    def search(self, step: float, suffices: Callable[[Estimate], bool]) -> Estimate:
        """Shorter steps escape kinks and curvature, and longer ones noise."""
        best = self.estimate(step)
        for shorter in self.rungs(step, 1 / RUNG):
            if suffices(best) or self.rounding(shorter) >= best.uncertainty:
                break
            best = min(best, self.estimate(shorter), key=lambda one: one.uncertainty)
        misses = 0
        for longer in self.rungs(step, RUNG):
            if suffices(best) or misses == _PATIENCE:
                break
            estimate = self.estimate(longer)
            best, misses = (estimate, 0) if estimate.uncertainty < best.uncertainty else (best, misses + 1)
        return best

    def rungs(self, step: float, ratio: float) -> Iterator[float]:
        for _ in range(_MOST_RUNGS):
            step *= ratio
            if not self.shortest <= step <= self.longest:
                return
            yield step

    def with_scatter(self, estimate: Estimate) -> Estimate:
        """The search picks the step whose uncertainty happens to look least. Steps near it show the real one."""
        slopes = [self.slope(estimate.step * factor) for factor in (0.53, 0.71, 0.87, 1.29)]
        scatter = sum(abs(slope - estimate.slope) for slope in slopes) / len(slopes)
        return estimate._replace(uncertainty=max(scatter, estimate.uncertainty) if math.isfinite(scatter) else math.inf)

    def with_kinks(self, estimate: Estimate, analytic: float) -> Estimate:
        """A difference is the mean slope over its step. Amid many kinks that is not the slope at the step's middle,
        and all steps above the noise may agree on it. The analytic slope's own mean shows by how much.
        """
        if self.analytic_at is None:
            return estimate
        sides = [self._stencil.side] if self._stencil.side else [-1, 1]
        slopes = [self.analytic_at(side * part * estimate.step) for side in sides for part in (1 / 6, 3 / 6, 5 / 6)]
        shift = abs(sum(slopes) / len(slopes) - analytic)
        return estimate._replace(uncertainty=math.hypot(estimate.uncertainty, shift / 2))
