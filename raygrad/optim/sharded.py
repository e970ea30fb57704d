"""Runs a torch optimizer on this rank's pieces of the parameters."""

import copy
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from raygrad import torch_private
from raygrad.errors import ConfigurationError
from raygrad.optim import scaling, shard_files, shardable, state_dicts, update
from raygrad.optim.exchange import Exchange, check_gradient_dtype
from raygrad.optim.gradients import Gradients, Part
from raygrad.optim.peers import Peers, peers_in, place_in
from raygrad.optim.piece import Piece
from raygrad.optim.shard import Shard
from raygrad.optim.state_dicts import State


class ShardedOptimizer(Optimizer):
    """`optimizer_class(params, **defaults)`, with each rank holding and updating 1/W of the state.

    `param_groups` hold the whole parameters, and `state[parameter]` the state of this rank's piece of one. Every rank
    must call `step` and `state_dict`; building and loading are local. The weights are whole when `step` returns.

    Args:
        max_grad_norm: Clip the averaged gradient to this norm, as `clip_grad_norm_` would.
        process_group: The ranks that hold copies of the parameters; by default all, or this process alone.
        average_gradients: Whether `step` averages the gradients. By default it does unless they arrive averaged.
        gradient_dtype: torch.bfloat16 halves the bytes of the gradients that this optimizer sends.

    Attributes:
        timeout: Seconds for which `state_dict` waits for the other ranks before it raises CollectiveError.
        clipped_norm: After a step that clipped, the norm of the whole gradient that it applied.
        veto: A float32 flag on the device, the same on all ranks. While it is 1, a step changes nothing.
        measure_steps: Set this to have a fused GPU step fill `step_records`.
        step_records: float64 [2, parameters, record.WIDTH]: this rank's pieces of the new weights and of their change.
    """

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[Optimizer],
        *,
        max_grad_norm: float | None = None,
        process_group: ProcessGroup | None = None,
        average_gradients: bool | None = None,
        gradient_dtype: torch.dtype | None = None,
        **defaults: Any,
    ) -> None:
        self.set_up(optimizer_class, defaults, max_grad_norm, process_group, average_gradients, gradient_dtype)
        super().__init__(params, self._inner.defaults)
        shardable.check(self.param_groups)

    def set_up(
        self,
        optimizer_class: type[Optimizer],
        defaults: dict[str, Any],
        max_grad_norm: float | None = None,
        process_group: ProcessGroup | None = None,
        average_gradients: bool | None = None,
        gradient_dtype: torch.dtype | None = None,
    ) -> None:
        """All that this class adds to a torch optimizer's attributes."""
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ConfigurationError(f"max_grad_norm={max_grad_norm} cannot work: give a number above 0, or None.")
        check_gradient_dtype(gradient_dtype)
        self.optimizer_class = optimizer_class
        self.max_grad_norm, self.process_group = max_grad_norm, process_group
        # A call from one rank alone is nearly always rank 0's, and a rank that is merely late nearly always rank 0 too.
        self.timeout: float = getattr(self, "timeout", 60.0 if place_in(None)[0] == 0 else 1800.0)
        self.clipped_norm: Tensor | None = None
        self.veto: Tensor | None = None
        self.measure_steps = False
        self.step_records: Tensor | None = None
        # Lightning calls our methods on a proxy, where an assignment would be lost: outside `step`, only the
        # contents of these change.
        self.shard = Shard(shardable.rule_for(optimizer_class))
        self.exchange = Exchange(self.shard, average_gradients, gradient_dtype)
        self._inner = optimizer_class([{"params": []}], **defaults)
        self._consolidated: list[State] = []
        self._pickled: list[State] = []
        scaling.silence_scaler_warning()

    @property
    def rank(self) -> int:
        return place_in(self.process_group)[0]

    @property
    def world_size(self) -> int:
        return place_in(self.process_group)[1]

    @property
    def peers(self) -> Peers | None:
        return peers_in(self.process_group) if self.world_size > 1 else None

    @property
    def pieces(self) -> list[Piece]:
        """This rank's, in the order of `param_groups`, with any outside edits of the weights taken in."""
        self.follow()
        for segment in self.shard.segments:
            segment.pull()
        for piece in self.shard.pieces.values():
            piece.refresh_master()
        return list(self.shard.pieces.values())

    def follow(self) -> None:
        self.shard.follow(self.param_groups, *place_in(self.process_group))

    def set_state(self, piece: Piece, state: State) -> None:
        """Replace a piece's state. Entries are in torch's layout, shaped like `piece.tensor` where per-element."""
        self.state[piece.parameter] = dict(state)

    @torch_private.tracked_for_schedulers
    @torch.compiler.disable(recursive=False)
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: torch.amp.GradScaler | None = None) -> Any:
        torch_private.note_step(self)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._take_step(grad_scaler)
        return loss

    @torch.compiler.disable
    @torch.no_grad()
    def _take_step(self, scaler: torch.amp.GradScaler | None) -> None:
        self._consolidated.clear()
        self._pickled.clear()
        gradients = self.exchange.current
        if gradients is None or gradients.is_spent:
            gradients = self.collect_gradients()
        gradients.is_spent = True
        scaling.heed_scaler(self, gradients, scaler)
        if self.veto is not None:
            veto = self.veto.to(gradients.device)
            gradients.skip = veto if gradients.skip is None else gradients.skip.maximum(veto)
        if self.max_grad_norm is not None:
            gradients.clip_by_norm(self.max_grad_norm)
        self.clipped_norm, self.step_records = gradients.clipped_norm, None
        if not self._begin_update(gradients):
            return
        for part in self.exchange.gathering_each(gradients.parts, self.peers):
            self._update(part, gradients)
        self._end_update()

        stepped = list(itertools.compress(self.shard.parameters, gradients.used.tolist()))
        torch.autograd.graph.increment_version(stepped)
        if len(self.state) < len(stepped):
            # An empty entry where this rank has no piece, so that `if optimizer.state:` is the same on all.
            for parameter in stepped:
                self.state.setdefault(parameter, {})

    @property
    def unscales_in_step(self) -> bool:
        """Whether a scaler is to call `step` whatever this rank's gradients are, which matters if they may differ.

        That also makes Lightning refuse to clip, so under DDP it follows `fused`, as in torch.
        """
        exchange = self.exchange
        if exchange.current is not None or self.defaults.get("fused"):
            return True
        if self.world_size == 1 or exchange.average is False or not exchange.may_have_scaler:
            return False
        trained = [each for each in shardable.parameters_in(self.param_groups) if each.requires_grad]
        return bool(exchange.detector.verdict) or not all(exchange.detector.wrapped(trained))

    _step_supports_amp_scaling = unscales_in_step  # the name that GradScaler and Lightning look for

    def _begin_update(self, gradients: Gradients) -> bool:
        """False skips the step."""
        return gradients.skip is None or not gradients.skip.item()

    def _end_update(self) -> None:
        pass

    def _update(self, part: Part, gradients: Gradients) -> None:
        update.by_class(self, self._inner, part, gradients.divisor)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.exchange.current = None
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def collect_gradients(self) -> Gradients:
        """This rank's pieces of the average of the ranks' `.grad`. A collective."""
        self.follow()
        return self.exchange.collect(self.peers)

    def before_backward(self, timeout: timedelta | None = None) -> None:
        """Send gradients during the coming backward pass, the last before a step. `after_backward` must follow."""
        self.exchange.current = None
        self.follow()
        if peers := self.peers:
            if any(segment.device.type != "cpu" for segment in self.shard.segments):
                peers.isolate(timeout)
            self.exchange.listen(peers)

    @torch.no_grad()
    def after_backward(self, scaler: torch.amp.GradScaler | None = None) -> None:
        """Finish the exchange. The next step uses its result, whatever becomes of `.grad`."""
        gradients = self.exchange.current = self.collect_gradients()
        if scaler is not None and (scale := torch_private.loss_scale(scaler)) is not None:
            gradients.unscale(scale)

    def gradient_pieces(self) -> list[Tensor | None] | None:
        """For each parameter, this rank's piece of the averaged, unscaled gradient, unclipped until the step.

        None unless `after_backward` has run, as it does under ShardedStrategy where `.grad` is the rank's own.
        """
        return None if self.exchange.current is None else self.exchange.current.by_parameter()

    def gradient_records(self) -> Tensor | None:
        """float64 [parameters, record.WIDTH], of `gradient_pieces`. Clipping uses the same pass."""
        return None if self.exchange.current is None else self.exchange.current.records

    def state_dict(self) -> State:
        """torch.optim's layout, whole, in host memory. Every rank must call this, unless it was just consolidated."""
        for hook in torch_private.hooks_of(self, "state_dict_pre"):
            hook(self)
        whole = self._consolidated.pop() if self._consolidated else state_dicts.gather(self, to=None)
        result = whole | {"param_groups": state_dicts.pack_groups(self.param_groups)}
        for hook in torch_private.hooks_of(self, "state_dict_post"):
            result = hook(self, result) or result
        return result

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Call on every rank. Rank `to` can then call `state_dict` once on its own, until the next step or load."""
        self._consolidated.clear()
        whole = state_dicts.gather(self, to)
        if self.rank == to:
            self._consolidated.append(whole)

    def load_state_dict(self, state_dict: State) -> None:
        """Take this rank's pieces from a whole state dict, saved by torch's optimizer or at any world size."""
        state_dict = state_dict.copy()
        for hook in torch_private.hooks_of(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        state_dicts.scatter(self, state_dict)
        for hook in torch_private.hooks_of(self, "load_state_dict_post"):
            hook(self)

    def sharded_state_dict(self) -> State:
        """For `torch.distributed.checkpoint.save`, so that each rank writes its own shard. Call it on every rank."""
        return shard_files.for_saving(self)

    def load_sharded(self, checkpoint_id: Any = None, key: str = "optimizer", storage_reader: Any = None) -> None:
        """Read this rank's shard from what was saved, at any world size, as `{key: sharded_state_dict()}`."""
        shard_files.load(self, key, {"checkpoint_id": checkpoint_id, "storage_reader": storage_reader})

    def local_state_dict(self) -> State:
        """A host copy of this rank's shard, for `load_local_state_dict` on the same rank. Not a collective."""
        return state_dicts.snapshot(self)

    def load_local_state_dict(self, state_dict: State) -> None:
        state_dicts.restore(self, state_dict)

    def reset(self, groups: list[State], rounds: list[list[int]]) -> None:
        """Drop all state, take the options of saved `groups`, and lay the parameters out in the saved `rounds`."""
        # torch's classes fill in the options that older versions did not save.
        self._inner.__setstate__({"param_groups": [group | {"params": []} for group in groups]})
        for group, saved in zip(self.param_groups, self._inner.param_groups, strict=True):
            kept = {key: group[key] for key in self.shard.rule.listed if key in group}
            options = kept | saved | {"params": group["params"]}
            group.clear()
            group.update(options)
        self._consolidated.clear()
        self.exchange.current = None
        self.state.clear()
        self.shard.clear()
        self.shard.follow(self.param_groups, *place_in(self.process_group), rounds)

    def __getstate__(self) -> State:
        if self.world_size > 1 and self.state:
            warnings.warn(
                "Pickling a sharded optimizer keeps only this rank's shard. Save its state_dict().", stacklevel=2
            )
        # multiprocessing sends a tensor's shared memory only after pickling, so the copy must last until the next step.
        self._pickled[:] = [self._own_state()]
        return self._pickled[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedOptimizer":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._own_state(), memo))
        return twin

    def _own_state(self) -> State:
        exchange = self.exchange
        settings = (self.max_grad_norm, self.process_group, exchange.average, exchange.wire_dtype)
        own = {"optimizer_class": self.optimizer_class, "settings": settings, "shard": self.local_state_dict()}
        return own | {"defaults": self.defaults, "param_groups": self.param_groups}

    def __setstate__(self, state: State) -> None:
        super().__setstate__({key: state[key] for key in ("defaults", "param_groups")} | {"state": defaultdict(dict)})
        optimizer_class = state["optimizer_class"]
        self.set_up(optimizer_class, shardable.arguments_of(optimizer_class, self.defaults), *state["settings"])
        self.load_local_state_dict(state["shard"])
