"""Moves a bucket between accelerators by the backend's own collectives. No call here makes the host wait on NCCL."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raygrad.optim.peers import Peers
from raygrad.optim.shard import Segment
from raygrad.torch_private import foreach_copy_

# torch 2.13 renamed these two.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def _slices(segment: Segment, whole: Tensor) -> list[tuple[int, Tensor]]:
    """The slices that are not empty, each with its owner."""
    return [(owner, whole[low:high]) for owner, (low, high) in enumerate(pairwise(segment.bucket.bounds)) if high > low]


def _is_one_tensor(segment: Segment) -> bool:
    """Whether the bucket is a single parameter that needs no padding, and so no staging."""
    return len(segment.parameters) == 1 and segment.bucket.offsets[-1] == segment.bucket.bounds[-1]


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
        bucket, group = segment.bucket, peers.group_for(segment.device)
        parts = [gradient.reshape(-1) for gradient in gradients]
        if padding := bucket.bounds[-1] - bucket.offsets[-1]:
            parts.append(parts[0].new_zeros(padding))
        # Reducing to one rank works in place, and `.grad` must stay as it is.
        whole = (parts[0].contiguous() if bucket.even and _is_one_tensor(segment) else torch.cat(parts)).to(dtype)
        if spoilt is not None:
            whole = whole.masked_fill(spoilt, 0)

        self._segment, self._factor = segment, 1 / peers.size
        if dtype == torch.float16:  # the sum may be out of range where the mean is not
            whole, self._factor = whole * self._factor, 1.0
        self._works: list[Any]
        if bucket.even:
            self._sum = segment.buffer if dtype == segment.buffer.dtype else whole.new_empty(segment.length)
            self._works = [_reduce_scatter(self._sum, whole, group=group, async_op=True)] if segment.length else []
        else:
            self._sum = whole.narrow(0, bucket.bounds[peers.rank], segment.length)
            slices = _slices(segment, whole)
            self._works = [dist.reduce(part, group_dst=owner, group=group, async_op=True) for owner, part in slices]

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._segment.buffer.copy_(self._sum).mul_(self._factor)


class Gathering:
    """Makes a bucket's weights whole: `send` once this rank's slice is updated, then `wait`."""

    def __init__(self, segment: Segment, peers: Peers) -> None:
        self._segment, self._peers = segment, peers
        self._works: list[Any] = []

    def send(self) -> None:
        segment, bucket, group = self._segment, self._segment.bucket, self._peers.group_for(self._segment.device)
        self._whole = segment.weights[0] if _is_one_tensor(segment) else segment.weights[0].new_empty(bucket.bounds[-1])
        own = self._whole.narrow(0, bucket.bounds[self._peers.rank], segment.length)
        if segment.pieces and not _is_one_tensor(segment):
            parts = [piece.weights.view(-1) for piece in segment.pieces]
            torch.cat(parts, out=own[: sum(map(Tensor.numel, parts))])
        if not bucket.even:
            slices = _slices(segment, self._whole)
            self._works = [dist.broadcast(part, group_src=owner, group=group, async_op=True) for owner, part in slices]
        elif segment.length:
            self._works = [_all_gather(self._whole, own, group=group, async_op=True)]

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        segment = self._segment
        if not _is_one_tensor(segment):
            sizes = [weights.numel() for weights in segment.weights]
            foreach_copy_(segment.weights, self._whole[: sum(sizes)].split(sizes))
