"""Filling the new optimizer's state from the old one's, a chunk at a time, across ranks where the shards differ."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from raygrad.errors import MigrationError
from raygrad.migration.adapter import NeutralState, Place, State
from raygrad.migration.calibration import Sums
from raygrad.migration.factors import Factors
from raygrad.migration.pieces import allocate, chunk_size, chunks, is_sharded, pieces_of, put, store, take
from raygrad.migration.source import Known, Source, routes_of
from raygrad.migration.target import Target

UNCOUNTED_STEPS = 200
"""The count that state is taken to stand for when nothing has counted the steps."""

Ranges = dict[int, tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class Treatment:
    """What happens to one parameter's state. It is the same on every rank."""

    known: Known
    old_step: int
    new_step: int
    step_reset: bool
    momentum_factor: float
    """0 if no momentum is carried."""


class Transfer:
    """`allocate` and `fill` are local but for the exchange in `fill`, which a failure does not interrupt."""

    def __init__(self, source: Source, new: Any, target: Target, step: int | None) -> None:
        self.source, self.new, self.target, self.step = source, new, target, step
        self.pieces = pieces_of(new, is_new=True)
        self.routes = routes_of(target.adapter, new)
        self.peers = new.peers if is_sharded(new) else None
        self.treatments: dict[int, Treatment] = {}
        self._buffers: dict[int, State] = {}
        self._factors: dict[int, Factors] = {}
        self._sums: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._checks: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._failure: Exception | None = None

    def allocate(self, known: dict[int, Known]) -> None:
        self.treatments = {index: self._treatment(index, facts) for index, facts in known.items()}
        for index in known.keys() & self.pieces.keys():
            adapter, shape = self.routes[index][0], self.source.shapes[index]
            if adapter.factored and len(shape) > 1:
                self._factors[index] = Factors.zeros(shape, self.source.empty(index))
            keys = [key for key in self._written(index) if key not in adapter.summary_keys]
            self._buffers[index] = allocate(self.new, self.pieces[index], keys, self._summaries(index))
        self.source.sample(known)
        if self.peers:
            self.group = self.peers.group_for(self.source.devices[0])
            device = torch.device("cpu") if dist.get_backend(self.group) == "gloo" else self.source.devices[0]
            size = max(element.itemsize for element in self.source.dtypes) * 2 * chunk_size(self.source.devices[0])
            self._staging = torch.empty(size, dtype=torch.uint8, device=device)
            self._pooled = torch.cat([self.source.empty(0), *self._samples()])

    def fill(self, old_ranges: list[Ranges], new_ranges: list[Ranges]) -> dict[int, list[float]]:
        """Takes every rank's ranges. Returns this rank's share of the sums that the rate is calibrated on."""
        if self.peers:
            self._pool_samples()
            self._exchange(old_ranges, new_ranges)
        if self._failure:
            raise self._failure
        for index in self._buffers:
            if old := self.source.pieces.get(index):
                new = self.pieces[index]
                for place in self._chunks(index, (old.start, old.stop), (new.start, new.stop)):
                    self._write(index, place, self._read(index, place))
            if index in self._factors:
                store(self.new, self.pieces[index], self._summaries(index))
        return self._finish()

    def counts_steps(self, index: int) -> bool:
        return "step" in self._written(index)

    def _treatment(self, index: int, known: Known) -> Treatment:
        (old, old_group), (new, new_group) = self.source.routes[index], self.routes[index]
        old_step = next(step for step in (known.step, self.step, UNCOUNTED_STEPS) if step is not None)
        # An estimate is worth a few steps: with the count restarted there, real gradients soon outweigh it.
        restart = 0 if self.target.reset_step else None if known.second_moment else new.estimate_worth
        old_memory, new_memory, factor = old.memory(old_group), new.memory(new_group), 0.0
        if known.momentum and self.target.transfer_momentum and old_memory is not None and new_memory is not None:
            # A short memory's noise would steer a long one for all its length, so it enters at its true weight.
            factor = self.target.momentum_scale * min(1.0, (1 - new_memory) / (1 - old_memory))
        if bool(old_group.get("maximize")) != bool(new_group.get("maximize")):
            factor = -factor
        return Treatment(known, old_step, old_step if restart is None else restart, restart is not None, factor)

    def _pool_samples(self) -> None:
        if parts := self._samples():
            dist.all_reduce(self._pooled, group=self.group)
            for part, total in zip(parts, self._pooled.split([len(part) for part in parts]), strict=True):
                part.copy_(total)

    def _samples(self) -> list[torch.Tensor]:
        return [part.view(-1) for factors in self.source.factors.values() for part in (factors.rows, factors.columns)]

    def _exchange(self, old_ranges: list[Ranges], new_ranges: list[Ranges]) -> None:
        """All ranks go through the moves in one order, so the blocking sends and receives cannot deadlock."""
        rank = self.new.rank
        for index, treatment in self.treatments.items():
            senders, receivers = _holders(old_ranges, index), _holders(new_ranges, index)
            moves = [(a, b) for a in senders for b in receivers if a != b and rank in (a, b)]
            keeps = {"momentum": treatment.momentum_factor, "second_moment": self.routes[index][0].keeps_second_moment}
            names = [name for name, kept in keeps.items() if kept]
            for sender, receiver in moves:
                for place in self._chunks(index, senders[sender], receivers[receiver]):
                    flat = self._staging.view(self.source.dtypes[index])[: len(names) * place.count]
                    message = dict(zip(names, flat.view(len(names), place.count), strict=True))
                    if rank == sender:
                        with self._holding_failure():
                            neutral = self._read(index, place)
                            for name, row in message.items():
                                row.copy_(getattr(neutral, name))
                        if names:
                            dist.send(flat, group=self.group, group_dst=receiver)
                    else:
                        if names:
                            dist.recv(flat, group=self.group, group_src=sender)
                        with self._holding_failure():
                            moments: Any = {name: row.to(self.source.devices[index]) for name, row in message.items()}
                            self._write(index, place, NeutralState(**moments))

    @contextlib.contextmanager
    def _holding_failure(self) -> Iterator[None]:
        """The other ranks wait on this one's messages, so it goes on and votes against at the end."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def _chunks(self, index: int, one: tuple[int, int], other: tuple[int, int]) -> Iterator[Place]:
        start, stop = max(one[0], other[0]), min(one[1], other[1])
        return chunks(self.source.shapes[index], start, stop, self.source.devices[index])

    def _read(self, index: int, place: Place) -> NeutralState:
        neutral, piece = self.source.neutral(index, place, self.treatments[index].known), self.source.pieces[index]
        relative = self.source.routes[index][0].relative or self.routes[index][0].relative
        weights = take(piece.weights, place.start - piece.start, place.count if relative else 0)
        (old, old_group), (new, new_group) = self.source.routes[index], self.routes[index]
        was = old.response(old_group, self.treatments[index].old_step, place.shape, 1.0)
        now = new.response(new_group, self.treatments[index].new_step, place.shape, 1.0)
        self._sums[index].append(Sums.terms(neutral, was, now, weights.to(self.source.dtypes[index])))
        return neutral

    def _write(self, index: int, place: Place, neutral: NeutralState) -> None:
        if index in self._factors and neutral.second_moment is not None:
            self._factors[index].add(neutral.second_moment, place.start)
        state = self._written(index, place, neutral)
        for key, buffer in self._buffers[index].items():
            values = state[key].to(buffer.dtype)
            self._checks[index].append(values.sum(dtype=self.source.dtypes[index]))
            put(buffer, place.start - self.pieces[index].start, values)

    def _written(self, index: int, place: Place | None = None, neutral: NeutralState | None = None) -> State:
        """The new kind's state for a chunk. With none given, that is its summaries beside empty tensors."""
        (adapter, group), treatment, empty = self.routes[index], self.treatments[index], self.source.empty(index)
        place, neutral = place or Place(self.source.shapes[index]), neutral or NeutralState()
        nothing = empty.new_zeros(()).expand(place.count)
        momentum, factor = nothing, treatment.momentum_factor
        if neutral.momentum is not None and factor:
            momentum = neutral.momentum if factor == 1 else neutral.momentum * factor
        second_moment = nothing if neutral.second_moment is None else neutral.second_moment
        neutral = NeutralState(momentum, second_moment, treatment.new_step, self._factors.get(index), neutral.peak)
        return adapter.write(neutral, group, place)

    def _summaries(self, index: int) -> State:
        (adapter, group), piece = self.routes[index], self.pieces[index]
        device = piece.weights.device if group.get("fused") or group.get("capturable") else "cpu"
        return {
            key: value.to(piece.weights.dtype) if torch.is_tensor(value) else torch.tensor(float(value), device=device)
            for key, value in self._written(index).items()
            if key in adapter.summary_keys
        }

    def _finish(self) -> dict[int, list[float]]:
        sums = {index: torch.stack(terms).cpu().double().sum(0) for index, terms in self._sums.items()}
        checks = {index: torch.stack(values).cpu() for index, values in self._checks.items()}
        if bad := sorted({index for index, values in (*sums.items(), *checks.items()) if not values.isfinite().all()}):
            raise MigrationError(
                f"the state of {len(bad)} parameter{'s' * (len(bad) > 1)} is not finite, first number {bad[0]}, "
                f"of shape {list(self.source.shapes[bad[0]])}. Resume from an earlier checkpoint."
            )
        return {index: row.tolist() for index, row in sums.items()}


def _holders(ranges: list[Ranges], index: int) -> dict[int, tuple[int, int]]:
    return {rank: own[index] for rank, own in enumerate(ranges) if index in own}
