"""The baseline and the verdict, with no Trainer."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raygrad.guard.baseline import Baseline, Limits
from raygrad.guard.evidence import Evidence
from raygrad.guard.verdict import Outcome, Verdict

CPU = torch.device("cpu")


def spikes_among(norms):
    baseline, spikes = Baseline(), []
    for step, norm in enumerate(norms):
        if norm > baseline.limits(4.0).spike:
            spikes.append(step)
        else:
            baseline.add(norm, 0)
    return spikes


@given(st.integers(0, 99), st.floats(0.01, 1.5), st.floats(-0.1, 0.1), st.floats(-30, 30))
def test_noise_and_steady_growth_are_no_spikes_at_any_scale(seed, noise, growth, scale):
    logarithms = np.random.default_rng(seed).normal(scale + growth * np.arange(400), noise)
    spikes = spikes_among(np.exp(logarithms).tolist())
    assert len(spikes) <= 2
    assert sum(step > 100 for step in spikes) <= 1


@given(st.integers(0, 99), st.sets(st.integers(20, 199), max_size=60), st.floats(20, 1e30))
def test_every_spike_is_found_however_many_came_before(seed, steps, size):
    norms = np.random.default_rng(seed).lognormal(0, 0.2, 200)
    norms[list(steps)] *= size
    assert spikes_among(norms.tolist()) == sorted(steps)


@given(st.integers(1, 120), st.floats(1e-6, 0.5))
def test_a_return_to_normal_after_easy_batches_is_no_spike(steps, dip):
    assert spikes_among([1.0] * 100 + [dip] * steps + [1.0] * 50) == []


@pytest.mark.parametrize(
    ("norm", "own", "losses", "culprit"),
    [
        (260, [400, 1, 1, 1000], [1, 1, 1, 1], 3),
        (500, [1, math.inf], [1, 1], 1),
        (500, [500, math.inf], [1, math.nan], 0),
        (math.inf, [math.inf, math.inf], [1, math.nan], 1),
        (math.inf, [1, math.inf, 1], [1, 1, 1], 1),
        (math.inf, [math.inf, math.inf], [1, 1], None),
        (90, [80, 100], [1, 1], None),
        (90, [0, 0], [1, 1], None),
    ],
)
def test_the_rank_at_fault(norm, own, losses, culprit):
    outcome = Outcome(norm, Limits(), 0, True, np.array(own, float), np.array(losses, float), [], True, True, False)
    assert outcome.culprit == culprit


def verdict_on(norm, samples=64, clips=False, loss=1.0):
    pool = Evidence(norm**2, norm**2, samples, 1, 0.0, loss, 0).pooled(0, 1, CPU)
    return Verdict(pool, 0, Limits(1.0, 4.0, 64, 5.0), clips, math.inf, None)


@pytest.mark.parametrize(
    ("norm", "samples", "is_skipped"), [(4, 64, False), (4.1, 64, True), (15, 4, False), (17, 4, True), (4.1, 0, True)]
)
def test_a_small_batch_may_have_a_norm_larger_by_the_root_of_its_shortfall(norm, samples, is_skipped):
    verdict = verdict_on(norm, samples)
    assert bool(verdict.skip) == verdict.outcome().is_skipped == is_skipped


@pytest.mark.parametrize(("norm", "factor", "skip"), [(0, 1, 0), (3, 1, 0), (8, 0.125, 0), (math.inf, 1, 1)])
def test_clipping_touches_finite_spikes_only(norm, factor, skip):
    verdict = verdict_on(norm, clips=True)
    assert (verdict.factor, verdict.skip) == (factor, skip)


@pytest.mark.parametrize(("norm", "loss", "skip"), [(2.1, 5.1, 1), (2.1, 4.9, 0), (1.9, 50, 0), (2.1, math.nan, 0)])
def test_a_loss_far_above_its_range_halves_the_norm_that_is_a_spike(norm, loss, skip):
    assert verdict_on(norm, loss=loss).skip == skip
