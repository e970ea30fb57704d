"""One view of plain, FSDP2 and sharded optimizers: the flat range of each parameter that this rank updates."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from raygrad.errors import ConfigurationError
from raygrad.migration.adapter import Adapter, Place, State
from raygrad.migration.groups import parameters_of
from raygrad.optim import handover, shardable
from raygrad.optim.adam import DistributedAdam
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.stats.local import is_dtensor, local
from raygrad.torch_private import inherit_hooks

# Elements converted at a time. The temporaries stay in a CPU's cache, and within one 25 MB bucket on a GPU.
CPU_CHUNK = 1 << 17
DEVICE_CHUNK = 1 << 20


@dataclasses.dataclass
class Piece:
    """A plain optimizer has one whole piece a parameter. Under FSDP2 the local shard counts as the parameter."""

    parameter: torch.Tensor
    weights: torch.Tensor
    """What the rule updates: the weights, a range of them, or their fp32 master."""
    start: int = 0
    sharded: Any = None
    """The sharded optimizer's own piece."""

    @property
    def stop(self) -> int:
        return self.start + self.weights.numel()


def is_sharded(optimizer: torch.optim.Optimizer) -> bool:
    return isinstance(optimizer, ShardedOptimizer)


def dense_local(tensor: torch.Tensor) -> torch.Tensor:
    """Detached. It shares the tensor's memory unless that is sparse."""
    return local(tensor.detach()).to_dense()


def pieces_of(optimizer: Any, is_new: bool = False) -> dict[int, Piece]:
    """This rank's pieces, by the index of their parameter."""
    if is_sharded(optimizer):
        # `pieces` compares each master with its weights, at the cost of a copy. A new optimizer's are up to date.
        own = optimizer.shard.pieces.values() if is_new else optimizer.pieces
        return {each.index: Piece(each.parameter, each.tensor.detach(), each.start, each) for each in own}
    return {index: Piece(parameter, dense_local(parameter)) for index, parameter in enumerate(parameters_of(optimizer))}


def gradients_of(optimizer: Any) -> dict[int, torch.Tensor]:
    """The last step's averaged gradient of each local piece, where it is still at hand."""
    gradients = [parameter.grad for parameter in parameters_of(optimizer)]
    if is_sharded(optimizer):
        if (exchanged := optimizer.gradient_pieces()) is not None:
            gradients = exchanged
        elif optimizer.unscales_in_step or optimizer.max_grad_norm:
            return {}  # `.grad` may be this rank's own, scaled or unclipped
        else:
            held = [piece for piece in optimizer.pieces if gradients[piece.index] is not None]
            return {piece.index: piece.of(piece.parameter.grad) for piece in held}
    return {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}


def skip_flags(optimizer: Any) -> list[torch.Tensor]:
    """Those by which a scaler or a guard tells a step to change nothing."""
    return [flag for name in ("found_inf", "veto") if (flag := getattr(optimizer, name, None)) is not None]


def successor(old: Any, adapter: Adapter, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """An optimizer of the adapter's kind with no state yet, sharded if `old` is. Calls no collective."""
    arguments = {name: groups[0][name] for name in adapter.arguments()}
    if is_sharded(old):
        if not shardable.knows(adapter.optimizer_class):  # a user's own kind
            shardable.register(adapter.optimizer_class, whole=not adapter.elementwise)
        return handover.successor(old, adapter.optimizer_class, groups, **arguments)
    new = adapter.optimizer_class(groups, **arguments)  # type: ignore[call-arg]
    inherit_hooks(old, new)
    return new


def allocate(optimizer: Any, piece: Piece, keys: list[str], summaries: State) -> State:
    """Unfilled per-element state for the piece, placed in the optimizer."""
    like = piece.weights if piece.sharded else piece.parameter
    made = optimizer.state.get(piece.parameter) or {}  # by Adagrad's constructor
    if isinstance(optimizer, DistributedAdam):  # it copies these into its flat buffers
        made = dict.fromkeys(("exp_avg", "exp_avg_sq"), like.new_zeros(()))
    store(optimizer, piece, summaries | {key: made[key] if key in made else torch.empty_like(like) for key in keys})
    return {key: dense_local(optimizer.state[piece.parameter][key]) for key in keys}


def store(optimizer: Any, piece: Piece, entries: State) -> None:
    if piece.sharded:
        optimizer.set_state(piece.sharded, optimizer.state.get(piece.parameter, {}) | entries)
    elif entries:
        optimizer.state[piece.parameter].update(entries)


def check_supported(parameter: torch.Tensor, target: Adapter, sparse: bool) -> None:
    if parameter.is_complex():
        raise ConfigurationError("The state of complex parameters cannot be migrated. Keep them as pairs of reals.")
    if (sparse or (parameter.grad is not None and parameter.grad.is_sparse)) and not target.takes_sparse_gradients:
        raise ConfigurationError(f"A parameter has sparse gradients, which {target.name} refuses. Use sgd or adagrad.")
    if is_dtensor(parameter) and not target.elementwise:
        raise ConfigurationError(
            f"{target.name} needs whole matrices, and FSDP has split them. Pick a kind other than muon and adafactor."
        )


def chunks(shape: tuple[int, ...], start: int, stop: int, device: torch.device) -> Iterator[Place]:
    size = chunk_size(device)
    return (Place(shape, first, min(size, stop - first)) for first in range(start, stop, size))


def chunk_size(device: torch.device) -> int:
    return CPU_CHUNK if device.type == "cpu" else DEVICE_CHUNK


def take(tensor: torch.Tensor, first: int, count: int) -> torch.Tensor:
    """A row-major range of the tensor, flat: a view unless the tensor is laid out otherwise, as channels-last is."""
    if tensor.is_contiguous():
        return tensor.view(-1)[first : first + count]
    return tensor.take(torch.arange(first, first + count, device=tensor.device))


def put(tensor: torch.Tensor, first: int, values: torch.Tensor) -> None:
    if tensor.is_contiguous():
        tensor.view(-1)[first : first + len(values)] = values
    else:
        places = torch.arange(first, first + len(values), device=tensor.device)
        tensor[torch.unravel_index(places, tensor.shape)] = values  # `put_` is refused in deterministic mode
