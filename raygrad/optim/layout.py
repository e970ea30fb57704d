"""Which rank owns which elements. A pure function of the sizes, so every rank finds the same answer."""

import heapq
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

BUCKET_BYTES = 25 << 20

# One rank has nothing to overlap, so its buckets only bound temporary memory.
LONE_BUCKET_BYTES = 256 << 20

# In elements: 16 bytes of the narrowest type, which lets a GPU use wide loads.
ALIGNMENT = 8


class Entry(NamedTuple):
    """A parameter, as the layout sees it. Only entries of one `family` (device and dtype) share a bucket."""

    number: int
    size: int
    itemsize: int
    family: Hashable
    whole: bool


class Span(NamedTuple):
    """Elements start to stop of a bucket's `member`, which lie at `offset` in their owner's slice."""

    member: int
    start: int
    stop: int
    offset: int


@dataclass(frozen=True)
class Bucket:
    """Parameters laid end to end, cut into one slice a rank. A rank thus owns at most one range of a parameter.

    Attributes:
        numbers: The parameters.
        offsets: Where each begins, and the total.
        bounds: Where each rank's slice begins, and the end.
        even: Whether the slices are of one length. The last ones then may reach past the total.
    """

    numbers: tuple[int, ...]
    offsets: tuple[int, ...]
    bounds: tuple[int, ...]
    even: bool

    def spans(self, rank: int) -> list[Span]:
        low, high = self.bounds[rank], self.bounds[rank + 1]
        spans = []
        # Empty members stand first, and go to rank 0.
        for member in range(bisect_right(self.offsets, low) - 1 if rank else 0, len(self.numbers)):
            begin, end = self.offsets[member], self.offsets[member + 1]
            start, stop = max(begin, low), min(end, high)
            if start >= stop and begin < end:
                break
            spans.append(Span(member, start - begin, stop - begin, start - low))
        return spans

    def cuts(self, member: int) -> list[int]:
        """Rank r owns elements cuts[r] to cuts[r + 1] of the member."""
        begin, end = self.offsets[member], self.offsets[member + 1]
        return [min(max(bound, begin), end) - begin for bound in self.bounds]


def plan(entries: Sequence[Entry], world_size: int) -> list[Bucket]:
    """Buckets in reverse order of the entries, which is about the order in which backward finishes them."""
    capacity = BUCKET_BYTES if world_size > 1 else LONE_BUCKET_BYTES
    backwards = entries[::-1]
    split = [entry for entry in backwards if not entry.whole]
    whole = [entry for entry in backwards if entry.whole]
    buckets = [_even(members, world_size) for members in _fill(split, capacity)]
    owners = _balance(whole, world_size)
    # Larger, so that each holds work for most ranks.
    return buckets + [_by_owner(members, owners, world_size) for members in _fill(whole, capacity * world_size)]


def _fill(entries: Sequence[Entry], capacity: int) -> Iterator[list[Entry]]:
    filling: dict[Hashable, tuple[list[Entry], int]] = {}
    for entry in entries:
        members, used = filling.get(entry.family, ([], 0))
        size = entry.size * entry.itemsize
        if members and used + size > capacity:
            yield members
            members, used = [], 0
        members.append(entry)
        filling[entry.family] = (members, used + size)
    yield from (members for members, _ in filling.values())


def _even(members: list[Entry], world_size: int) -> Bucket:
    # With the odd sizes last, the others are aligned without any padding.
    members = sorted(members, key=lambda entry: (entry.size > 0, entry.size % ALIGNMENT > 0))
    offsets = (0, *accumulate(entry.size for entry in members))
    length = -(-offsets[-1] // world_size)
    if length >= 256 * ALIGNMENT * world_size:  # the last rank then is short by under 0.4%
        length += -length % ALIGNMENT
    bounds = tuple(rank * length for rank in range(world_size + 1))
    return Bucket(tuple(entry.number for entry in members), offsets, bounds, even=True)


def _balance(entries: Sequence[Entry], world_size: int) -> dict[int, int]:
    """Largest first, each to the rank that has least."""
    loads, owners = [(0, rank) for rank in range(world_size)], {}
    for entry in sorted(entries, key=lambda entry: -entry.size):
        load, rank = loads[0]
        owners[entry.number] = rank if entry.size else 0
        heapq.heapreplace(loads, (load + entry.size, rank))
    return owners


def _by_owner(members: list[Entry], owners: dict[int, int], world_size: int) -> Bucket:
    members = sorted(members, key=lambda entry: (owners[entry.number], entry.size > 0))
    lengths = [0] * world_size
    for entry in members:
        lengths[owners[entry.number]] += entry.size
    offsets = (0, *accumulate(entry.size for entry in members))
    return Bucket(tuple(entry.number for entry in members), offsets, (0, *accumulate(lengths)), even=False)
