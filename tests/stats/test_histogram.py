import numpy as np
import pytest
import torch

from raygrad.stats import bins
from raygrad.stats.histogram import histogram
from tests.stats.reference import DTYPES, float64_values, hard_layouts, hard_values, normal, other_dtypes

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def expected(tensor):
    values = float64_values(tensor).numpy()
    values, inner = values[np.isfinite(values)], bins.edges()[1:-1]
    index = np.where(values < 0, inner.searchsorted(values, "left"), inner.searchsorted(values, "right"))
    return np.bincount(index, minlength=bins.BINS).tolist()


def check(backend, tensors):
    counts = backend(histogram, tensors)
    assert counts.dtype == torch.int64
    assert counts.tolist() == [expected(tensor) for tensor in tensors]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_on_and_beside_every_edge(backend, dtype):
    edges = torch.from_numpy(bins.edges())
    beside = torch.cat([edges, edges * (1 - torch.finfo(dtype).eps), edges * 1.5]).to(dtype)
    hard = hard_values(dtype)
    check(backend, [beside, hard["every magnitude"][3:], hard["both infinities"][:999], hard["subnormal"][:999]])


def test_layouts_and_other_dtypes(backend):
    check(backend, [*hard_layouts(torch.float32).values(), *other_dtypes().values()])


def test_shards_add_up():
    values = normal(600_000).float()
    assert histogram(values.split(77_777)).sum(0).tolist() == histogram([values])[0].tolist() == expected(values)


def test_no_tensors():
    assert histogram([]).shape == (0, bins.BINS)


def test_trim_keeps_the_occupied_range():
    counts, edges = bins.trim(histogram([torch.tensor([1.0, 1.5, 5.0])])[0].numpy())
    assert (counts.tolist(), edges.tolist()) == ([2, 0, 1], [1, 2, 4, 8])


def test_trim_keeps_one_bin_of_an_empty_histogram():
    counts, edges = bins.trim(np.zeros(bins.BINS, np.int64))
    assert (counts.tolist(), edges.tolist()) == ([0], [-(2.0**-64), 2.0**-64])
