"""Every backend against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raygrad.stats import record
from raygrad.stats.measure import measure_records
from tests.stats.reference import DTYPES, assert_records_match, hard_layouts, hard_values, normal, other_dtypes

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def check(backend, cases):
    tensors = list(cases.values())
    assert_records_match(backend(measure_records, tensors), tensors, list(cases))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cases", [hard_values, hard_layouts])
def test_hard_inputs(backend, cases, dtype):
    check(backend, cases(dtype))


def test_other_dtypes(backend):
    check(backend, other_dtypes())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_view_at_any_offset_reads_none_of_its_neighbours(backend, dtype):
    cases = {}
    for offset, size in enumerate([8192, 8191, 1, 63, 64, 65, 4097, 16384 - 7, 8193]):
        buffer = torch.full((size + 64,), math.nan, dtype=dtype)
        cases[offset] = buffer[offset : offset + size].copy_(normal(size, seed=offset))
    check(backend, cases)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(backend, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check(backend, dict(enumerate(values.chunk(8))))


def test_mixed_dtypes_keep_their_order(backend):
    sizes = [0, 9000, 5, 0, 0, 20_000, 1, 300, 8192, 0]
    check(backend, {i: (normal(size, seed=i) + i).to(DTYPES[i * 3 % 4]) for i, size in enumerate(sizes)})


def test_only_empty_tensors(backend):
    assert backend(measure_records, [torch.empty(0), torch.empty(3, 0)]).tolist() == [list(record.EMPTY)] * 2


def test_a_large_tensor(backend):
    """More than one piece for Numba and one chunk for plain torch."""
    check(backend, {"large": (1000 + normal(4_300_000) * 0.001).float()})


@st.composite
def views(draw):
    size, offset = draw(st.integers(0, 20_000)), draw(st.integers(0, 9))
    mean, std = draw(st.sampled_from([0, 1, -3, 1e3, 1e6])), draw(st.sampled_from([0, 1e-3, 1]))
    values = (mean + std * normal(offset + size, seed=size)) * 10.0 ** draw(st.integers(-30, 30))
    for start, length, value in draw(
        st.lists(st.tuples(st.integers(0, size), st.integers(1, 9000), st.floats(width=32)), max_size=3)
    ):
        values[start : start + length] = value
    return values.to(draw(st.sampled_from(DTYPES)))[offset:]


@settings(max_examples=25)
@given(tensors=st.lists(views(), min_size=1, max_size=3))
def test_random_tensors(backend, tensors):
    check(backend, dict(enumerate(tensors)))
