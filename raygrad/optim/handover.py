"""Makes a sharded optimizer out of another optimizer."""

from collections import defaultdict
from itertools import pairwise
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from raygrad.optim.adam import DistributedAdam, DistributedAdamW
from raygrad.optim.piece import stepped_dtype
from raygrad.optim.shardable import arguments_of, parameters_in
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.optim.state_dicts import pack_groups, scatter
from raygrad.torch_private import inherit_hooks

_ADAMS: dict[type[Optimizer], type[DistributedAdam]] = {
    torch.optim.Adam: DistributedAdam,
    torch.optim.AdamW: DistributedAdamW,
}


def shard_in_place(optimizer: Optimizer) -> ShardedOptimizer:
    """It stays the same object, so schedulers, hooks and the user's own references need no change. Not a collective."""
    plain_class = type(optimizer)
    state = {
        index: optimizer.state.get(parameter) for index, parameter in enumerate(parameters_in(optimizer.param_groups))
    }
    vars(optimizer).pop("step", None)  # a scheduler's wrapper, which is bound to the plain class's method
    optimizer.__class__ = _ADAMS.get(plain_class, ShardedOptimizer)
    sharded = cast(ShardedOptimizer, optimizer)
    Optimizer.__setstate__(sharded, {"state": defaultdict(dict)})
    sharded.set_up(plain_class, arguments_of(plain_class, optimizer.defaults))
    if any(state.values()):
        scatter(sharded, {"state": state, "param_groups": pack_groups(optimizer.param_groups)})
    return sharded


def successor(
    old: ShardedOptimizer, optimizer_class: type[Optimizer], param_groups: list[dict[str, Any]], **defaults: Any
) -> ShardedOptimizer:
    """An optimizer of another class, with no state, for the same parameters in the same order. Not a collective.

    `old` stays usable. Where the two own the same range they share its master; `move_masters` brings the others.
    """
    settings: dict[str, Any] = defaults | {
        "max_grad_norm": old.max_grad_norm,
        "process_group": old.process_group,
        "average_gradients": old.exchange.average,
        "gradient_dtype": old.exchange.wire_dtype,
    }
    new: ShardedOptimizer
    if optimizer_class in _ADAMS:
        new = _ADAMS[optimizer_class](param_groups, **settings)
    else:
        new = ShardedOptimizer(param_groups, optimizer_class, **settings)
    new.timeout, new.measure_steps, new.exchange.detector = old.timeout, old.measure_steps, old.exchange.detector
    inherit_hooks(old, new)
    new.shard.inherited = {(p.index, p.start, p.stop): p.master for p in old.pieces if p.master is not None}
    new.shard.follow(new.param_groups, old.shard.rank, old.shard.world_size, old.shard.rounds)
    new.shard.inherited = {}
    return new


def move_masters(old: ShardedOptimizer, new: ShardedOptimizer) -> None:
    """Fill the masters that `successor` could not share, a parameter at a time and with no copies. A collective."""
    if (peers := old.peers) is None:
        return
    before, after = old.shard.cuts(), new.shard.cuts()
    for index in sorted(before):
        dtype = old.shard.parameters[index].dtype.to_real()
        if before[index] == after[index] or stepped_dtype(dtype) == dtype:
            continue
        nothing = torch.empty(0, dtype=torch.float32, device=old.shard.parameters[index].device)
        source, target = (each.shard.pieces.get(index) for each in (old, new))
        sent = nothing if source is None else source.tensor.view(-1)
        received = nothing if target is None else target.tensor.view(-1)
        dist.all_to_all_single(
            received,
            sent,
            _overlaps(after[index], peers.rank, before[index]),
            _overlaps(before[index], peers.rank, after[index]),
            group=peers.group_for(nothing.device),
        )


def _overlaps(cuts: list[int], rank: int, other_cuts: list[int]) -> list[int]:
    """How much of the rank's range under `cuts` falls to each rank under `other_cuts`."""
    return [max(0, min(cuts[rank + 1], high) - max(cuts[rank], low)) for low, high in pairwise(other_cuts)]
