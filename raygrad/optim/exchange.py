"""Brings each piece's averaged gradient to its owner, and the updated weights back to all."""

import functools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from raygrad.errors import CollectiveError, ConfigurationError
from raygrad.optim import collective, paired
from raygrad.optim.averaging import Detector, first_unequal
from raygrad.optim.gradients import Gradients, Part
from raygrad.optim.peers import Peers
from raygrad.optim.piece import real
from raygrad.optim.screen import Screen, make_up_for, may_be_set
from raygrad.optim.shard import Segment, Shard

# What a rank knows of a parameter's gradient. The largest over the ranks counts.
ABSENT, PRESENT, CHANGED_AFTER_SENDING, SPARSE = range(4)

# The buckets of weights that a GPU stages at a time.
IN_FLIGHT = 3


def check_gradient_dtype(dtype: torch.dtype | None) -> None:
    if dtype not in (None, torch.bfloat16):
        raise ConfigurationError(
            f"gradient_dtype={dtype!r} cannot work: give torch.bfloat16, which has float32's range, or None."
        )


def transport_for(device: torch.device) -> ModuleType:
    """A module with the classes Reduction and Gathering."""
    return paired if device.type == "cpu" else collective


class Exchange:
    """All ranks reduce the buckets in one agreed order, so they may run their layers in any.

    `listen` before a backward pass lets each bucket leave as soon as it and those before it are complete. `collect`
    sends the rest. `.grad` is only ever read.

    Attributes:
        average: Whether to average the gradients, or None to leave that to `detector`.
        wire_dtype: What the gradients travel as, if it is narrower than their own.
        may_have_scaler: False once a strategy knows that no GradScaler is in use.
        current: The result of the last `collect`, for as long as its user keeps it here.
        screen: If set, on all ranks alike, a rank's share of a bucket is left out where it is not finite.
    """

    def __init__(self, shard: Shard, average: bool | None, wire_dtype: torch.dtype | None) -> None:
        self._shard, self.average, self.wire_dtype = shard, average, wire_dtype
        self.detector = Detector()
        self.may_have_scaler = True
        self.current: Gradients | None = None
        self.screen: Screen | None = None
        self._spoilt: dict[int, Tensor] = {}
        self._stamp: object = None
        self._checksum = -1
        self._order: list[int] = []
        self._hooks: list[tuple[Any, Any]] = []
        self._hooked_for: list[set[int]] = []
        self._listening_to: Peers | None = None
        self._started: dict[int, Any] = {}
        self._waiting_for: list[set[int]] = []
        self._completed: list[int] = []
        self._resent: set[int] = set()

    def listen(self, peers: Peers) -> None:
        self._check_layout(peers)
        self.stop_listening()
        segments = self._shard.segments
        self._waiting_for = [{m for m, each in enumerate(s.parameters) if each.requires_grad} for s in segments]
        if self._hooked_for != self._waiting_for:
            self._hook(segments)
        self._listening_to = peers

    def stop_listening(self) -> None:
        self._listening_to, self._started, self._completed, self._resent = None, {}, [], set()

    def unhook(self) -> None:
        self.stop_listening()
        for _, handle in self._hooks:
            handle.remove()
        self._hooks, self._hooked_for = [], []

    def release(self) -> None:
        """Let go of the model's graph and of the last gradient. All is set up again if there is another step."""
        self.unhook()
        self.current = None

    def collect(self, peers: Peers | None) -> Gradients:
        """A collective."""
        shard = self._shard
        gradients = [parameter.grad for parameter in shard.parameters]
        marks = np.array([ABSENT if g is None else SPARSE if g.layout != torch.strided else PRESENT for g in gradients])
        try:
            if peers is not None:
                if self._listening_to is None:
                    self.detector.refuse_join(shard.parameters)
                    self._check_layout(peers)
                else:
                    self._start_remaining(peers)
                marks, order = self._agree(marks.astype(np.int64), peers)
            if (marks == SPARSE).any():
                raise ConfigurationError(
                    f"Cannot shard the optimizer: {shard.label(shard.parameters[marks.argmax()])} has a sparse "
                    "gradient. Build its layer with sparse=False, or give it to an optimizer of its own, such as "
                    "torch.optim.SparseAdam."
                )
            worst = [marks[segment.numbers].max() for segment in shard.segments]
            used = marks > ABSENT
            if peers is not None and self._must_average(peers):
                parts = self._reduce(worst, used, peers)
                self._order = order
            else:
                parts = [_borrow(s, gradients, used) for s, mark in zip(shard.segments, worst, strict=True) if mark]
        finally:
            self.stop_listening()
        return Gradients(parts, used, shard.segments[0].device if shard.segments else torch.device("cpu"), peers)

    def gathering_each(self, parts: Sequence[Part], peers: Peers | None) -> Iterator[Part]:
        """Yields each part to be updated. Its weights travel while the next one is, and all are whole at the end."""
        segments = [part.segment for part in parts]
        for segment in segments:
            segment.pull()
        gatherings = [transport_for(each.device).Gathering(each, peers) for each in segments] if peers else []
        for place, part in enumerate(parts):
            yield part
            if peers:
                gatherings[place].send()
            # Frees its staging. On a GPU, waiting only orders the streams.
            if peers and place >= IN_FLIGHT and segments[place - IN_FLIGHT].device.type != "cpu":
                gatherings[place - IN_FLIGHT].wait()
                gatherings[place - IN_FLIGHT] = None
        for gathering in filter(None, gatherings):
            gathering.wait()
        for segment in segments:
            segment.push()

    def _must_average(self, peers: Peers) -> bool:
        if self.average is not None:
            return self.average
        return self.detector.must_average([each for s in self._shard.segments for each in s.parameters], peers)

    def _check_layout(self, peers: Peers) -> None:
        """On every step, and in a message of fixed size: gloo aborts the process if two ranks' sizes differ."""
        shard = self._shard
        checksum = self._checksum if self._stamp is shard.stamp else shard.checksum()
        if not peers.all_equal(checksum):
            raise CollectiveError(
                "The ranks' optimizers differ in their parameters' number, order, sizes, dtypes or requires_grad. "
                "Build the same optimizer on every rank, and freeze or unfreeze on all at the same step."
            )
        # One rank alone may have moved its tensors. The checksum changes on all.
        if checksum != self._checksum:
            if (unequal := first_unequal(shard.parameters, peers)) is not None:
                raise ConfigurationError(
                    f"Cannot shard the optimizer: {shard.label(unequal)} differs between the ranks. Seed or broadcast "
                    "the model so that they start alike, and give a rank's own parameters to a torch optimizer."
                )
            self._checksum, self._order = checksum, list(range(len(shard.segments)))
            self.detector.reconsider()
        if self._stamp is not shard.stamp:
            self._stamp = shard.stamp
            self.unhook()

    def _start_remaining(self, peers: Peers) -> None:
        """Before the host waits for the others: a rank that has started a bucket may be held until all have."""
        for number in self._order:
            if self._hooked_for[number] and number not in self._started:
                self._start(number, peers)

    def _agree(self, marks: NDArray[np.int64], peers: Peers) -> tuple[NDArray[np.int64], list[int]]:
        """The marks of all ranks, and for the next step the order in which the slowest rank completed the buckets."""
        resent = list(self._resent)
        marks[resent] = np.maximum(marks[resent], CHANGED_AFTER_SENDING)
        turns = np.full(len(self._order), len(self._order))
        turns[self._completed] = range(len(self._completed))
        marks, turns = np.split(peers.maximum(np.concatenate([marks, turns])), [len(marks)])
        return marks, turns.argsort(kind="stable").tolist()

    def _reduce(self, worst: Sequence[int], used: NDArray[np.bool_], peers: Peers) -> list[Part]:
        segments = self._shard.segments
        for number in self._order:
            if worst[number] and number not in self._started:
                self._start(number, peers)
        for reduction in self._started.values():
            reduction.wait()
        for number in [number for number in self._started if worst[number] == CHANGED_AFTER_SENDING]:
            self._start(number, peers)
            self._started[number].wait()
        if self.screen and self._started:
            self._make_up_for_spoilt(sorted(self._started), peers)
        parts = []
        for segment in (segments[number] for number in sorted(self._started) if worst[number]):
            chosen = [place for place, piece in enumerate(segment.pieces) if used[piece.index]]
            views = segment.buffer_views
            parts.append(Part(segment, [segment.pieces[p] for p in chosen], [views[p] for p in chosen], borrowed=False))
        return parts

    def _make_up_for_spoilt(self, numbers: list[int], peers: Peers) -> None:
        segments = self._shard.segments
        counts = torch.stack([self._spoilt.pop(number).to(segments[0].device) for number in numbers]).float()
        dist.all_reduce(counts, group=peers.group_for(counts.device))
        for number, count in zip(numbers, counts, strict=True) if may_be_set(counts.any()) else ():
            make_up_for(count.to(segments[number].device), segments[number].buffer, peers.size)

    @torch.no_grad()
    def _start(self, number: int, peers: Peers) -> None:
        segment = self._shard.segments[number]
        gradients = [_gradient_or_zeros(parameter) for parameter in segment.parameters]
        narrower = self.wire_dtype is not None and self.wire_dtype.itemsize < segment.dtype.itemsize
        dtype = self.wire_dtype if narrower else segment.dtype
        spoilt = None
        if self.screen:
            spoilt = self._spoilt[number] = self.screen.is_spoilt(gradients)
        self._started[number] = transport_for(segment.device).Reduction(segment, gradients, dtype, peers, spoilt)

    def _hook(self, segments: Sequence[Segment]) -> None:
        """On the accumulating node, as DDP's are: these run after a user's hooks, and no copy of the model has them."""
        self.unhook()
        self._hooked_for = [set(members) for members in self._waiting_for]
        for number, members in enumerate(self._waiting_for):
            for member in members:
                node = torch.autograd.graph.get_gradient_edge(segments[number].parameters[member]).node
                self._hooks.append((node, node.register_hook(functools.partial(self._arrived, number, member))))

    def _arrived(self, number: int, member: int, *_: object) -> None:
        if (peers := self._listening_to) is None:
            return
        segment = self._shard.segments[number]
        if number in self._started:  # reentrant checkpointing accumulates a shared weight more than once
            self._resent.add(segment.bucket.numbers[member])
            return
        waiting, gradient = self._waiting_for[number], segment.parameters[member].grad
        if member not in waiting or gradient is None or gradient.layout != torch.strided:
            return
        waiting.remove(member)
        if not waiting:
            self._completed.append(number)
            for candidate in self._order[len(self._started) :]:
                if candidate not in self._completed:
                    break
                self._start(candidate, peers)


def _gradient_or_zeros(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    is_dense = gradient is not None and gradient.layout == torch.strided
    return real(gradient if is_dense else parameter.new_zeros(()).expand_as(parameter))  # type: ignore[arg-type]


def _borrow(segment: Segment, gradients: Sequence[Tensor | None], used: NDArray[np.bool_]) -> Part:
    pieces = segment.pieces if used.all() else [piece for piece in segment.pieces if used[piece.index]]
    views = [
        torch.zeros_like(piece.weights) if (gradient := gradients[piece.index]) is None else piece.of(gradient)
        for piece in pieces
    ]
    return Part(segment, pieces, views, borrowed=True)
