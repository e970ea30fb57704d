import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raygrad.health.peers import median
from raygrad.health.series import NormSeries, Thresholds
from raygrad.health.watch import Watch
from raygrad.stats.step import SAMPLES, Clue, combine
from tests.aggregation.steps import SHAPES, rank_step, whole_step


def noisy(steps, world_size=1, sigma=0.1, seed=0):
    """[steps, ranks, parameters] norms."""
    return np.exp(sigma * np.random.default_rng(seed).standard_normal((steps, world_size, len(SHAPES))))


def alerts_of(steps, alike_hardware=True):
    if isinstance(steps, np.ndarray):
        steps = [whole_step(step, norms) for step, norms in enumerate(steps)]
    watch = Watch(SHAPES, ["node"] * len(steps[0].per_rank), Thresholds(), alike_hardware)
    return [(alert.kind, alert.step, alert.rank, alert.parameter) for one in steps for alert in watch.add(one).alerts]


@given(st.integers(-6, 25), st.integers(20, 60), st.integers(0, 1000))
def test_a_spike_or_a_nan_does_not_hide_the_next_spike_at_any_scale(exponent, first, seed):
    norms = noisy(first + 10, seed=seed)[:, :, :1] * 10.0**exponent
    norms[first] *= 1e6
    norms[first + 1], norms[first + 2] = np.inf, np.nan
    norms[first + 3] *= 20
    series = NormSeries((1, 1), Thresholds(vanishing=0))
    assert [step for step, one in enumerate(norms) if series.add(one).exploded.any()] == [first, first + 3]
    assert (series.state["explosions"], series.state["nonfinite"]) == (3, 1)


def test_a_lasting_change_of_level_is_one_incident_and_then_the_new_normal():
    norms = noisy(400)
    norms[50:] *= 100
    norms[300] *= 100
    assert [alert[:2] for alert in alerts_of(norms)] == [("explosion", 50), ("explosion", 300)]


def test_a_falling_norm_and_a_rising_one_in_warm_up_raise_nothing():
    for trend in (np.geomspace(100, 1, 30), np.geomspace(1e-3, 1, 30)):
        norms = noisy(100, 2)
        norms[:30] *= trend[:, None, None]
        assert alerts_of(norms) == []


def test_two_ranks_that_spike_soon_after_each_other_are_two_incidents():
    norms = noisy(40, 4)
    norms[30, 3, 0] *= 1000
    norms[33, 1, 2] *= 1000
    assert alerts_of(norms) == [("explosion", 30, 3, "a.weight"), ("explosion", 33, 1, "b.0.weight")]


def test_a_spike_on_all_ranks_blames_none():
    norms = noisy(40, 3)
    norms[30] *= 50
    assert [alert[:3] for alert in alerts_of(norms)] == [("explosion", 30, None)]


def test_gradients_that_are_always_nil_or_often_absent_have_not_vanished():
    norms = noisy(300)
    norms[:, :, 1] = 1e-10  # a bias before a normalisation
    norms[np.arange(300) % 8 > 1, :, 2] = 0  # an expert that is seldom chosen
    assert alerts_of(norms) == []


def test_a_matrix_that_never_had_a_gradient_has():
    norms = noisy(50)
    norms[:, :, 0] = 1e-12
    assert alerts_of(norms) == [("vanishing", 19, 0, "a.weight")]


def test_one_rank_with_no_gradient_at_all():
    norms = noisy(50, 2)
    norms[20:, 1] = 0
    assert alerts_of(norms) == [("vanishing", 22, 1, None)]


def test_two_ranks_that_differ_from_the_start_are_reported_and_neither_is_blamed():
    norms = noisy(100, 2)
    norms[:, 1] *= 3
    assert [(kind, rank) for kind, _, rank, _ in alerts_of(norms)] == [("outlier_rank", None)]


def test_an_outlier_in_one_parameter_among_many_ranks():
    norms = noisy(120, 64, sigma=0.3)
    norms[60:, 41, 1] *= 3
    [(kind, step, rank, parameter)] = alerts_of(norms)
    assert (kind, rank, parameter, step < 80) == ("outlier_rank", 41, "a.bias", True)


def test_the_rank_whose_micro_batch_failed_first_is_blamed():
    figures = whole_step(0, np.full((3, 3), np.inf))
    figures.clues = {0: Clue(1, 2), 1: Clue(0, 0), 2: Clue(1, 2)}
    assert alerts_of([figures]) == [("nonfinite", 0, 1, "a.weight")]


@pytest.mark.parametrize(
    ("world_size", "change", "alike", "expected"),
    [
        (3, 1e-12, True, [("replica_drift", 1, 1, "a.bias")]),
        (2, 1e-12, True, [("replica_drift", 1, None, "a.bias")]),
        (3, 1e-12, False, []),
        (3, 1e-3, False, [("replica_drift", 1, 1, "a.bias")]),
    ],
)
def test_drift_is_exact_on_like_hardware_and_allows_for_rounding_otherwise(world_size, change, alike, expected):
    steps = []
    for step in range(3):
        parts = [rank_step(step, rank, weights=(1, 1 + step, 1)) for rank in range(world_size)]
        parts[1].weights[0].records[1, 1] += change * (step > 0)
        steps.append(combine(parts))
    assert alerts_of(steps, alike) == expected


def test_a_short_last_batch_may_have_a_larger_norm():
    steps = [whole_step(step, norms * (8 if step in (30, 60) else 1)) for step, norms in enumerate(noisy(70))]
    steps[30].per_rank[:, SAMPLES] /= 8
    assert [alert[:2] for alert in alerts_of(steps)] == [("explosion", 60)]


def test_a_gradient_that_grows_from_nothing_has_not_vanished():
    norms = noisy(100)
    norms[:, 0, 0] *= 1e-12 * np.arange(100) ** 3
    assert [alert for alert in alerts_of(norms) if alert[0] == "vanishing"] == []


@given(st.lists(st.one_of(st.floats(-10, 10), st.just(np.nan)), min_size=1, max_size=9))
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_the_median_is_numpys(values):
    np.testing.assert_allclose(median(np.array(values))[0], np.nanmedian(values))
