"""The first level of aggregation: the ranks of one node become one message to the root."""

import time
from dataclasses import dataclass, field

from raygrad.aggregation.messages import Delivery, RunKey
from raygrad.health.silence import Place
from raygrad.stats.step import StepFigures, combine

# How long figures wait for a rank of this node that has not delivered.
_PATIENCE_SECONDS = 1.0


@dataclass
class _Gathered:
    since: float = field(default_factory=time.monotonic)
    steps: dict[int, list[StepFigures]] = field(default_factory=dict)
    places: dict[int, Place] = field(default_factory=dict)


class NodeAggregator:
    def __init__(self) -> None:
        self._runs: dict[RunKey, _Gathered] = {}

    def add(self, delivery: Delivery) -> Delivery | None:
        """What to pass to the root, if it is time."""
        gathered = self._runs.setdefault(delivery.run, _Gathered())
        gathered.places |= delivery.places
        for figures in delivery.steps:
            gathered.steps.setdefault(figures.step, []).append(figures)
        overdue = time.monotonic() - gathered.since > _PATIENCE_SECONDS
        if not (delivery.urgent or overdue or len(gathered.places) >= delivery.node_size):
            return None
        del self._runs[delivery.run]
        steps = [combine(gathered.steps[step]) for step in sorted(gathered.steps)]
        return Delivery(delivery.run, steps, gathered.places, delivery.node_size, delivery.urgent)
