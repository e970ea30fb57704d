"""Putting each step together from the nodes' parts, in order."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from raygrad.stats.step import StepFigures, combine

# How long a step waits for a rank that has sent nothing since.
_PATIENCE_SECONDS = 20.0


@dataclass
class _Pending:
    since: float
    ranks: set[int] = field(default_factory=set)
    parts: list[StepFigures] = field(default_factory=list)


class Assembly:
    def __init__(self, world_size: int, first_step: int) -> None:
        self.next_step = first_step
        self._pending: dict[int, _Pending] = {}
        self._reached = np.full(world_size, -1)
        self._lost = np.zeros(world_size, bool)  # waited for in vain, and not heard from since

    def add(self, part: StepFigures, now: float) -> None:
        ranks = part.ranks
        self._reached[ranks] = np.maximum(self._reached[ranks], part.step)
        self._lost[ranks] = False
        if part.step < self.next_step:
            return
        pending = self._pending.setdefault(part.step, _Pending(now))
        # Ray repeats a call whose answer was lost.
        if pending.ranks.isdisjoint(ranks.tolist()):
            pending.ranks.update(ranks.tolist())
            pending.parts.append(part)

    def ready(self, now: float) -> Iterator[StepFigures]:
        """The steps to which nothing more will come. Ranks send in order, so one past a step is done with it."""
        for step in sorted(self._pending):
            behind = (self._reached < step) & ~self._lost
            if behind.any() and now - self._pending[step].since < _PATIENCE_SECONDS:
                return
            self._lost |= behind
            self.next_step = step + 1
            figures = combine(self._pending.pop(step).parts)
            if len(figures.per_rank) < len(self._reached):
                # A sum that lacks a share would be a wrong number.
                figures.gradient, figures.weights, figures.sums = None, [], {}
            yield figures
