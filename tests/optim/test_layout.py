import math

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.common import GPT2_124M
from raygrad.optim import layout


def owned(buckets, world_size):
    """Each rank's (parameter, start, stop)."""
    return [
        [(bucket.numbers[span.member], span.start, span.stop) for bucket in buckets for span in bucket.spans(rank)]
        for rank in range(world_size)
    ]


def loads(sizes, world_size, whole=False):
    entries = [layout.Entry(number, size, 4, None, whole) for number, size in enumerate(sizes)]
    return [
        sum(stop - start for _, start, stop in mine) for mine in owned(layout.plan(entries, world_size), world_size)
    ]


SIZES = st.integers(0, 20) | st.integers(0, 10**7)


@settings(max_examples=200)
@given(st.lists(st.tuples(SIZES, st.sampled_from("ab"), st.booleans()), max_size=12), st.integers(1, 9))
def test_every_element_has_exactly_one_owner(members, world_size):
    entries = [layout.Entry(number, size, 4, family, whole) for number, (size, family, whole) in enumerate(members)]
    buckets = layout.plan(entries, world_size)
    by_rank = owned(buckets, world_size)
    for entry in entries:
        ranges = [(rank, *span[1:]) for rank, mine in enumerate(by_rank) for span in mine if span[0] == entry.number]
        assert [start for _, start, _ in ranges] + [entry.size] == [0] + [stop for *_, stop in ranges]
        assert len({rank for rank, *_ in ranges}) == len(ranges) >= 1
        assert not entry.whole or len(ranges) == 1
        (bucket,) = [bucket for bucket in buckets if entry.number in bucket.numbers]
        cuts = bucket.cuts(bucket.numbers.index(entry.number))
        assert all((cuts[rank], cuts[rank + 1]) == (start, stop) for rank, start, stop in ranges)
        assert {entries[number].family for number in bucket.numbers} == {entry.family}


@given(st.lists(SIZES, max_size=30), st.integers(10**6, 10**9), st.integers(2, 64))
def test_ranks_are_balanced_within_one_percent_beside_any_embedding(sizes, embedding, world_size):
    shares = loads([embedding, *sizes], world_size)
    assert max(shares) <= 1.01 * min(shares)


def test_whole_matrices_are_balanced():
    hidden = [math.prod(shape) for name, shape in GPT2_124M.items() if name.startswith("h.") and len(shape) == 2]
    for world_size in (2, 3, 4, 8):
        shares = loads(hidden, world_size, whole=True)
        assert max(shares) <= 1.06 * sum(shares) / world_size


def test_gpt2s_pieces_are_aligned_for_wide_loads():
    entries = [
        layout.Entry(number, math.prod(shape), 4, None, False) for number, shape in enumerate(GPT2_124M.values())
    ]
    spans = [span for bucket in layout.plan(entries, 7) for rank in range(7) for span in bucket.spans(rank)]
    assert all(span.start % 8 == span.offset % 8 == 0 for span in spans)
