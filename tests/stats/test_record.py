import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raygrad import WeightStats
from raygrad.stats import record
from raygrad.stats.measure import measure_records
from tests.stats.reference import assert_matches, expected

pieces = st.lists(st.lists(st.floats(width=32), max_size=6).map(torch.tensor), min_size=1, max_size=5)


@given(pieces)
def test_merged_records_describe_all_the_values(tensors):
    records = measure_records(tensors)
    for merged in (record.merge(records.numpy()), record.merge(records, torch).numpy()):
        assert_matches(WeightStats.from_records(merged[None])[0], expected(torch.cat(tensors)))


@given(pieces)
def test_merged_stats_describe_all_the_values(tensors):
    merged = WeightStats.of(tensors[0])
    for tensor in tensors[1:]:
        merged = merged.merge(WeightStats.of(tensor))
    assert_matches(merged, expected(torch.cat(tensors)))


def test_equal_values_merge_to_no_spread():
    records = measure_records([torch.full((size,), 0.1, dtype=torch.float64) for size in (3, 7, 0, 11, 13)])
    assert record.merge(records.numpy()).tolist() == [34, 0.1, 0, 0.1, 0.1, 0, 0]


def test_no_records_merge_to_the_empty_one():
    assert np.array_equal(record.merge(record.empty(0, 3)), record.empty(3))


def test_stats_print_and_convert_to_strict_json():
    stats = WeightStats.of(torch.tensor([0.0, 2.0, torch.inf]))
    assert str(stats) == "2 values: mean 1, std 1, from 0 to 2, norm 2, sparsity 50.0%; 1 more are not finite"
    assert json.loads(WeightStats.of(torch.empty(0)).to_json(), parse_constant=pytest.fail)["mean"] is None
