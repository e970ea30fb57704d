"""A rank whose gradients stay unlike the others'."""

import numpy as np

from raygrad.health.alert import Finding
from raygrad.health.peers import median, typical_of_others
from raygrad.stats.record import Floats

# A rank is compared with the others on these columns, as logarithms: each parameter's share of the gradient's norm; the
# whole norm; what of that the loss does not explain; and the loss. The first and third ignore how hard a batch was.
_WHOLE, _UNEXPLAINED, _LOSS = -3, -2, -1
_SUBJECTS = {_WHOLE: "Their norm", _UNEXPLAINED: "Their norm, for its loss,", _LOSS: "Its loss"}
_WINDOW = 18
_WARM_UP = 8
# The mean gap over the window must be this large, and this many standard errors: for a parameter, then for the others.
_LEAST_GAP = np.log([1.5, 1.25, 1.25, 1.1])
_STANDARD_ERRORS = np.array([8.0, 5.5, 5.5, 6.0])
_CAP = 2.5  # one step counts for at most this many thresholds, so that an alert takes at least eight


class Outliers:
    REMEMBERS = ("_steps", "_last", "_noises", "_moments", "_window", "_total", "_levels", "_reported")

    def __init__(self, world_size: int, parameters: int) -> None:
        shape, kinds = (world_size, parameters + 3), [0] * parameters + [1, 2, 3]
        self._least = _LEAST_GAP[kinds]
        # Among more ranks, some rank strays further by chance.
        self._errors = np.sqrt(_STANDARD_ERRORS[kinds] ** 2 + 2 * np.log(max(1, world_size / 4)))
        self._steps = 0
        self._last = np.full(shape, np.nan)
        # The standard deviation of one step's deviation, by a long and a short memory: early on it grows fast.
        self._noises = np.zeros((2, shape[1]))
        self._moments = np.zeros(2)  # of the changes between steps: loss times norm, and loss squared
        self._window = np.zeros((_WINDOW, *shape))
        self._total = np.zeros(shape)
        self._levels = np.full((3 * _WINDOW, *shape), np.nan) if world_size == 2 else None
        self._reported = np.zeros(world_size, bool)

    def check(self, norms: Floats, losses: Floats) -> Finding | None:
        """`norms` is [ranks, parameters + 1], with the whole model last."""
        values = np.column_stack([norms, norms[:, -1], losses])
        levels = np.log(values, out=np.full(values.shape, np.nan), where=(values > 0) & (values < np.inf))
        levels[:, :_WHOLE] -= median((levels[:, :_WHOLE] - median(levels[:, :_WHOLE])).T).T
        slope = np.clip(self._moments[0] / self._moments[1], 0, 1) if self._moments[1] else 0
        levels[:, _UNEXPLAINED] -= slope * levels[:, _LOSS]
        deviation = levels - median(levels)
        if np.isnan(deviation).all():
            return None
        self._learn_noise(deviation)
        if self._levels is not None:
            self._levels[self._steps % len(self._levels)] = levels

        # Two ranks lie to either side of their median, so their gap is twice the deviation.
        spread = 2 if len(levels) == 2 else 1
        error = spread * self._noises.max(axis=0) / np.sqrt(_WINDOW) * (1 + _WARM_UP / 2 / self._steps)
        threshold = np.maximum(self._least, self._errors * error)
        reach = _CAP * threshold / spread
        slot = self._window[self._steps % _WINDOW]
        self._total -= slot
        slot[:] = np.clip(np.where(np.isnan(deviation), 0, deviation), -reach, reach)
        self._total += slot
        if self._steps < _WARM_UP:
            return None
        score = (self._total - typical_of_others(self._total)) / (_WINDOW * threshold)

        worst = np.abs(score).max(axis=1)
        self._reported &= worst > 0.5
        fresh = (worst > 1) & ~self._reported
        if not fresh.any():
            return None
        rank = int(np.argmax(worst * fresh))
        self._reported[slice(None) if len(levels) == 2 else rank] = True
        return self._describe(rank, score[rank], spread * deviation)

    def _learn_noise(self, deviation: Floats) -> None:
        # From the change between steps, which a lasting gap does not widen.
        reach = np.maximum(0.5, 4 * self._noises[0])
        change = np.clip(deviation - self._last, -reach, reach)
        known, self._last = ~np.isnan(change), deviation
        change[~known] = 0
        self._steps += 1
        mean = np.abs(change).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
        weights = np.maximum(1 / max(1, self._steps - 1), [[0.02], [0.1]]) * known.any(axis=0)
        self._noises += weights * (mean * np.sqrt(np.pi) / 2 - self._noises)
        self._moments += 0.02 * (change[:, _LOSS] @ change[:, [_WHOLE, _LOSS]] - self._moments)

    def _describe(self, rank: int, score: Floats, gap: Floats) -> Finding:
        strength = np.abs(score)
        # Name a parameter only if it stands nearly alone.
        strongest = strength[:_WHOLE].max()
        affected = np.count_nonzero(strength[:_WHOLE] > 0.6 * strongest)
        local = strongest > 0.6 and affected <= max(1, len(strength[:_WHOLE]) // 4) and strength[_LOSS] < 0.5
        column = int(strength[:_WHOLE].argmax() if local else strength.argmax())
        parameter = column if local else None
        advice = "Look at its data shard and its device."
        if self._levels is not None:
            moved = self._moves(self._levels, strength > 0.5)
            if moved is None:
                detail = "They have differed from the start, so neither can be blamed. Look at both data shards."
                return Finding("outlier_rank", "gradients that differ between the two ranks", None, parameter, detail)
            if moved.argmax() != rank:
                rank, score = 1 - rank, -score
            advice = f"It is the one that left its own past level. {advice}"
        subject = _SUBJECTS.get(column - len(score), "A parameter's share of their norm")
        detail = f"{subject} stays {'above' if score[column] > 0 else 'below'} the others'"
        detail += f", now {np.exp(gap[rank, column]):.3g} times theirs" if np.isfinite(gap[rank, column]) else ""
        return Finding("outlier_rank", "gradients unlike the other ranks'", rank, parameter, f"{detail}. {advice}")

    def _moves(self, levels: Floats, columns: np.ndarray) -> Floats | None:
        """How far each of two ranks is from where it was before they parted; None if they were never together."""
        newest_first = np.roll(levels, -1 - self._steps, axis=0)[::-1][:, :, columns]
        recent, past = median(newest_first[:8])[0], median(newest_first[_WINDOW : 2 * _WINDOW])[0]
        if np.isnan(past).all():
            past = median(levels[1:5, :, columns])[0]
        if not np.nansum(np.abs(past[0] - past[1])) < np.nansum(np.abs(recent[0] - recent[1])) / 2:
            return None
        moves: Floats = np.nansum(np.abs(recent - past), axis=1)
        return moves
