"""Collecting a step's evidence from a Trainer, and having the ranks' non-finite shares left out on the way."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from raygrad import torch_private
from raygrad.callbacks.terrain import Terrain
from raygrad.guard import ddp_hook, evidence
from raygrad.guard.baseline import Limits
from raygrad.guard.evidence import Evidence, Figure
from raygrad.guard.gate import gradients_of
from raygrad.guard.verdict import Verdict
from raygrad.optim.screen import Screen, may_be_set
from raygrad.optim.shardable import parameters_in
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.probes.accumulation import own_is_mixed
from raygrad.probes.draft import Draft

_MOST_PASSES = 4096


class Inquiry:
    def __init__(self, trainer: Trainer, terrain: Terrain, clips: bool) -> None:
        self._trainer, self._terrain, self._clips = trainer, terrain, clips
        self._screen = Screen()
        self._parameters = list(trainer.lightning_module.parameters())
        self._seen_model: object = None
        self._screens_ddp = False
        self._losses: deque[Tensor] = deque(maxlen=_MOST_PASSES)
        self._losses_are_judged = False  # another optimizer's step may yet share them
        self._unclipped: Figure = 0.0
        self._scale: Tensor | None = None
        # Under a scaler every rank must see an overflow, or its scale would not come down.
        self._may_drop = trainer.world_size > 1 and not terrain.has_scaler

    def start_backward(self, loss: Tensor) -> None:
        if self._losses_are_judged:
            self.forget_losses()
        self._losses.append((loss.full_tensor() if isinstance(loss, DTensor) else loss).detach().float().mean())
        # Only now, so that a user's own hook comes first. ShardedStrategy may build its DDP late.
        if (ddp := self._terrain.ddp) is not self._seen_model:
            self._seen_model = ddp
            if ddp and self._may_drop and self._terrain.replicas_are_equal and torch_private.takes_bucket_hook(ddp):
                ddp_hook.screen_buckets(ddp, self._screen)
                self._screens_ddp = True

    def forget_losses(self) -> bool:
        """Whether there were any."""
        had_any, self._losses_are_judged = bool(self._losses), False
        self._losses.clear()
        return had_any

    def clear_leftovers(self, skipped: Tensor) -> None:
        """A NaN that stayed in a gradient which the next step does not zero would spoil that step's buckets too."""
        if self._screens_ddp and may_be_set(skipped):
            optimizers = self._trainer.optimizers
            zeroed = set(parameters_in(optimizers[0].param_groups)) if len(optimizers) == 1 else set()
            for parameter in self._parameters:
                if parameter not in zeroed and parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad.masked_fill_(skipped.bool(), 0)

    @contextlib.contextmanager
    def screening(self, optimizer: Optimizer) -> Iterator[None]:
        """Around a step's closure, for an optimizer that averages the gradients itself."""
        exchange = self._own_exchange(optimizer) if self._may_drop else None
        if exchange:
            exchange.screen = self._screen
        try:
            yield
        finally:
            if exchange:
                exchange.screen = None

    def measure_unclipped(self, optimizer: Optimizer, draft: Draft | None) -> None:
        """Before Lightning clips. `draft` has the monitor's figures of this step, unless it has failed."""
        scale = self._terrain.scale()
        self._scale = None if scale is None else scale.clone()  # the scaler may change it before the verdict
        if exchange := self._own_exchange(optimizer):
            self._unclipped = evidence.squares_in(exchange.current.records)
        elif draft and draft.gradient and None not in self._terrain.indices_of(optimizer):
            squares = evidence.squares_of_members(draft.gradient, draft.members)
            self._unclipped = _unscaled(squares, scale if draft.gradient.is_scaled else None)
        else:
            self._unclipped = self._measure(optimizer)

    def verdict(self, optimizer: Optimizer, draft: Draft | None, limits: Limits) -> Verdict:
        """A collective."""
        trainer, scale = self._trainer, self._scale
        now, clip_limit = self._after_clipping(optimizer)
        passes = draft.passes if draft else []
        samples = sum(backward.samples for backward in passes)
        own: Figure = 0.0
        if draft and draft.own_is_known and not draft.alone and passes and passes[-1].own and not own_is_mixed(passes):
            own = evidence.squares_of_members(passes[-1].own, draft.members)
        losses, self._losses_are_judged = self._losses, True
        # Lightning has divided each by the number of batches that it accumulates.
        loss = sum(losses) * (trainer.accumulate_grad_batches / len(losses)) if losses else 0.0
        loss = loss if scale is None else loss / scale.reshape(())
        samples = 0 if math.isnan(samples) else samples
        found = Evidence(self._unclipped, now, samples, len(losses), own, loss, self._screen.take_count())
        self._unclipped = 0.0
        pool = found.pooled(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        return Verdict(pool, trainer.global_rank, limits, self._clips, clip_limit, scale)

    def _after_clipping(self, optimizer: Optimizer) -> tuple[Figure, Tensor | float]:
        """This rank's share of the squares, and a norm to which they are yet to be cut."""
        terrain = self._terrain
        if exchange := self._own_exchange(optimizer):
            return self._unclipped, math.inf if exchange.current.clipped_norm is None else exchange.current.clipped_norm
        if terrain.code_may_clip or (self._clips and terrain.clip_limit and not terrain.clips_by_norm_alone):
            return self._measure(optimizer), math.inf
        return self._unclipped, terrain.clip_limit or math.inf

    def _measure(self, optimizer: Optimizer) -> Figure:
        squares = evidence.share_of_squares(gradients_of(optimizer), self._trainer.world_size)
        return _unscaled(squares, self._terrain.scale(optimizer))

    def _own_exchange(self, optimizer: Optimizer) -> Any:
        scatters = isinstance(optimizer, ShardedOptimizer) and not self._terrain.averages_in_grad
        return optimizer.exchange if scatters else None  # type: ignore[attr-defined]


def _unscaled(squares: Figure, scale: Tensor | None) -> Figure:
    return squares if scale is None else squares / scale.double().reshape(()).square()
