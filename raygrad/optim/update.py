"""Applies an update rule of torch's to the pieces of one bucket."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from raygrad.optim.gradients import Part
from raygrad.optim.piece import Piece
from raygrad.torch_private import foreach_copy_, step_without_hooks

if TYPE_CHECKING:
    from raygrad.optim.sharded import ShardedOptimizer


@contextmanager
def prepared(part: Part, divisor: Tensor | None, is_alone: bool) -> Iterator[Tensor | None]:
    """Inside, each `piece.tensor` may be stepped. Gives what the gradients must still be divided by, in place."""
    if divisor is not None and divisor.is_cpu and divisor.item() == 1:
        divisor = None
    mastered = part.pieces if part.segment.dtype != part.segment.buffer_dtype else []
    # Alone, `.grad` may be clipped in place as by clip_grad_norm_. Of several ranks, each would clip just a slice.
    if mastered or part.has_other_dtypes() or (divisor is not None and not is_alone):
        part.own()
    for piece in mastered:
        piece.refresh_master()
    yield divisor
    if mastered:
        foreach_copy_([piece.weights for piece in mastered], [piece.tensor for piece in mastered])


def by_class(optimizer: "ShardedOptimizer", inner: Optimizer, part: Part, divisor: Tensor | None) -> None:
    """Lend the part's pieces, with their options and state, to `inner`, which has none of its own."""
    with prepared(part, divisor, optimizer.shard.world_size == 1) as divisor:
        if divisor is not None:
            part.divide(divisor)
        inner.param_groups, inner.state = [], defaultdict(dict)
        for number, pieces, gradients in part.by_group():
            group, listed = optimizer.param_groups[number], optimizer.shard.rule.listed
            cut = {key: [group[key][piece.position] for piece in pieces] for key in listed if group.get(key)}
            inner.param_groups.append(group | cut | {"params": [piece.tensor for piece in pieces]})
            for piece, gradient in zip(pieces, gradients, strict=True):
                piece.tensor.grad = gradient
                inner.state[piece.tensor] = state_on_device(optimizer, piece)
        step_without_hooks(inner)
        for piece in part.pieces:
            piece.tensor.grad = None
        inner.param_groups, inner.state = [], defaultdict(dict)


def state_on_device(optimizer: Optimizer, piece: Piece) -> dict[str, Any]:
    """The model may have been moved, and Lightning moves the state to the CPU after each fit."""
    state, device = optimizer.state[piece.parameter], piece.weights.device
    for key, value in state.items():
        if isinstance(value, Tensor) and value.ndim and value.device != device:
            state[key] = value.to(device)
    return state
