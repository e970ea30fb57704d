"""What becomes of `Trainer.fit` inside `raygrad.launch`: it resumes, saves and stops with no code from the user."""

import functools
import inspect
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
import torch.distributed as dist

from raygrad.callbacks import position
from raygrad.callbacks.either import Callback, holds_whole_model, is_a
from raygrad.callbacks.loops_private import Loops
from raygrad.callbacks.position import Position
from raygrad.callbacks.session import Session
from raygrad.cluster import worker
from raygrad.errors import ConfigurationError
from raygrad.lightning_private import SPAWNING_LAUNCHER
from raygrad.log import logger
from raygrad.migration.mailbox import Mailbox
from raygrad.migration.voting import Voters


@functools.cache
def take_over_fit() -> None:
    """A callback's first hook comes too late to choose the checkpoint, or to keep a strategy from spawning ranks."""
    for package in (lightning.pytorch, pytorch_lightning):
        package.Trainer.fit = _launched(package.Trainer.fit)


def save_now(trainer: Any) -> str | None:
    """Save a checkpoint that the launch can resume from. All ranks call this from `on_train_batch_end`, after a step.

    Returns its path or URL on every rank; None outside `launch`, or if it could not be written.
    """
    ends = next((callback for callback in trainer.callbacks if isinstance(callback, _Ends)), None)
    return ends.keeper.save(at_end=False, is_last=False) if ends else None


def _launched(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if not (me := worker.current()):
            return original(trainer, *args, **kwargs)
        _check_strategy(trainer, me)
        me.outcome.fits += 1
        call = inspect.signature(original).bind(trainer, *args, **kwargs)
        voters = Voters.on_host(me.world_size)
        step, is_over = voters.gather(_look_back(me) if me.rank == 0 else (None, False))[0]
        if step is not None:
            # This launch wrote it, from objects that the user's own code made.
            weights_only = call.arguments.get("weights_only") or False
            call.arguments.update(ckpt_path=_local_checkpoint(me, voters, step), weights_only=weights_only)
            me.outcome.checkpoint = me.storage.checkpoint(step)
        keeper = Keeper(trainer, me, voters, is_over, weights_only=call.arguments.get("weights_only") is not False)
        Session.added_to(trainer).configure(host=me.plan.host, pid=me.plan.pid)
        trainer.callbacks.append(ends := _Ends(keeper))
        try:
            # Lightning's tuners run the loop too, with the Trainer's callbacks put aside.
            with keeper.cleanup, Loops(trainer).heard_by(keeper, is_active=lambda: ends in trainer.callbacks):
                original(*call.args, **call.kwargs)
        finally:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not ends]
        keeper.finish()
        if voters.group is not None:
            dist.destroy_process_group(voters.group)

    return fit


def _check_strategy(trainer: Any, me: worker.Worker) -> None:
    strategy = trainer.strategy
    if not holds_whole_model(strategy):
        trouble = "keeps no whole model on rank 0 for the checkpoints"
    elif is_a(strategy.launcher, SPAWNING_LAUNCHER):
        trouble = "would start ranks of its own"
    elif (trainer.world_size, trainer.global_rank) != (me.world_size, me.rank):
        trouble = f"counts {trainer.world_size} where launch started {me.world_size} ranks"
    elif me.device_index is not None and strategy.root_device != torch.device("cuda", me.device_index):
        trouble = f"would use {strategy.root_device} where launch gave it cuda:{me.device_index}"
    else:
        return
    raise ConfigurationError(
        f"This Trainer's {type(strategy).__name__} cannot work inside raygrad.launch: it {trouble}. "
        "Pass strategy=raygrad.ShardedStrategy() to the Trainer."
    )


def _look_back(me: worker.Worker) -> tuple[int | None, bool]:
    """The step of this fit's newest checkpoint, and whether the next fit had begun after it."""
    _check_owner(me)
    step = me.storage.newest_checkpoint()
    return step, step is not None and me.next_fit_has_begun()


def _check_owner(me: worker.Worker) -> None:
    if not me.plan.storage.is_owned_by(me.plan.id):
        raise ConfigurationError(f"Another launch has taken {me.plan.storage} over. Give each a name of its own.")


def _download(me: worker.Worker) -> Path:
    return Path(tempfile.gettempdir(), f"raygrad-{me.plan.id}-{me.node_rank}.ckpt")


def _local_checkpoint(me: worker.Worker, voters: Voters, step: int) -> str:
    """One rank a node fetches it."""
    if not me.storage.url:
        return me.storage.checkpoint(step)
    if me.local_rank == 0:
        _download(me).touch(0o600)
        me.storage.download_checkpoint(step, _download(me))
    voters.gather(None)
    return str(_download(me))


class Keeper(Position):
    """Saves when it is time. Rank 0's clock and the driver's wish reach all ranks at one batch, by the mailbox."""

    def __init__(self, trainer: Any, me: worker.Worker, voters: Voters, is_over: bool, weights_only: bool) -> None:
        super().__init__(trainer, weights_only)
        self._me, self._voters, self._is_over = me, voters, is_over
        self._mailbox = Mailbox[str](voters)
        self._ordered: set[str] = set()
        self._posted: set[str] = set()
        self._last_step: int | None = None  # when the last batch began
        self._saved_step, self._saved_at = 0, time.monotonic()

    def on_restored(self, checkpoint: dict[str, Any]) -> None:
        super().on_restored(checkpoint)
        # A fit that had stopped early stays finished when a later part of the function fails.
        finished_in = checkpoint.get(position.KEY, {}).get("finished_in")
        if self._is_over or finished_in == (self._me.plan.id, self._me.outcome.fits):
            self._trainer.should_stop = True

    def begin(self) -> None:
        self._saved_step, self._saved_at = self._trainer.global_step, time.monotonic()
        self._me.driver.tell("training", True)

    def before_first_pass(self) -> bool:
        _download(self._me).unlink(missing_ok=True)  # all ranks have loaded it
        return super().before_first_pass()

    def before_batch(self) -> None:
        plan, step = self._me.plan, self._trainer.global_step
        if self._me.rank == 0:
            overdue = plan.checkpoint_minutes and time.monotonic() - self._saved_at > 60 * plan.checkpoint_minutes
            wishes = {wish for wish, holds in (("save", overdue), ("stop", self._me.driver.wants_stop)) if holds}
            self._mailbox.orders += sorted(wishes - self._posted)
            self._posted |= wishes
        self._ordered.update(self._mailbox.round())
        # Without a step in the last batch, gradients have accumulated, which no checkpoint holds.
        is_clean, self._last_step = step != self._last_step, step
        every = plan.checkpoint_steps
        if is_clean and (self._ordered or (every and step // every > self._saved_step // every)):
            stop, self._posted = "stop" in self._ordered, self._posted - self._ordered
            self._ordered.clear()
            self.save(at_end=False, is_last=stop)
            if stop:
                self._mailbox.close()
                self._me.outcome.stopped_at = step
                raise worker.Stopped

    def end(self) -> None:
        self._mailbox.close()
        self.save(at_end=True, is_last=True)
        self._me.driver.tell("training", False)

    def save(self, at_end: bool, is_last: bool) -> str | None:
        me, step, path = self._me, self._trainer.global_step, None
        checkpoint = self._loops.dump_checkpoint()
        checkpoint[position.KEY] = self.describe(self._voters, at_end)
        checkpoint[position.KEY]["finished_in"] = (me.plan.id, me.outcome.fits) if at_end else None
        if me.rank == 0:
            if me.storage.url:
                try:
                    _check_owner(me)
                    me.driver.call(me.plan.storage.upload)
                except OSError as error:
                    logger.warning("The run folder could not be uploaded to %s: %s", me.plan.storage, error)
            try:
                me.storage.write_checkpoint(step, functools.partial(torch.save, checkpoint), me.plan.keep_checkpoints)
                me.outcome.checkpoint = path = me.storage.checkpoint(step)
            except Exception as error:  # a full disk must not end a run that may yet save the next one
                failure = f"the checkpoint of step {step} could not be saved in {me.storage}: {error}"
                logger.warning("raygrad: %s", failure)
                me.outcome.unsaved = failure if is_last else me.outcome.unsaved
        path = self._voters.gather(path)[0]  # the others wait here, and not inside the next step's timings
        self._saved_step, self._saved_at = step, time.monotonic()
        return path


class _Ends(Callback):
    """Pickles as an empty callback."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper = keeper

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.keeper.begin()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.keeper.end()

    def __reduce__(self) -> Any:
        return Callback, ()
