"""GradientStatistics: a series of gradient norms in the form that people read."""

from collections import deque
from dataclasses import dataclass

from raygrad.values import Value

HISTORY_LENGTH = 100


@dataclass(frozen=True)
class GradientStatistics(Value):
    """One L2 norm an optimizer step: accumulated, unscaled, before clipping.

    Attributes:
        norm_history: The last 100 finite norms, oldest first.
        average_norm: Their mean. This and the other three figures are NaN if no norm was finite.
        recent_variance: Their population variance.
        max_norm: The largest finite norm of the run.
        min_norm: The smallest.
        explosion_count: Steps far above this series' own recent level, or not finite.
        vanishing_count: Steps under the vanishing threshold.
        nonfinite_count: Steps that were not finite. A scaler's overflow counts only here.
    """

    norm_history: deque[float]
    average_norm: float
    max_norm: float
    min_norm: float
    explosion_count: int
    vanishing_count: int
    recent_variance: float
    nonfinite_count: int

    def __str__(self) -> str:
        return (
            f"norm {self.average_norm:.4g} (variance {self.recent_variance:.4g}) over the last "
            f"{len(self.norm_history)} steps; over the run from {self.min_norm:.4g} to {self.max_norm:.4g}, with "
            f"{self.explosion_count} exploding, {self.vanishing_count} vanishing and {self.nonfinite_count} not finite"
        )
