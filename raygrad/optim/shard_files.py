"""A rank's shard in torch.distributed.checkpoint's files, with no gathering on either side."""

import pickle
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch

from raygrad.optim import state_dicts
from raygrad.optim.piece import Piece
from raygrad.optim.state_dicts import State

if TYPE_CHECKING:
    from raygrad.optim.sharded import ShardedOptimizer


def _name(index: int, key: str, start: int) -> str:
    return f"{index}/{key}/{start}"


def for_saving(optimizer: "ShardedOptimizer") -> State:
    """Each piece under a name of its own, and the `contents`, which are the same on all ranks and written once."""
    shard, entries = optimizer.shard, state_dicts.local_entries(optimizer)
    whole = state_dicts.outline(optimizer, entries, "sharded_state_dict()")
    pieces = {
        _name(index, key, shard.pieces[index].start): value.reshape(-1)
        for index, entry in entries.items()
        for key, value in entry.items()
        if state_dicts.is_placeholder(whole[index][key]) and value.numel()
    }
    contents = (state_dicts.VERSION, state_dicts.pack_groups(optimizer.param_groups), shard.rounds, shard.cuts(), whole)
    return {"contents": pickle.dumps(contents), "pieces": pieces}


def load(optimizer: "ShardedOptimizer", key: str, source: dict[str, Any]) -> None:
    """Reads only the saved pieces that overlap this rank's."""
    import torch.distributed.checkpoint as dcp  # slow to import

    def read(**wanted: Any) -> State:
        dcp.load({key: wanted}, no_dist=True, **source)
        return wanted

    version, groups, rounds, cuts, whole = pickle.loads(read(contents=b"")["contents"])
    state_dicts.check_groups(optimizer, groups, version)
    state_dicts.check_entries(optimizer, whole, as_real=True)
    state_dicts.lay_out(optimizer, groups, rounds, whole)

    def overlapping(piece: Piece, value: torch.Tensor) -> list[tuple[int, int]]:
        bounds = state_dicts.bounds_of(value, cuts[piece.index])
        start, stop = (0, value.numel()) if piece.is_whole else (piece.start, piece.stop)
        return [(low, high) for low, high in pairwise(bounds) if max(low, start) < min(high, stop)]

    buffers = {
        _name(index, name, low): torch.empty(high - low, dtype=value.dtype, device="cpu")
        for index, piece in optimizer.shard.pieces.items()
        for name, value in whole.get(index, {}).items()
        if state_dicts.is_placeholder(value)
        for low, high in overlapping(piece, value)
    }
    read(pieces=buffers)

    def cut(piece: Piece, name: str, value: Any) -> Any:
        if not state_dicts.is_placeholder(value):
            return value
        if not (ranges := overlapping(piece, value)):
            return torch.empty_like(value, device="cpu")
        joined = torch.cat([buffers.pop(_name(piece.index, name, low)) for low, _ in ranges])
        if piece.is_whole:
            return joined.view(value.shape or piece.shape)
        return joined.narrow(0, piece.start - ranges[0][0], piece.stop - piece.start)

    state_dicts.install(optimizer, groups, rounds, whole, cut)
