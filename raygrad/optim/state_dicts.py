"""Between a rank's shard and torch.optim's state dict."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from raygrad.errors import ConfigurationError
from raygrad.optim.peers import STATE_TAG, Peers
from raygrad.optim.piece import Piece, flat, real
from raygrad.optim.shardable import label, parameters_in

if TYPE_CHECKING:
    from raygrad.optim.sharded import ShardedOptimizer

State = dict[str, Any]

EXTRAS, VERSION = "raygrad", 1

# Stands beside a piece's state while that is moved. torch's own keys are all names.
MASTER = "raygrad.master"

# The elements that one message carries, and so the most that a rank copies to the host in order to send.
CHUNK = 1 << 22

# Where the parameter is 0-dim too, only the key tells these from per-element state.
_SCALARS = {"step", "mu_product"}


def pack_groups(groups: Sequence[State]) -> list[State]:
    packed, first = [], 0
    for group in groups:
        packed.append(group | {"params": list(range(first, first + len(group["params"])))})
        first += len(group["params"])
    return packed


def local_entries(optimizer: "ShardedOptimizer") -> dict[int, State]:
    """The state of this rank's pieces that have any, and their masters, by parameter. Nothing is copied."""
    # Masters are left as they are: the weights may be swapped out just now, for an average say.
    optimizer.follow()
    entries = {}
    for piece in optimizer.shard.pieces.values():
        entry = optimizer.state.get(piece.parameter, {}) | ({} if piece.master is None else {MASTER: piece.master})
        if entry:
            entries[piece.index] = entry
    return entries


def outline(optimizer: "ShardedOptimizer", entries: dict[int, State], call: str) -> dict[int, State]:
    """All ranks' entries, with a meta tensor in place of each whole tensor that has dimensions. A collective."""
    own = {}
    for index, entry in entries.items():
        piece = optimizer.shard.pieces[index]
        if piece.start == 0:
            own[index] = {key: _outline_of(value, piece) for key, value in entry.items()}
    everyone: list[Any] = [own]
    if peers := optimizer.peers:
        peers.meet(call, optimizer.timeout)
        everyone *= peers.size
        dist.all_gather_object(everyone, own, group=peers.host_group)
    return dict(sorted(item for each in everyone for item in each.items()))


def _outline_of(value: Any, piece: Piece) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.ndim == 0:
        return value.to("cpu", copy=True)
    shape = real(piece.parameter).shape if value.shape == piece.shape else value.shape
    return torch.empty(shape, dtype=value.dtype, device="meta")


def is_placeholder(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def gather(optimizer: "ShardedOptimizer", to: int | None) -> State:
    """All but `param_groups`, on rank `to` or on all. No device memory is needed. A collective."""
    shard, peers, entries = optimizer.shard, optimizer.peers, local_entries(optimizer)
    if to is not None and not 0 <= to < shard.world_size:
        raise ConfigurationError(f"Cannot consolidate to rank {to} of a group of {shard.world_size}.")
    whole = outline(optimizer, entries, "state_dict()" if to is None else "consolidate_state_dict()")
    receives = to in (None, shard.rank)
    cuts = shard.cuts()
    for index, entry in whole.items():
        for key, value in entry.items():
            if is_placeholder(value):
                result = torch.empty_like(value, device="cpu") if receives else None
                own, bounds = entries.get(index, {}).get(key), bounds_of(value, cuts[index])
                _assemble(result, own, value.dtype, bounds, shard.rank, to, peers)
                is_complex = result is not None and shard.parameters[index].is_complex()
                entry[key] = torch.view_as_complex(result) if is_complex else result  # type: ignore[arg-type]
    masters = {index: entry.pop(MASTER) for index, entry in whole.items() if MASTER in entry}
    state = {index: entry for index, entry in whole.items() if entry}
    return {"state": state} | _extras(shard.rounds, masters, len(shard.parameters))


def bounds_of(whole: Tensor, cuts: list[int]) -> list[int]:
    """A tensor of another size than its parameter, as Adafactor has, lies wholly with the one owner."""
    return cuts if whole.numel() == cuts[-1] else [whole.numel() * bool(cut) for cut in cuts]


def _extras(rounds: list[list[int]], masters: dict[int, Any], parameters: int) -> State:
    """The rounds fix the layout, and with it the order in which sums are rounded."""
    if masters or rounds != [list(range(parameters))]:
        return {EXTRAS: {"version": VERSION, "rounds": copy.deepcopy(rounds), "masters": masters}}
    return {}


def _assemble(
    result: Tensor | None,
    own: Any,
    dtype: torch.dtype,
    bounds: list[int],
    rank: int,
    to: int | None,
    peers: Peers | None,
) -> None:
    for owner in range(len(bounds) - 1):
        for start in range(bounds[owner], bounds[owner + 1], CHUNK):
            stop = min(start + CHUNK, bounds[owner + 1])
            if result is None and owner != rank:
                break
            chunk = torch.empty(stop - start, dtype=dtype, device="cpu") if result is None else flat(result)[start:stop]
            if owner == rank:
                chunk.copy_(flat(own)[start - bounds[owner] : stop - bounds[owner]])
            if peers is None or owner == to:
                continue
            if to is None:
                dist.broadcast(chunk, group_src=owner, group=peers.host_group)
            elif owner == rank:
                peers.host_group.send([chunk], to, STATE_TAG).wait()
            else:
                peers.host_group.recv([chunk], owner, STATE_TAG).wait()


def scatter(optimizer: "ShardedOptimizer", saved: State) -> None:
    """Load from a whole state dict, which is checked before anything changes and shares no memory afterwards."""
    groups, more = saved["param_groups"], saved.get(EXTRAS, {})
    check_groups(optimizer, groups, more.get("version", VERSION))
    # Saved parameters may go by number or by name.
    keys = [key for group in groups for key in group["params"]]
    entries = {index: dict(saved["state"][key]) for index, key in enumerate(keys) if saved["state"].get(key)}
    for index, master in more.get("masters", {}).items():
        entries.setdefault(int(index), {})[MASTER] = master
    check_entries(optimizer, entries)

    def cut(piece: Piece, key: str, value: Any) -> Any:
        per_element = isinstance(value, Tensor) and value.shape == piece.parameter.shape and key not in _SCALARS
        return piece.of(value) if per_element else value

    install(optimizer, groups, more.get("rounds", []), entries, cut)


def check_groups(optimizer: "ShardedOptimizer", groups: Sequence[State], version: int) -> None:
    saved, own = ([len(group["params"]) for group in each] for each in (groups, optimizer.param_groups))
    if saved != own:
        raise ConfigurationError(
            f"The state dict has parameter groups of sizes {saved}, and this optimizer of sizes {own}. Build the "
            "optimizer with the groups that it had when it was saved."
        )
    if version > VERSION:
        raise ConfigurationError("The state dict was written by a newer raygrad. Upgrade raygrad to load it.")
    # Options of an implementation, which older versions of torch did not save, say nothing of the algorithm.
    telling = {"betas", "momentum", "alpha", "lr_decay", "beta2_decay", "momentum_decay", "ns_steps", "amsgrad"}
    if missing := [key for group in groups for key in telling & optimizer.defaults.keys() if key not in group]:
        raise ConfigurationError(
            f"The state dict is not one of {optimizer.optimizer_class.__name__}: its groups lack {missing[0]!r}. Load "
            "it into the class that saved it, and change that with raygrad.migrate."
        )


def check_entries(optimizer: "ShardedOptimizer", entries: dict[int, State], as_real: bool = False) -> None:
    parameters = parameters_in(optimizer.param_groups)
    whole = optimizer.shard.rule.whole_parameters(optimizer.param_groups)
    for index, entry in entries.items():
        shape = (real(parameters[index]) if as_real else parameters[index]).shape
        for key, value in entry.items():
            if isinstance(value, Tensor) and key not in _SCALARS and not whole[index] and value.shape != shape:
                raise ConfigurationError(
                    f"The saved {key} of {label(optimizer.param_groups, parameters[index])} has shape "
                    f"{list(value.shape)}, not {list(shape)}. The state dict is of another model or parameter order."
                )


@torch.inference_mode(False)
def install(
    optimizer: "ShardedOptimizer",
    groups: Sequence[State],
    rounds: list[list[int]],
    entries: dict[int, State],
    cut: Callable[[Piece, str, Any], Any],
) -> None:
    """Replace all state by copies of `cut(piece, key, value)`, as torch's loader would cast them."""
    lay_out(optimizer, groups, rounds, entries)
    for index, entry in entries.items():
        optimizer.state.setdefault(optimizer.shard.parameters[index], {})
        if piece := optimizer.shard.pieces.get(index):
            state = {key: cut(piece, key, value) for key, value in entry.items()}
            master = state.pop(MASTER, None)
            if master is not None and piece.master is not None:
                piece.master.copy_(master)
            group = optimizer.param_groups[piece.group]
            optimizer.set_state(piece, {key: _copy_for(piece, group, key, value) for key, value in state.items()})


def lay_out(optimizer: "ShardedOptimizer", groups: Sequence[State], rounds: list[list[int]], entries: Any) -> None:
    """A parameter that has saved state is placed even if it is frozen now."""
    parameters = parameters_in(optimizer.param_groups)
    first = [index for index, parameter in enumerate(parameters) if parameter.requires_grad or index in entries]
    if not rounds:
        rounds = [first]
    elif late := sorted(set(entries).difference(*rounds)):
        rounds = [*rounds, late]
    optimizer.reset(copy.deepcopy(list(groups)), rounds)


def _copy_for(piece: Piece, group: State, key: str, value: Any) -> Any:
    on_device = group.get("fused") or group.get("capturable")
    if key == "step" and not isinstance(value, Tensor):
        value = torch.tensor(float(value))
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if key in _SCALARS:
        return value.detach().to(piece.tensor.device if on_device else "cpu", copy=True)
    return value.detach().to(piece.tensor.device, piece.tensor.dtype, copy=True)


def snapshot(optimizer: "ShardedOptimizer") -> State:
    def on_host(value: Any) -> Any:
        return value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)

    shard, entries = optimizer.shard, local_entries(optimizer)
    state = {index: {key: on_host(value) for key, value in entry.items()} for index, entry in entries.items()}
    elsewhere: dict[int, State] = {index: {} for index, each in enumerate(shard.parameters) if each in optimizer.state}
    return {
        "state": elsewhere | state,
        "param_groups": copy.deepcopy(pack_groups(optimizer.param_groups)),
        "rounds": copy.deepcopy(shard.rounds),
        "place": (shard.rank, shard.world_size),
    }


def restore(optimizer: "ShardedOptimizer", saved: State) -> None:
    check_groups(optimizer, saved["param_groups"], VERSION)
    if tuple(saved["place"]) != (optimizer.rank, optimizer.world_size):
        raise ConfigurationError(
            "This is the shard of rank {} of {}, and fits no other. Use state_dict() to move state between ranks or "
            "world sizes.".format(*saved["place"])
        )
    install(optimizer, saved["param_groups"], saved["rounds"], saved["state"], lambda piece, key, value: value)
