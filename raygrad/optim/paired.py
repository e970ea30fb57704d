"""Moves a bucket between CPU ranks by paired sends and receives.

gloo's reduce-scatter is an all-reduce inside, and its collectives copy. Here a large span travels from where autograd
left it, and new weights land in the parameter itself.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from raygrad.optim.layout import Span
from raygrad.optim.peers import GRADIENT_TAG, WEIGHT_TAG, Peers
from raygrad.optim.piece import real
from raygrad.optim.shard import Segment
from raygrad.torch_private import foreach_add_, foreach_copy_

# Copying a smaller span costs less than a message of its own.
DIRECT_ELEMENTS = 1 << 16


class Message:
    """Consecutive spans of one rank's slice that travel together."""

    def __init__(self, segment: Segment, spans: list[Span]) -> None:
        self.spans = spans
        self.sizes = [span.stop - span.start for span in spans]
        self.range = slice(spans[0].offset, spans[0].offset + sum(self.sizes))
        self.weights = [segment.weights[span.member][span.start : span.stop] for span in spans]
        shapes = [real(segment.parameters[span.member]).shape for span in spans]
        self._whole_shapes = [s if s.numel() == size else None for s, size in zip(shapes, self.sizes, strict=True)]
        self._staging: dict[torch.dtype, tuple[Tensor, list[Tensor], list[Tensor]]] = {}

    def staging(self, dtype: torch.dtype) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """A buffer, kept because fresh pages are slow; its flat parts; and those, shaped where they are whole."""
        if dtype not in self._staging:
            buffer = torch.empty(sum(self.sizes), dtype=dtype, device="cpu")
            parts = list(buffer.split(self.sizes))
            pairs = zip(parts, self._whole_shapes, strict=True)
            self._staging[dtype] = buffer, parts, [part if shape is None else part.view(shape) for part, shape in pairs]
        return self._staging[dtype]

    def of_gradients(self, gradients: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        parts = [
            gradients[span.member].reshape(-1)[span.start : span.stop] if shape is None else gradients[span.member]
            for span, shape in zip(self.spans, self._whole_shapes, strict=True)
        ]
        if len(parts) == 1 and parts[0].dtype == dtype and parts[0].is_contiguous():
            return parts[0]
        buffer, _, shaped = self.staging(dtype)
        foreach_copy_(shaped, parts)
        return buffer

    def for_weights(self) -> Tensor:
        return self.weights[0] if len(self.weights) == 1 else self.staging(self.weights[0].dtype)[0]

    def pack_weights(self) -> None:
        if len(self.weights) > 1:
            foreach_copy_(self.staging(self.weights[0].dtype)[1], self.weights)

    def unpack_weights(self) -> None:
        if len(self.weights) > 1:
            foreach_copy_(self.weights, self.staging(self.weights[0].dtype)[1])


def _messages(segment: Segment, rank: int) -> list[Message]:
    if (Message, rank) not in segment.cache:
        runs: list[list[Span]] = [[]]
        for span in segment.bucket.spans(rank):
            if span.stop - span.start >= DIRECT_ELEMENTS:
                runs += [[span], []]
            elif span.stop > span.start:
                runs[-1].append(span)
        segment.cache[Message, rank] = [Message(segment, run) for run in runs if run]
    return cast(list[Message], segment.cache[Message, rank])


def _inboxes(segment: Segment, count: int, dtype: torch.dtype) -> list[Tensor]:
    """One for each other rank. The first is the segment's buffer itself, if that is of the right type."""
    if dtype not in segment.cache:
        first = [segment.buffer] if dtype == segment.buffer.dtype else []
        segment.cache[dtype] = first + [
            torch.zeros_like(segment.buffer, dtype=dtype) for _ in range(count - len(first))
        ]
    return cast(list[Tensor], segment.cache[dtype])


class Reduction:
    """Starts to average a bucket's gradients. After `wait`, `segment.buffer` holds this rank's slice of the mean.

    If the flag `spoilt` is set, this rank's gradients count as zeros.
    """

    def __init__(
        self,
        segment: Segment,
        gradients: Sequence[Tensor],
        dtype: torch.dtype,
        peers: Peers,
        spoilt: Tensor | None = None,
    ) -> None:
        if spoilt:
            gradients = [torch.zeros_like(gradient) for gradient in gradients]
        self._segment, self._gradients = segment, gradients
        self._inboxes = _inboxes(segment, len(peers.others), dtype)
        group = peers.host_group
        self._works = [
            group.recv([inbox[message.range]], other, GRADIENT_TAG)
            for other, inbox in zip(peers.others, self._inboxes, strict=True)
            for message in _messages(segment, peers.rank)
        ]
        self._works += [
            group.send([message.of_gradients(gradients, dtype)], other, GRADIENT_TAG)
            for other in peers.others
            for message in _messages(segment, other)
        ]

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        segment, (first, *rest) = self._segment, self._inboxes
        if first is not segment.buffer:
            segment.buffer.copy_(first)
        for inbox in rest:
            segment.buffer.add_(inbox)
        own = [
            piece.of(self._gradients[span.member]) for span, piece in zip(segment.spans, segment.pieces, strict=True)
        ]
        if own:
            foreach_add_(segment.buffer_views, own)
        segment.buffer.mul_(1 / (len(self._inboxes) + 1))


class Gathering:
    """Makes a bucket's weights whole: `send` once this rank's slice is updated, then `wait`."""

    def __init__(self, segment: Segment, peers: Peers) -> None:
        self._peers = peers
        self._outgoing = _messages(segment, peers.rank)
        self._incoming = [(other, message) for other in peers.others for message in _messages(segment, other)]
        group = peers.host_group
        self._works = [group.recv([message.for_weights()], other, WEIGHT_TAG) for other, message in self._incoming]

    def send(self) -> None:
        group = self._peers.host_group
        for message in self._outgoing:
            message.pack_weights()
            self._works += [group.send([message.for_weights()], other, WEIGHT_TAG) for other in self._peers.others]

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        for _, message in self._incoming:
            message.unpack_weights()
