"""A rank whose gradients stay unlike the others'."""

import numpy as np

from raygrad.health.alert import Finding
from raygrad.health.peers import typical_of_others
from raygrad.stats.record import Floats

# All figures are of the norm's logarithm.
_LEAST_GAP = np.log(1.25)
_LEAST_GAP_OF_A_PARAMETER = np.log(1.5)
_NOISES = 2.0  # a gap must also be this many times the batch-to-batch noise
_WARM_UP = 10
# With the score capped at 2, one step cannot raise it to 1: that takes at least seven.
_MEMORY = 0.1


class Outliers:
    def __init__(self, world_size: int, parameters: int) -> None:
        shape = (world_size, parameters + 1)
        self._least = np.append(np.full(parameters, _LEAST_GAP_OF_A_PARAMETER), _LEAST_GAP)
        self._steps = 0
        self._last_gap = np.full(shape, np.nan)
        self._noise = np.zeros(parameters + 1)
        self._score = np.zeros(shape)
        self._past = np.full(shape, np.nan)  # each rank's level while it was like the others
        self._recent = np.full(shape, np.nan)
        self._reported = np.zeros(world_size, bool)

    def check(self, norms: Floats) -> Finding | None:
        """`norms` is [ranks, parameters + 1], with the whole model last."""
        levels = np.log(norms, out=np.full(norms.shape, np.nan), where=(norms > 0) & (norms < np.inf))
        gap = levels - typical_of_others(levels)
        self._learn_noise(gap)
        if self._steps < _WARM_UP // 2:
            return None
        unit = np.maximum(self._least, _NOISES * self._noise * (1 + _WARM_UP / 2 / self._steps))
        size = np.clip(np.where(np.isnan(gap), 0, gap) / unit, -2, 2)
        self._score += _MEMORY * (size - self._score)
        strength = np.abs(self._score)
        if len(norms) == 2:
            _follow(self._past, np.where((np.abs(size) < 1) & (strength < 0.5), levels, np.nan))
            _follow(self._recent, levels, memory=0.3)

        worst = strength.max(axis=1)
        self._reported &= worst > 0.4
        fresh = (worst > 1) & ~self._reported
        if not fresh.any():
            return None
        rank = int(np.argmax(worst * fresh))
        self._reported[slice(None) if len(norms) == 2 else rank] = True
        return self._describe(rank, gap)

    def _learn_noise(self, gap: Floats) -> None:
        # From the gap's change between steps, which a lasting gap does not widen.
        change = np.minimum(np.abs(gap - self._last_gap), np.maximum(1, 4 * self._noise))
        known = ~np.isnan(change)
        self._last_gap = gap
        if known.any():
            self._steps += 1
            mean = np.where(known, change, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
            self._noise += max(1 / self._steps, 0.05) * known.any(axis=0) * (mean - self._noise)

    def _describe(self, rank: int, gap: Floats) -> Finding:
        strength = np.abs(self._score[rank])
        # Name a parameter only if few are affected; then it is the one furthest from the others.
        affected = strength[:-1] > 0.5
        local = 0 < affected.sum() <= max(1, len(affected) // 4)
        widest = int(np.argmax(np.nan_to_num(np.abs(gap[rank, :-1])) * (strength[:-1] > 0.9 * strength[:-1].max())))
        column = widest if local or strength[-1] < 1 else -1
        parameter = widest if local else None
        advice = "Look at its data shard and its device."
        if len(gap) == 2:
            moved = np.abs(self._recent - self._past)[:, strength > 0.5]
            if np.isnan(moved).all():
                detail = "They have differed from the start, so neither can be blamed. Look at both data shards."
                return Finding("outlier_rank", "gradients that differ between the two ranks", None, parameter, detail)
            rank = int(np.nansum(moved, axis=1).argmax())
            advice = f"It is the one that left its own past level. {advice}"
        direction = "larger" if self._score[rank, column] > 0 else "smaller"
        detail = f"They stay {direction}, now at {np.exp(gap[rank, column]):.3g} times the others'. {advice}"
        return Finding("outlier_rank", "gradients unlike the other ranks'", rank, parameter, detail)


def _follow(average: Floats, values: Floats, memory: float = _MEMORY) -> None:
    np.copyto(average, values, where=np.isnan(average))
    np.add(average, memory * (values - average), out=average, where=~np.isnan(values))
