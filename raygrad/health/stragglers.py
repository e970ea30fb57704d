"""A rank that keeps the others waiting."""

import numpy as np

from raygrad.health.alert import Finding
from raygrad.health.peers import typical_of_others
from raygrad.stats.record import Floats

_WINDOW = 16
_SLOW_STEPS = 13
_LEAST_SHARE = 0.25  # of the others' time
_LEAST_SECONDS = 0.01


class Stragglers:
    def __init__(self, world_size: int) -> None:
        self._steps = 0
        self._slow = np.zeros((_WINDOW, world_size, 2), bool)  # last axis: in loading, in all
        self._reported = np.zeros(world_size, bool)

    def check(self, data_seconds: Floats, compute_seconds: Floats) -> Finding | None:
        # Compute is not judged alone: a collective in the forward pass books one rank's slow loading as all the
        # others' compute.
        seconds = np.stack([data_seconds, data_seconds + compute_seconds], axis=1)
        if np.isnan(seconds).all():
            return None
        others = typical_of_others(seconds)
        self._slow[self._steps % _WINDOW] = seconds - others > np.maximum(_LEAST_SHARE * others[:, 1:], _LEAST_SECONDS)
        self._steps += 1

        slow_steps = self._slow.sum(axis=0)
        self._reported &= slow_steps.any(axis=1)
        lasting = slow_steps >= _SLOW_STEPS
        column = 0 if lasting[:, 0].any() else 1
        fresh = lasting[:, column] & ~self._reported
        if not fresh.any():
            return None
        rank = int(fresh.argmax())
        self._reported[rank] = True
        spent, usual = seconds[rank, column], others[rank, column]
        activity, suspect = ("loading data", "data loader") if column == 0 else ("loading and computing", "device")
        detail = f"It spends {spent:.3g} s a step {activity}, the others {usual:.3g} s. Look at its {suspect}."
        return Finding("straggler", "slow steps", rank, None, detail)
