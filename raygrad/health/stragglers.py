"""A rank that keeps the others waiting."""

import numpy as np

from raygrad.health.alert import Finding
from raygrad.health.peers import typical_of_others
from raygrad.stats.record import Floats

_WINDOW = 16
_SLOW_STEPS = 13
_LEAST_SHARE = 0.25  # of the others' time
_LEAST_SECONDS = 0.01
# In the order of blame. Compute is not judged alone: a collective in the forward pass books one rank's delay in
# anything else as all the others' compute.
_ACTIVITIES = (
    ("loading data", "data loader"),
    ("in the optimizer's step, callbacks and logging", "callbacks"),
    ("working", "device"),
)


class Stragglers:
    REMEMBERS = ("_steps", "_slow", "_reported")

    def __init__(self, world_size: int) -> None:
        self._steps = 0
        self._slow = np.zeros((_WINDOW, world_size, len(_ACTIVITIES)), bool)
        self._reported = np.zeros(world_size, bool)

    def check(self, data: Floats, compute: Floats, update: Floats) -> Finding | None:
        """Each rank's seconds."""
        seconds = np.stack([data, update, data + compute + update], axis=1)
        if np.isnan(seconds).all():
            return None
        others = typical_of_others(seconds)
        self._slow[self._steps % _WINDOW] = seconds - others > np.maximum(_LEAST_SHARE * others[:, -1:], _LEAST_SECONDS)
        self._steps += 1

        slow_steps = self._slow.sum(axis=0)
        self._reported &= slow_steps.any(axis=1)
        lasting = slow_steps >= _SLOW_STEPS
        column = int(lasting.any(axis=0).argmax())
        fresh = lasting[:, column] & ~self._reported
        if not fresh.any():
            return None
        rank = int(fresh.argmax())
        self._reported[rank] = True
        spent, usual = seconds[rank, column], others[rank, column]
        activity, suspect = _ACTIVITIES[column]
        detail = f"It spends {spent:.3g} s a step {activity}, the others {usual:.3g} s. Look at its {suspect}."
        return Finding("straggler", "slow steps", rank, None, detail)
