import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raygrad.report import thinning

seeds, lengths = st.integers(0, 2**32), st.integers(1, 3000)


@given(seeds, lengths, st.integers(4, 200))
def test_every_point_lies_between_kept_ones_near_it(seed, length, most):
    values = np.random.default_rng(seed).standard_cauchy(length)
    kept = thinning.extremes(values, most)
    assert len(kept) <= most + 3
    assert (kept[0], kept[-1]) == (0, length - 1)
    near = np.abs(np.arange(length)[:, None] - kept) <= 2 * length / most
    assert (near & (values[kept] >= values[:, None])).any(axis=1).all()
    assert (near & (values[kept] <= values[:, None])).any(axis=1).all()


@given(seeds, lengths, st.integers(1, 50))
def test_a_peak_keeps_a_value_that_is_not_finite_in_its_place(seed, length, most):
    random = np.random.default_rng(seed)
    values, place = random.choice([1.0, np.nan], length), random.integers(length)
    values[place] = np.inf
    peaks = thinning.peaks(values, most)
    [bucket] = np.flatnonzero(np.isinf(peaks))
    assert abs((bucket + 0.5) * length / len(peaks) - place) <= length / len(peaks) + 1


@given(st.lists(st.booleans(), max_size=60), st.integers(0, 5))
def test_stretches_cover_all_chosen_steps_and_end_on_them(chosen, gap):
    steps, chosen = np.arange(len(chosen), dtype=float), np.array(chosen, bool)
    stretches = thinning.stretches(steps, chosen, gap)
    assert all(chosen[int(end)] for stretch in stretches for end in stretch)
    assert all(any(first <= step <= last for first, last in stretches) for step in steps[chosen])
