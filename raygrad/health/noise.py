"""The gradient noise scale: the batch size past which a larger batch stops saving steps."""

import numpy as np

from raygrad.stats.record import Floats

_MEMORY = 0.01
_LEVEL_MEMORY = 0.3


class NoiseScale:
    """tr(covariance) / |mean|^2 of the gradient of one sample.

    A batch of b samples has an expected squared norm of |mean|^2 + tr(covariance) / b. The ranks' own gradients and
    their average are two such batch sizes, which is enough to solve for both terms. One step's estimates are too noisy
    to divide, so each is averaged over about a hundred steps first. Each step counts relative to the norm's level just
    before it, or a run's large first gradients would outweigh hundreds of later ones.
    """

    REMEMBERS = ("_signal", "_noise", "_level")

    def __init__(self) -> None:
        self._signal = self._noise = self._level = 0.0

    def add(self, own_norms: Floats, averaged_norm: float, samples: Floats) -> float:
        """The estimate in samples after this step, or NaN if there is none."""
        world_size = len(own_norms)
        small, large = np.mean(own_norms**2), averaged_norm**2
        inverse_size = np.mean(1 / samples)
        if world_size < 2 or not np.isfinite(small + large + inverse_size) or not small:
            return np.nan
        level = self._level or small
        self._level = level + _LEVEL_MEMORY * (small - level)
        small, large = small / level, large / level
        self._signal += _MEMORY * ((world_size * large - small) / (world_size - 1) - self._signal)
        self._noise += _MEMORY * ((small - large) / (inverse_size * (1 - 1 / world_size)) - self._noise)
        return max(self._noise, 0) / self._signal if self._signal > 0 else np.nan
