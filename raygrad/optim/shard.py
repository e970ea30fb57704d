"""This rank's share of an optimizer's parameters, kept in step with the parameter groups."""

import operator
import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from raygrad.errors import ConfigurationError
from raygrad.optim import layout
from raygrad.optim.piece import Piece, flat, real, stepped_dtype
from raygrad.optim.shardable import Group, Rule, check, label, parameters_in
from raygrad.torch_private import foreach_copy_


class Segment:
    """One bucket's tensors on this rank.

    The parameters keep their own memory. One that is not contiguous gets a contiguous mirror, which `pull` fills
    before an update and `push` copies back after it.

    Attributes:
        weights: Each member, flat.
        pieces: One for each of `spans`.
    """

    def __init__(self, bucket: layout.Bucket, shard: "Shard") -> None:
        self.bucket = bucket
        self.numbers = np.array(bucket.numbers)
        self.parameters = [shard.parameters[number] for number in bucket.numbers]
        self.dtype = self.parameters[0].dtype.to_real()
        self.buffer_dtype = stepped_dtype(self.dtype)
        self.spans = bucket.spans(shard.rank)
        self.length = bucket.bounds[shard.rank + 1] - bucket.bounds[shard.rank]
        self.pieces = []
        for member, start, stop, _ in self.spans:
            number = bucket.numbers[member]
            self.pieces.append(Piece(self.parameters[member], number, *shard.places[number], start, stop))
        self.bind(
            {piece.index: shard.inherited.pop((piece.index, piece.start, piece.stop), None) for piece in self.pieces}
        )

    def bind(self, masters: dict[int, Tensor | None]) -> None:
        self.device = self.parameters[0].device
        self._addresses = [parameter.data_ptr() for parameter in self.parameters]
        self.weights = [flat(parameter.detach()) for parameter in self.parameters]
        self._mirrored = [member for member, each in enumerate(self.parameters) if not each.is_contiguous()]
        for span, piece in zip(self.spans, self.pieces, strict=True):
            piece.bind(self.weights[span.member], masters[piece.index])
        # What others derive from the tensors above, and must derive again when these move.
        self.cache: dict[object, object] = {}
        vars(self).pop("buffer", None)
        vars(self).pop("buffer_views", None)

    def has_moved(self) -> bool:
        return self._addresses != list(map(Tensor.data_ptr, self.parameters))

    @cached_property
    def buffer(self) -> Tensor:
        """Room for this rank's slice of the averaged gradient."""
        return torch.zeros(self.length, dtype=self.buffer_dtype, device=self.device)

    @cached_property
    def buffer_views(self) -> list[Tensor]:
        pairs = zip(self.spans, self.pieces, strict=True)
        return [self.buffer.narrow(0, span.offset, span.stop - span.start).view(piece.shape) for span, piece in pairs]

    def pull(self) -> None:
        if self._mirrored:
            originals, mirrors = self._mirrors()
            foreach_copy_(mirrors, originals)

    def push(self) -> None:
        if self._mirrored:
            foreach_copy_(*self._mirrors())

    def _mirrors(self) -> tuple[list[Tensor], list[Tensor]]:
        originals = [real(self.parameters[member].detach()) for member in self._mirrored]
        return originals, [self.weights[m].view_as(each) for m, each in zip(self._mirrored, originals, strict=True)]


class Shard:
    """Parameters are placed in rounds: those that can be trained at first, later those added or unfrozen since.

    A placed parameter never moves to another rank, and a frozen one costs nothing.

    Attributes:
        places: Each parameter's group, and its position there.
        rounds: The indices of the parameters that were placed together, oldest first.
        pieces: This rank's, by parameter index.
        inherited: Masters to take over instead of making new ones, by (index, start, stop).
    """

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.inherited: dict[tuple[int, int, int], Tensor] = {}
        self.clear()

    def clear(self) -> None:
        self.rank, self.world_size = 0, 1
        self.parameters: list[Tensor] = []
        self.places: list[tuple[int, int]] = []
        self.rounds: list[list[int]] = []
        self.segments: list[Segment] = []
        self.pieces: dict[int, Piece] = {}
        self._unplaced: list[int] = []
        self._group_sizes: list[int] = []
        self.stamp = object()  # replaced whenever a piece is added or moves

    @torch.inference_mode(False)
    def follow(self, groups: Sequence[Group], rank: int, world_size: int, rounds: Sequence[list[int]] = ()) -> None:
        """Take in whatever has changed since the last call, after placing the given `rounds`."""
        if self.segments and (rank, world_size) != (self.rank, self.world_size):
            raise ConfigurationError(
                f"The optimizer's state is laid out for rank {self.rank} of {self.world_size}, but this is now rank "
                f"{rank} of {world_size}. Step, save and load it only while its process group is initialised."
            )
        self.rank, self.world_size = rank, world_size
        self._groups = groups
        self._follow_groups(groups)
        for segment in self.segments:
            if segment.has_moved():
                self._rebind(segment, groups)
        for numbers in rounds:
            self._place(numbers, groups)
        parameters = self.parameters
        self._place(
            [n for n in self._unplaced if parameters[n].requires_grad or parameters[n].grad is not None], groups
        )

    def label(self, parameter: Tensor) -> str:
        return label(self._groups, parameter)

    def cuts(self) -> dict[int, list[int]]:
        """For each placed parameter: rank r owns its elements cuts[r] to cuts[r + 1]."""
        buckets = [segment.bucket for segment in self.segments]
        return {number: bucket.cuts(member) for bucket in buckets for member, number in enumerate(bucket.numbers)}

    def checksum(self) -> int:
        """The same on ranks that have the same layout."""
        return zlib.crc32(repr([len(self.parameters), *((s.bucket, s.dtype) for s in self.segments)]).encode())

    def _follow_groups(self, groups: Sequence[Group]) -> None:
        parameters = parameters_in(groups)
        sizes = [len(group["params"]) for group in groups]
        same_so_far = all(map(operator.is_, parameters, self.parameters))
        if same_so_far and sizes == self._group_sizes:
            return
        places = [(number, position) for number, size in enumerate(sizes) for position in range(size)]
        if not same_so_far or places[: len(self.places)] != self.places:
            raise ConfigurationError(
                "Parameters were removed, replaced or reordered in `param_groups` after their state was sharded. Add "
                "parameters with add_param_group, and freeze those that should stop training."
            )
        check(groups)
        self._unplaced += range(len(self.parameters), len(parameters))
        self.parameters, self.places, self._group_sizes = parameters, places, sizes
        self.stamp = object()

    def _place(self, numbers: list[int], groups: Sequence[Group]) -> None:
        if not numbers:
            return
        whole = self.rule.whole_parameters(groups)
        tensors = [real(self.parameters[number]) for number in numbers]
        entries = [
            layout.Entry(number, tensor.numel(), tensor.itemsize, (tensor.device, tensor.dtype), whole[number])
            for number, tensor in zip(numbers, tensors, strict=True)
        ]
        segments = [Segment(bucket, self) for bucket in layout.plan(entries, self.world_size)]
        self.segments += segments
        added = {piece.index: piece for segment in segments for piece in segment.pieces}
        self.pieces = dict(sorted((self.pieces | added).items()))
        self.rounds.append(list(numbers))
        self._unplaced = sorted(set(self._unplaced) - set(numbers))
        self.stamp = object()

    def _rebind(self, segment: Segment, groups: Sequence[Group]) -> None:
        offsets = segment.bucket.offsets
        for parameter, begin, end in zip(segment.parameters, offsets, offsets[1:], strict=False):
            if real(parameter).dtype != segment.dtype or real(parameter).numel() != end - begin:
                raise ConfigurationError(
                    f"The dtype or size of {label(groups, parameter)} changed after its state was sharded. Convert "
                    "the model before the first step, or build a new optimizer and load this one's state_dict."
                )
        segment.bind({piece.index: piece.master for piece in segment.pieces})
        self.stamp = object()
