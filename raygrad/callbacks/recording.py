"""One fit's measuring: what is taken at which point of a step.

    start_batch -> (start_backward -> end_backward)... -> start_step -> the optimizer's step -> end_batch

Under manual optimization a batch may hold several steps, and LBFGS reaches start_step many times within one.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from raygrad import lightning_private
from raygrad.callbacks.followed import Followed
from raygrad.callbacks.session import Session
from raygrad.callbacks.terrain import Terrain
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.probes import transfer
from raygrad.probes.accumulation import Accumulation, Pass, own_is_mixed
from raygrad.probes.batches import count_samples
from raygrad.probes.draft import Draft
from raygrad.probes.gradients import GradientProbe
from raygrad.probes.interval import Interval
from raygrad.probes.shares import Shares
from raygrad.probes.stopwatch import Stopwatch
from raygrad.probes.tap import Tap
from raygrad.probes.transfer import Measurement
from raygrad.probes.weights import WeightProbe
from raygrad.stats.local import local
from raygrad.stats.step import COMPUTE, DATA, UPDATE, WAIT


@dataclass(frozen=True)
class GradientOptions:
    histogram_interval: int | None
    sample_ids: Callable[[Any], Any] | None
    batch_size: int | None


@dataclass(frozen=True)
class WeightOptions:
    update_interval: int | None
    histogram_interval: int | None


class Recording:
    def __init__(
        self,
        trainer: Trainer,
        session: Session,
        gradients: GradientOptions | None,
        weights: WeightOptions | None,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._trainer, self._session, self._options, self._on_error = trainer, session, gradients, on_error
        self._note = session.announcer.note
        self._automatic = trainer.lightning_module.automatic_optimization
        self._parameters = parameters = list(session.parameters.values())
        self._terrain = terrain = Terrain(trainer, parameters, session.frozen_at_start)
        self.stopwatch = Stopwatch(trainer.strategy.root_device)
        self._tap = Tap(self._own_gradients_done, on_error)
        self._tap.measures = bool(gradients) and terrain.has_own
        self._gradients = self._weights = None
        if terrain.has_tensors:
            every = partial(Interval, optimizers=len(trainer.optimizers))
            replaceable = () if self._automatic else parameters
            shares = Shares(parameters, trainer.global_rank, trainer.world_size)
            self._gradients = gradients and GradientProbe(shares, every(gradients.histogram_interval), replaceable)
            self._weights = weights and WeightProbe(
                shares, every(weights.update_interval), every(weights.histogram_interval)
            )
            if gradients and not terrain.has_own:
                self._note("raygrad records no rank's own gradient: under tensor parallelism there is none.")
        else:
            name = type(trainer.strategy).__name__
            self._note(f"raygrad records losses and times only: {name} hides the weights and gradients.")
        self._followed: dict[int, Followed] = {}
        self._accumulations: dict[int, Accumulation] = defaultdict(Accumulation)
        self._batch: tuple[int, float, Any] = (0, math.nan, None)  # its index, size and sample ids
        self._pass: Pass | None = None
        self._draft: Draft | None = None
        self._measure_clipped = False
        session.configure(unreplicated=[name for name, one in session.parameters.items() if terrain.may_differ(one)])
        self._untime = lightning_private.around_batch_broadcast(
            trainer, partial(self.stopwatch.lap, UPDATE), partial(self.stopwatch.lap, WAIT)
        )

    @property
    def draft(self) -> Draft | None:
        """Of the step that is being taken."""
        return self._draft

    def detach(self) -> None:
        self._untime()
        self._tap.detach()
        for followed in self._followed.values():
            followed.unhook()

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        self.stopwatch.lap(DATA)
        self._follow_optimizers()
        size = (self._options and self._options.batch_size) or count_samples(batch)
        self._batch = batch_idx, size, self._sample_ids(batch)

    def _sample_ids(self, batch: Any) -> Any:
        try:
            ids = self._options.sample_ids(batch) if self._options and self._options.sample_ids else None
        except Exception as error:
            self._note(f"The sample_ids function raised {type(error).__name__}, so some alerts may lack ids.")
            return None
        return transfer.to_host(ids) if isinstance(ids, Tensor) else ids

    def start_backward(self, loss: Tensor) -> None:
        self._close_finished_step()
        for accumulation in () if self._automatic else self._accumulations.values():
            accumulation.forget_if_zeroed()
        if self._gradients:
            self._gradients.forget()
        self._tap.attach(self._terrain.autograd_leaves())
        self._tap.open(at_once=self._terrain.own_is_fleeting)
        scale = self._terrain.scale()
        is_whole = not isinstance(loss, DTensor) or all(placement.is_replicate() for placement in loss.placements)
        self._pass = Pass(
            *self._batch,
            loss=transfer.to_host(local(loss.mean() if loss.ndim else loss)) if is_whole else None,
            loss_factor=self._trainer.accumulate_grad_batches,
            scale=None if scale is None else transfer.to_host(scale),
            averages=self._terrain.next_backward_averages(),
        )

    def _own_gradients_done(self) -> None:
        self.stopwatch.lap(COMPUTE)
        self._session.enter("gradient exchange", self._trainer)

    def end_backward(self, failed_module: str | None) -> None:
        if self._pass is None:
            return
        backward, self._pass = self._pass, None
        order, records = self._tap.close()
        self.stopwatch.lap(WAIT if order else COMPUTE)
        backward.order, backward.failed_module = order, failed_module
        backward.own = None if records is None else Measurement(order, records, backward.scale)
        for index, followed in self._followed.items():
            reached = next((self._parameters[one] for one in order if followed.members[one]), None)
            if reached is not None or not order:
                self._accumulations[index].add(backward, reached)
        more_to_come = self._automatic and lightning_private.is_accumulating(self._trainer)
        if self._gradients and self._terrain.averages_in_grad and not more_to_come and self._draft is None:
            own = backward.own if self._terrain.own_is_averaged else None
            self._gradients.measure(self._trainer.global_step, self._terrain.scale(), own)

    def start_step(self, optimizer: Optimizer) -> None:
        trainer = self._trainer
        self._close_finished_step()
        self._follow_optimizers()
        index = next((index for index, one in self._followed.items() if one.optimizer is optimizer), None)
        if index is None or not optimizer.param_groups:
            return
        passes = self._accumulations[index].take()
        if self._draft:  # the closure again; the step's gradient is that of its first call
            return
        if not self._terrain.averages_in_grad:
            self.stopwatch.lap(WAIT)
        lr, log_step = optimizer.param_groups[0].get("lr"), lightning_private.logger_step(trainer)
        log_interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_logged = log_interval and (log_step + 1) % log_interval == 0
        self._draft = draft = Draft(
            trainer.global_step,
            index,
            trainer.current_epoch,
            self._batch[0],
            trainer.global_rank,
            transfer.to_host(lr) if isinstance(lr, Tensor) else math.nan if lr is None else lr,
            self._followed[index].members,
            log_step if is_logged else None,
            passes,
        )
        if self._gradients:
            self._take_gradients(self._gradients, draft, self._followed[index])
        if self._weights and not self._weights.before_step(draft):
            self._note("raygrad leaves out the update ratio while the GPU has no room for a copy of the weights.")

    def _take_gradients(self, probe: GradientProbe, draft: Draft, followed: Followed) -> None:
        terrain, optimizer = self._terrain, followed.optimizer
        unannounced, self._tap.saw_unannounced = self._tap.saw_unannounced, False
        draft.watches_gradients, draft.alone = True, self._trainer.world_size == 1
        draft.own_is_known = terrain.has_own and not unannounced
        if not draft.alone and terrain.has_own and (unannounced or own_is_mixed(draft.passes)):
            self._note(
                "raygrad records no rank's own gradient for a step in which the ranks average more than one backward "
                "pass, or run one without manual_backward."
            )
        self._measure_clipped = False
        if isinstance(optimizer, ShardedOptimizer) and not terrain.averages_in_grad:
            probe.fill_from_pieces(draft, followed.indices, optimizer)
            return
        if reason := terrain.why_not_averaged(not draft.passes or draft.passes[-1].averages):
            self._note(f"raygrad records no averaged gradient where there is none: {reason}.")
            return
        if unannounced or not draft.passes or not probe.is_current(followed.members):
            probe.measure(draft.step, terrain.scale(optimizer))
        probe.fill(draft)
        if draft.gradient is None:
            self._note("raygrad records no gradients that are laid out over the ranks otherwise than their weights.")
        if terrain.clips_by_norm_alone and None not in followed.indices:
            draft.clip_limit = terrain.clip_limit
        else:
            self._measure_clipped = bool(terrain.clip_limit or terrain.code_may_clip)

    @torch.compiler.disable
    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lightning clips just before `step`, or else at the end of the closure that it passes in."""
        closure = kwargs.get("closure")

        if closure is None and self._draft is None:
            self._note("raygrad sees no step that bypasses Lightning: step the optimizer from self.optimizers().")
            self.stopwatch.take()

        def then_measure() -> Any:
            loss = closure() if closure else None
            self._take_clipped(optimizer)
            return loss

        return (args, kwargs | {"closure": then_measure}) if closure else then_measure()

    @torch.compiler.disable
    def _take_clipped(self, optimizer: Optimizer) -> None:
        if self._measure_clipped and self._draft and self._gradients:
            self._measure_clipped = False
            try:
                self._gradients.fill_clipped(self._draft, self._terrain.scale(optimizer))
            except Exception as error:
                self._on_error(error)

    @torch.compiler.disable
    def _after_update(self, *_: object) -> None:
        self.stopwatch.lap(UPDATE)

    def end_batch(self) -> None:
        self._close_step()
        if not self._automatic:
            self.stopwatch.lap(UPDATE)

    def abandon_step(self) -> None:
        """An exception is ending the run, and the gradients of this step may well say why."""
        if draft := self._draft:
            self._send(draft)

    def _close_finished_step(self) -> None:
        if self._draft and self._draft.step != self._trainer.global_step:
            self._close_step()

    def _close_step(self) -> None:
        if (draft := self._draft) is None:
            return
        optimizer = self._followed[draft.optimizer].optimizer
        if isinstance(optimizer, ShardedOptimizer) and optimizer.clipped_norm is not None:
            draft.clipped_norm = transfer.to_host(optimizer.clipped_norm)
        if self._weights:
            self._weights.after_step(draft)
        if self._automatic:
            self.stopwatch.lap(UPDATE)
        self._send(draft)

    def _send(self, draft: Draft) -> None:
        self._draft = None
        draft.laps, draft.done = self.stopwatch.take(), transfer.mark(self._trainer.strategy.root_device)
        self._session.send(draft.step, draft)

    def _follow_optimizers(self) -> None:
        for index, optimizer in enumerate(self._trainer.optimizers):
            if known := self._followed.get(index):
                if known.is_still(optimizer):
                    continue
                known.unhook()
            indices = self._terrain.indices_of(optimizer)
            if None in indices:
                self._note("raygrad's figures leave out parameters that the module did not have when fit began.")
            after = None if self._automatic else self._after_update
            self._followed[index] = Followed.of(optimizer, indices, len(self._parameters), self._before_update, after)
