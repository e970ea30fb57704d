"""When to take the figures that are too dear for every step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Interval:
    steps: int | None  # None: never
    optimizers: int

    def is_due(self, step: int) -> bool:
        # Optimizers that take turns share the step count, and each must get its turn.
        return self.steps is not None and step % self.steps < self.optimizers
