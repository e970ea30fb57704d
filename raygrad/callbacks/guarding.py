"""One fit under SpikeGuard.

    start_batch -> backward... -> the optimizer's step: read the last verdict, take this one, obey it -> end_batch

A verdict is read a step late, while the device is busy with the next backward pass, so the device never idles for it.
A rollback or a stop that it calls for comes at the end of that later step.
"""

import copy
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from raygrad.callbacks import launched
from raygrad.callbacks.guard_batches import BatchKeeper
from raygrad.callbacks.guard_inquiry import Inquiry
from raygrad.callbacks.recorder import Recorder
from raygrad.callbacks.session import Session
from raygrad.callbacks.terrain import Terrain
from raygrad.errors import TrainingStopped
from raygrad.guard import actions
from raygrad.guard.buffers import Buffers
from raygrad.guard.gate import Gate
from raygrad.guard.ledger import Ledger
from raygrad.guard.rollback import Rollback
from raygrad.guard.verdict import Verdict
from raygrad.lightning_private import Detour
from raygrad.log import logger
from raygrad.migration.registry import rule_of
from raygrad.optim.shardable import parameters_in
from raygrad.probes import transfer
from raygrad.stats.step import Action

_MOST_SAVING_RANKS = 8


@dataclass(frozen=True)
class GuardOptions:
    clips: bool
    threshold: float
    rollback: int | None
    max_rollbacks: int
    save_batches: bool


@dataclass
class _Case:
    """A step whose verdict is yet to be read."""

    step: int
    verdict: Verdict
    drops_before: dict[int, int]
    has_lasted: bool  # if it is a spike
    batches: list[dict[str, Any]]
    is_reported: bool  # with the monitor's figures
    is_undone: bool = False  # by a rollback

    def actions(self) -> list[Action]:
        return actions.of_step(self.verdict.outcome(), self.drops_before, self.has_lasted)


class Guarding:
    def __init__(self, trainer: Trainer, options: GuardOptions, ledger: Ledger, folder: Path | None) -> None:
        self._trainer, self._options, self._ledger, self._folder = trainer, options, ledger, folder
        self._session, self._recorder = session, _ = Session.of(trainer), Recorder.added_to(trainer)
        module, strategy = trainer.lightning_module, trainer.strategy
        self._terrain = terrain = Terrain(trainer, list(session.parameters.values()), session.frozen_at_start)
        self.inquiry = Inquiry(trainer, terrain, options.clips)
        self._buffers = Buffers(module)
        ledger.shares_statistics = any(getattr(layer, "track_running_stats", False) for layer in module.modules())
        self._rollback = Rollback(module, options.rollback) if options.rollback else None
        self._batches = BatchKeeper(trainer.global_rank, strategy.root_device) if options.save_batches else None
        self._unread: dict[int, _Case] = {}  # by optimizer
        self._of_this_batch: list[Verdict] = []
        self._begins_step = True
        self._due: Action | None = None
        self._announced: Action | None = None
        self._replaced = vars(strategy).get("optimizer_step")
        vars(strategy)["optimizer_step"] = Detour(self._optimizer_step, strategy.optimizer_step)

    def detach(self) -> None:
        attributes = vars(self._trainer.strategy)
        del attributes["optimizer_step"]
        attributes.update({"optimizer_step": self._replaced} if self._replaced else {})

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        if self._begins_step:
            self._buffers.save()
        if self._batches:
            if self._begins_step:
                self._batches.of_this_step = []
            self._batches.keep(batch, batch_idx, self._trainer.current_epoch)
        self._begins_step = False

    @torch.compiler.disable(recursive=False)
    def _optimizer_step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if optimizer not in self._trainer.optimizers or not optimizer.param_groups:
            return step(optimizer, *args, **kwargs)
        gate = Gate(optimizer, functools.partial(self._judge, optimizer))
        with self.inquiry.screening(optimizer), gate.closed_around_step():
            result = step(optimizer, *args, **kwargs)
        self._of_this_batch[-1].spare(self._terrain.scale())
        return result

    def start_step(self, optimizer: Optimizer) -> None:
        self.inquiry.measure_unclipped(optimizer, self._recorder.draft)

    def _judge(self, optimizer: Optimizer) -> Verdict:
        trainer, draft = self._trainer, self._recorder.draft
        self._read(index := trainer.optimizers.index(optimizer))
        account = self._ledger.account(index, self._setting(optimizer))
        verdict = self.inquiry.verdict(optimizer, draft, account.baseline.limits(self._options.threshold))
        batches = self._batches.of_this_step if self._batches else []
        has_lasted = account.spikes + 1 >= self._ledger.patience
        case = _Case(trainer.global_step, verdict, account.drops, has_lasted, batches, bool(draft))
        self._unread[index] = case
        self._of_this_batch.append(verdict)
        due, self._due = [self._due] if self._due and not self._announced else [], None
        self._announced = due[0] if due else self._announced
        if draft:
            draft.actions = lambda: case.actions() + due
            if verdict.norm_after is not None:
                draft.clipped_norm = transfer.to_host(verdict.norm_after)
        self._say_unless(bool(draft), due, trainer.global_step)
        return verdict

    def _setting(self, optimizer: Optimizer) -> str:
        kind = rule_of(optimizer).__name__
        trained = sum(parameter.requires_grad for parameter in parameters_in(optimizer.param_groups))
        return (
            f"{kind}, {trained} tensors, {self._trainer.world_size} x {self._trainer.accumulate_grad_batches} batches"
        )

    def ledger_now(self) -> Ledger:
        """A copy with the unread verdicts entered. One rank alone may ask, so the real one must not move on."""
        ledger = copy.deepcopy(self._ledger)
        for index, case in self._unread.items():
            ledger.enter(index, case.verdict.outcome(), case.is_undone)
        return ledger

    def finish(self) -> None:
        for index in list(self._unread):
            self._read(index)

    def _read(self, index: int) -> None:
        if (case := self._unread.pop(index, None)) is None:
            return
        outcome, rank = case.verdict.outcome(), self._trainer.global_rank
        if outcome.kinds:
            self._say_unless(case.is_reported, case.actions(), case.step)
            at_fault = outcome.culprits if outcome.is_bad else outcome.dropped
            if self._batches and self._folder and rank in at_fault[:_MOST_SAVING_RANKS]:
                self._batches.save(case.batches, case.step, self._folder)
        self._due = self._ledger.enter(index, outcome, case.is_undone) or self._due
        if (rollback := self._rollback) and outcome.has_loss and not case.is_undone:
            reason = rollback.judge(index, outcome.least_loss, not outcome.is_bad)
            if reason and not self._due:
                self._due = actions.rollback(reason, rollback.good_step)
                if rollback.in_a_row >= self._options.max_rollbacks:
                    self._due = actions.stop_for_rollbacks(reason, rollback.in_a_row, rollback.good_step)

    def _say_unless(self, is_reported: bool, done: list[Action], step: int) -> None:
        if self._trainer.is_global_zero and (not is_reported or not self._folder or self._session.announcer.warned):
            for action in done:
                logger.warning("%s", actions.in_words(action, step))

    def end_batch(self) -> None:
        verdicts, self._of_this_batch = self._of_this_batch, []
        if not verdicts:
            return
        self._begins_step = True
        # Lightning also steps after batches with no backward pass, as when SWA takes batch norm's statistics anew.
        if self.inquiry.forget_losses() or not self._trainer.lightning_module.automatic_optimization:
            self._buffers.restore_if(functools.reduce(operator.or_, (verdict.is_spoilt for verdict in verdicts)))
        self.inquiry.clear_leftovers(functools.reduce(operator.add, (verdict.skip for verdict in verdicts)))
        action, self._announced = self._announced, None
        if rollback := self._rollback:
            rollback.keep_up(self._trainer.global_step, self._trainer.optimizers)
            if action and (action.kind == "rollback" or rollback.is_called_for):
                self._go_back(rollback)
        if action:
            self._ledger.counts[action.kind] += 1
            if action.kind == "stopped":
                self._stop(action)

    def _go_back(self, rollback: Rollback) -> None:
        rollback.go_back(self._trainer.optimizers)
        for case in self._unread.values():
            case.is_undone = True
        for account in self._ledger.accounts.values():
            account.skips = account.spikes = 0

    def _stop(self, action: Action) -> None:
        trainer = self._trainer
        self.finish()
        for account in self._ledger.accounts.values():
            account.start_over()  # or a resumed run would stop again, even if the new level is as it should be
        if (path := launched.save_now(trainer)) is None:
            path = f"{self._folder or trainer.default_root_dir}/stopped-at-step-{trainer.global_step}.ckpt"
            trainer.save_checkpoint(path)
        where = "" if action.rank is None else f" The fault is on rank {action.rank}."
        message = f"SpikeGuard stopped training at step {trainer.global_step}. {action.detail}{where} Saved: {path}"
        raise TrainingStopped(message, path)
