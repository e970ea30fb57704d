"""Each rank's random state and place in the data, which Lightning neither saves nor restores.

A resumed epoch begins as the first time: with the same random state its loaders shuffle alike, the batches that were
done are drawn and dropped, and then the random state of the checkpoint is put in place.
"""

import contextlib
import io
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from raygrad import torch_private
from raygrad.callbacks import random_state
from raygrad.callbacks.loader_private import LoaderWorkers
from raygrad.callbacks.loops_private import Loops
from raygrad.log import logger
from raygrad.migration.voting import Voters

KEY = "raygrad_position"
_REPLAYING_SECONDS = 10.0


class Position:
    """A `loops_private.Listener`, less `before_batch`."""

    def __init__(self, trainer: Any, weights_only: bool) -> None:
        self._trainer, self._loops, self._weights_only = trainer, Loops(trainer), weights_only
        self._pass: dict[str, random_state.RandomState] = {}  # before and after this epoch's loaders were iterated
        self._saved: dict[str, Any] = {}  # until the resumed epoch is under way
        self._mine: dict[str, Any] = {}
        self._weights: dict[str, Any] = {}
        self.cleanup = contextlib.ExitStack()  # to be left when the fit ends

    def describe(self, voters: Voters, at_end: bool) -> dict[str, Any]:
        """Every rank calls this, at a batch's end, between two, or when training has ended."""
        trainer, loops = self._trainer, self._loops
        mid_epoch = not (at_end and loops.epoch_is_over)
        mine: dict[str, Any] = {"random": self._capture(), "pass": self._pass, "drawn": loops.drawn}
        mine["seed"] = torch.initial_seed()
        if mid_epoch and all(hasattr(loader, "load_state_dict") for loader in loops.loaders):
            mine["loaders"] = [loader.state_dict() for loader in loops.loaders]
        if mid_epoch:
            mine["workers"] = {index: its.describe(loops.drawn) for index, its in self._workers().items()}
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):  # then it is read again
            torch.save(loops.prefetched, io.BytesIO())
            mine["prefetched"] = loops.prefetched
        # As bytes, so that whatever a loader's state holds, the rest of the checkpoint loads with weights_only=True.
        torch.save(mine, content := io.BytesIO())
        return {
            "epoch": trainer.current_epoch - (at_end and mid_epoch),  # Lightning counts one that was cut short as done
            "batches": loops.batches if mid_epoch else None,
            "within_batch": loops.is_within_batch,
            "epoch_length": trainer.num_training_batches,
            "progress": loops.progress(),
            "metrics": dict(loops.metrics),
            "ranks": [torch.frombuffer(bytearray(its), dtype=torch.uint8) for its in voters.gather(content.getvalue())],
        }

    def on_restored(self, checkpoint: dict[str, Any]) -> None:
        if not (saved := checkpoint.get(KEY)):
            return
        trainer, before = self._trainer, len(saved["ranks"])
        content = io.BytesIO(saved["ranks"][trainer.global_rank % before].cpu().numpy().tobytes())
        self._saved, self._mine = saved, torch.load(content, "cpu", weights_only=self._weights_only)
        if trainer.global_rank >= before and torch.initial_seed() != self._mine["seed"]:
            # An added rank copies another's generators only where the ranks are seeded alike.
            own = random_state.capture(trainer.strategy.root_device, ())
            self._mine |= {"random": own, "pass": dict.fromkeys(self._mine["pass"], own)}
        self._weights = checkpoint["state_dict"]
        self._loops.start_afresh_at(saved["epoch"])
        if before != trainer.world_size:
            self._say(
                f"The global batch has changed: {trainer.world_size} ranks go on from {before}, so it is "
                f"{trainer.world_size / before:.3g} times as large. The learning rate is as it was, and the detectors "
                "learn their baselines anew."
            )

    def before_first_pass(self) -> bool:
        for loader in self._loops.loaders:
            LoaderWorkers.attach(loader, self.cleanup)
        if self._saved and len(self._saved["ranks"]) == self._trainer.world_size:
            for index, workers in self._workers().items():
                workers.expect(self._mine.get("workers", {}).get(index))
            if not all(workers.starts_alike for workers in self._workers().values()):
                self._say("The loader's persistent workers start anew, so what they draw at random will differ.")
        if self._trainer.current_epoch == 0:
            self._before_iterating()
        return not self._saved

    def around_epoch_hooks(self, proceed: Callable[[], None]) -> None:
        if self._saved:
            self._loops.metrics.update(self._saved["metrics"])
        if self._saved and self._saved["batches"] is None:
            self.finish()
        with self._undoing_second_effects() if self._saved else contextlib.nullcontext():
            proceed()

    def around_pass_start(self, proceed: Callable[[], None]) -> None:
        if self._trainer.current_epoch > 0:
            self._before_iterating()
        proceed()
        if self._saved:
            self._restore(self._mine["pass"]["iterated"])
        self._pass["iterated"] = self._capture()
        if saved := self._saved:
            self._go_to_place()
            self.finish()
            if saved["within_batch"]:
                self._loops.complete_batch()

    def finish(self) -> None:
        """Put the checkpoint's random state in place, unless that is done."""
        if self._saved:
            self._restore(self._mine["random"])
        self._saved, self._mine, self._weights = {}, {}, {}

    def _before_iterating(self) -> None:
        if self._saved:
            self._restore(self._mine["pass"]["fresh"])
            for loader, state in zip(self._loops.loaders, self._mine.get("loaders", ()), strict=False):
                loader.load_state_dict(state)
        for workers in self._workers().values():
            workers.begin_pass()
        self._pass = {"fresh": self._capture()}

    @contextlib.contextmanager
    def _undoing_second_effects(self) -> Iterator[None]:
        """on_train_epoch_start runs again, to set what no checkpoint holds. What this one does hold must stand."""
        groups = [(group, dict(group)) for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        # Buffers are copied because a hook may replace one; weights are too large, and are only ever edited.
        module = self._trainer.lightning_module
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers() if name in self._weights}
        edits = {name: torch_private.version_of(weight) for name, weight in module.named_parameters()}
        yield
        for group, before in groups:
            group.update(before)
        with torch.no_grad():
            for name, buffer in buffers.items():
                module.get_buffer(name).copy_(buffer)
            for name, weight in module.named_parameters():
                if name in self._weights and torch_private.version_of(weight) != edits.get(name):
                    weight.copy_(self._weights[name])

    def _go_to_place(self) -> None:
        trainer, loops, saved, mine = self._trainer, self._loops, self._saved, self._mine
        batches, drawn, length = saved["batches"], mine["drawn"], trainer.num_training_batches
        if "loaders" in mine:
            loops.prefetched[:0] = mine.get("prefetched", [])
            loops.count_as_drawn(drawn)
        else:
            if len(saved["ranks"]) != trainer.world_size and length != saved["epoch_length"]:
                # As many samples lie behind. Rounding down repeats a few, and leaves none out.
                batches = min(batches * len(saved["ranks"]) // trainer.world_size, length - 1)
                batches = drawn = batches - batches % trainer.accumulate_grad_batches
            self._drop_batches(drawn)
            if len(saved["ranks"]) == trainer.world_size and mine.get("prefetched"):
                loops.prefetched[:] = mine["prefetched"]  # it was made with the random state of its time
        loops.set_progress(saved["progress"], batches)

    def _drop_batches(self, count: int) -> None:
        loops, deadline = self._loops, time.monotonic() + _REPLAYING_SECONDS
        # Reading is the surer way where there are worker processes: a dataset may keep a generator of its own in each.
        has_workers = any(getattr(loader, "num_workers", 0) for loader in loops.loaders)
        may_skip, after_first = len(loops.loaders) == 1, None
        with contextlib.suppress(StopIteration):  # the data is shorter than it was
            while loops.drawn < count:
                loops.draw()
                after_first = after_first or self._capture()
                if may_skip and (not has_workers or time.monotonic() > deadline):
                    may_skip = False
                    self._skip_to(count, has_workers)
        is_iterable = any(isinstance(getattr(loader, "dataset", loader), IterableDataset) for loader in loops.loaders)
        # A generator that only the data draws from is now where the checkpoint has it.
        now = self._capture()
        if (
            is_iterable
            and after_first
            and random_state.changed(after_first, now) & random_state.changed(now, self._mine["random"])
        ):
            self._say(
                "The iterable dataset shares a global random generator with training, so if that decides its order, "
                "some of this epoch's samples come twice and others not at all. Give it a generator of its own."
            )

    def _skip_to(self, count: int, has_workers: bool) -> None:
        loops, workers = self._loops, LoaderWorkers.of(self._loops.loaders[0])
        if workers and workers.can_skip:
            skipped, what = workers.skip(loops.iterators[0], loops.drawn), "a generator that the dataset keeps itself"
        else:
            skipped, what = torch_private.skip_batches(loops.iterators[0], count - loops.drawn), "random augmentations"
        loops.count_as_drawn(loops.drawn + skipped)
        if skipped and has_workers:
            self._say(
                f"Loading this epoch's {count} batches again would take long, so {skipped} are skipped unread. "
                f"The samples to come are the same, and only {what} will differ."
            )

    def _workers(self) -> dict[int, LoaderWorkers]:
        """By the index of their loader."""
        return {index: its for index, its in enumerate(map(LoaderWorkers.of, self._loops.loaders)) if its}

    def _capture(self) -> random_state.RandomState:
        return random_state.capture(self._trainer.strategy.root_device, self._loops.loaders)

    def _restore(self, state: random_state.RandomState) -> None:
        random_state.restore(state, self._trainer.strategy.root_device, self._loops.loaders)

    def _say(self, message: str) -> None:
        if self._trainer.is_global_zero:
            logger.warning("%s", message)
