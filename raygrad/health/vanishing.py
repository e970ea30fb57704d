"""Gradients that have died, as opposed to those that are always nil, such as that of a bias before a normalisation."""

import numpy as np
from numpy.typing import NDArray

from raygrad.health.alert import Finding
from raygrad.health.nonfinite import first_in_backward
from raygrad.health.series import NormSeries, Verdict
from raygrad.stats.step import StepFigures

_AFTER_A_FALL = 3  # steps under the threshold, for a gradient that was healthy and steady
_OTHERWISE = 20  # without doubling, for any other: behind a layer that starts at zero, gradients grow from nothing
_HEALTHY = 100  # times the threshold


class Vanishing:
    REMEMBERS = ("_streak", "_flat", "_anchor", "_reported")

    def __init__(self, shape: tuple[int, int], is_matrix: NDArray[np.bool_]) -> None:
        # Columns: the parameters, then the whole model.
        self._columns = np.append(np.arange(len(is_matrix)), -1)
        self._always_expected = np.append(is_matrix, True)
        self._streak = np.zeros((shape[0], len(self._columns)), np.int64)
        self._flat = self._streak.copy()  # the part of the streak since the norm last doubled
        self._anchor = np.zeros(self._streak.shape)
        self._reported = np.zeros(self._streak.shape, bool)

    def check(self, figures: StepFigures, verdict: Verdict, series: NormSeries) -> Finding | None:
        vanished = verdict.vanished[:, self._columns]
        self._streak = (self._streak + 1) * vanished
        norms = verdict.norms[:, self._columns]
        anew = (self._streak == 1) | (norms > 2 * self._anchor)
        self._flat, self._anchor = np.where(anew, 1, self._flat + 1) * vanished, np.where(anew, norms, self._anchor)
        self._reported &= vanished
        if self._streak.max() < _AFTER_A_FALL:
            return None

        level, count, vanishings = (
            series.state[name][:, self._columns] for name in ("baseline_level", "baseline_count", "vanishings")
        )
        # A parameter that some batches leave without a gradient, a rarely chosen expert say, has not died.
        steady = (vanishings - self._streak) * 100 <= count
        fell = steady & (count >= 5) & (np.exp(level) > _HEALTHY * series.thresholds.vanishing)
        dead = np.where(fell, self._streak >= _AFTER_A_FALL, self._flat >= _OTHERWISE)
        dead &= fell | (steady & self._always_expected)
        dead[1:, :-1] = False  # one rank's batches may well miss a parameter
        fresh = dead & ~self._reported
        # What is dying at the same time belongs to this incident.
        self._reported |= vanished if fresh.any() else dead

        under = f"under {series.thresholds.vanishing:.3g}"
        only_rank = 0 if len(dead) == 2 else None
        if fresh[0, -1]:
            detail = (
                f"The whole model's norm has been {under} for {self._streak[0, -1]} steps: nothing is being learnt."
            )
            return Finding("vanishing", "vanishing gradient", only_rank, None, detail)
        if (parameter := first_in_backward(fresh[0, :-1], figures)) is not None:
            others = int(dead[0, :-1].sum()) - 1
            detail = f"Its norm has been {under} for {self._streak[0, parameter]} steps"
            detail += f", like that of {others} more parameters." if others else "."
            advice = " Look for a dead or saturated activation after it."
            return Finding("vanishing", "vanishing gradient", only_rank, parameter, detail + advice)
        if fresh[1:, -1].any():
            rank = int(fresh[1:, -1].argmax())
            detail = f"Its norm has been {under} for {self._streak[1 + rank, -1]} steps. Look at that rank's labels."
            return Finding("vanishing", "vanishing gradient", rank, None, detail)
        return None
