"""One step's averaged gradient, as far as this rank holds it, and its clipping."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from raygrad.optim.peers import Peers
from raygrad.optim.piece import Piece
from raygrad.optim.shard import Segment
from raygrad.stats import record
from raygrad.stats.measure import measure_records
from raygrad.torch_private import foreach_copy_, foreach_mul_


class Part:
    """A segment's pieces that have a gradient, and those gradients.

    Attributes:
        borrowed: Whether `gradients` are views of `.grad`, rather than of the segment's buffer.
    """

    def __init__(self, segment: Segment, pieces: list[Piece], gradients: list[Tensor], borrowed: bool) -> None:
        self.segment, self.pieces, self.gradients, self.borrowed = segment, pieces, gradients, borrowed

    def own(self) -> None:
        """Move to the segment's buffer, which is of the dtype that is stepped and may be changed."""
        if self.borrowed and self.pieces:
            views = dict(zip(self.segment.pieces, self.segment.buffer_views, strict=True))
            copies = [views[piece] for piece in self.pieces]
            foreach_copy_(copies, self.gradients)
            self.gradients, self.borrowed = copies, False

    def has_other_dtypes(self) -> bool:
        """A parameter's `grad_dtype` may differ from its own."""
        return self.borrowed and not {gradient.dtype for gradient in self.gradients} <= {self.segment.dtype}

    def divide(self, divisor: Tensor) -> None:
        if self.pieces:
            foreach_mul_(self.gradients, divisor.to(self.segment.device).reciprocal())

    def by_group(self) -> Iterator[tuple[int, list[Piece], list[Tensor]]]:
        numbers = {piece.group for piece in self.pieces}
        for number in sorted(numbers):
            if len(numbers) == 1:
                yield number, self.pieces, self.gradients
            else:
                chosen = [place for place, piece in enumerate(self.pieces) if piece.group == number]
                yield number, [self.pieces[place] for place in chosen], [self.gradients[place] for place in chosen]


class Gradients:
    """The true gradient is that of `parts` over `divisor`: unscaling and clipping wait for the update's own pass.

    Nothing here waits for a GPU. The methods that need the whole gradient are collectives.

    Attributes:
        parts: One for each segment in which some rank has a gradient.
        used: Whether any rank has a gradient, for each parameter.
        skip: Under a scaler or a veto, a float32 flag that is 1 on all ranks if the step must not be taken.
        clipped_norm: The whole gradient's norm after clipping.
    """

    def __init__(self, parts: list[Part], used: NDArray[np.bool_], device: torch.device, peers: Peers | None) -> None:
        self.parts, self.used, self.device, self._peers = parts, used, device, peers
        self.divisor: Tensor | None = None
        self.skip: Tensor | None = None
        self.clipped_norm: Tensor | None = None
        self.is_unscaled = self.is_spent = False
        self._totals: Tensor | None = None

    def by_parameter(self) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * len(self.used)
        for part in self.parts:
            for piece, gradient in zip(part.pieces, part.gradients, strict=True):
                found[piece.index] = gradient
        return found

    @cached_property
    def records(self) -> Tensor:
        """[parameters, WIDTH], before any clipping and `divisor`."""
        return self._measure()

    def unscale(self, scale: Tensor) -> None:
        """At once, so that `records` are of true values."""
        for part in self.parts:
            part.own()
            part.divide(scale)
        self.is_unscaled = True

    def defer_division(self, divisor: Tensor) -> None:
        divisor = divisor.to(self.device, torch.float32).reshape(())
        self.divisor = divisor if self.divisor is None else self.divisor * divisor

    def scale_by(self, factor: Tensor) -> None:
        self.defer_division(factor.reciprocal())
        if self.clipped_norm is not None:
            self.clipped_norm = self.clipped_norm * factor

    def agree_on_overflow(self, known: Tensor | None) -> Tensor:
        """Set `skip` if any rank holds a value that is not finite, or has a `known` flag that is set."""
        overflow = self._whole()[1] > 0
        if known is not None:
            overflow = overflow | (self._sum(known.to(self.device, torch.float32, copy=True).reshape(())) > 0)
        self.skip = overflow.to(self.device, torch.float32)
        return self.skip

    def clip_by_norm(self, limit: float) -> None:
        """As torch.nn.utils.clip_grad_norm_."""
        norm = self._norm()
        divisor = ((norm + 1e-6) / limit).clamp(min=1)
        self.clipped_norm = norm / divisor
        self.defer_division(divisor)

    def clip_by_value(self, limit: float) -> None:
        """As torch.nn.utils.clip_grad_value_. An infinity that it hides still counts as an overflow."""
        nonfinite = self._whole()[1]
        for part in self.parts:
            part.own()
            if part.pieces:
                part.segment.buffer.clamp_(-limit, limit)
        squares, remaining = self._sum(_totals(self._measure()))
        self._totals = torch.stack([squares, nonfinite, remaining])
        self.clipped_norm = self._norm()

    def _norm(self) -> Tensor:
        totals = self._whole()
        norm = torch.where(totals[-1] > 0, torch.nan, totals[0].sqrt())
        return norm if self.divisor is None else norm / self.divisor.to(norm.device)

    def _whole(self) -> Tensor:
        """Over all ranks: the sum of squares, the values that came in not finite, and last those that still are."""
        if self._totals is None:
            self._totals = self._sum(_totals(self.records))
        return self._totals

    def _measure(self) -> Tensor:
        nothing = torch.empty(0, device=self.device)
        return measure_records([nothing if gradient is None else gradient for gradient in self.by_parameter()])

    def _sum(self, tensor: Tensor) -> Tensor:
        if self._peers is not None:
            dist.all_reduce(tensor, group=self._peers.group_for(tensor.device))
        return tensor


def _totals(records: Tensor) -> Tensor:
    return torch.stack([record.squared_norm(records), records[:, record.NONFINITE]]).sum(1)
