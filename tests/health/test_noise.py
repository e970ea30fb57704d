import numpy as np
import pytest

from raygrad.health.noise import NoiseScale


def test_large_first_gradients_do_not_outweigh_the_rest():
    """1,000 dimensions with a mean of length 1 and a variance of 0.05 each have a noise scale of 50."""
    random, estimator, batch = np.random.default_rng(0), NoiseScale(), 16
    for step in range(150):
        mean = np.full(1000, 1000**-0.5) * (1 + 30 * 0.5**step)
        own = mean + random.normal(0, (0.05 / batch) ** 0.5, (4, 1000))
        estimate = estimator.add(np.linalg.norm(own, axis=1), np.linalg.norm(own.mean(0)), np.full(4, batch))
    assert estimate == pytest.approx(50, rel=0.1)
