"""The random state of a DataLoader's worker processes, by way of torch's private fetchers.

Each worker notes its state in shared memory as a pass begins and after each batch. Persistent workers go on from the
last epoch's state, so a resumed pass needs the first; one that skips batches unread needs the second.
"""

import math
import os
import pickle
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, _DatasetKind, get_worker_info

from raygrad import torch_private
from raygrad.callbacks import random_state
from raygrad.callbacks.random_state import RandomState

_CPU = torch.device("cpu")
_STATE_BYTES = 2**14
_NOTING_SECONDS = 2.0  # a worker notes a pass's start just after it has answered the call to begin one
_PASS, _SKIPPED_ROUNDS = range(2)


class LoaderWorkers:
    """Stands in for the loader's `worker_init_fn`. In a round, each worker makes one batch."""

    def __init__(self, loader: DataLoader) -> None:
        self._original, self._owner, self._count = loader.worker_init_fn, os.getpid(), loader.num_workers
        self._are_persistent = loader.persistent_workers
        self._ring = (loader.prefetch_factor or 0) + 3  # more rounds than a worker can be ahead
        self._states = torch.zeros(self._count, 1 + self._ring, _STATE_BYTES, dtype=torch.uint8).share_memory_()
        self._labels = torch.full((self._count, 1 + self._ring, 2), -1).share_memory_()  # a state's pass and round
        self._shared = torch.zeros(2, dtype=torch.int64).share_memory_()
        self._saved: dict[str, Any] = {}  # for pass 1

    @classmethod
    def of(cls, loader: Any) -> "LoaderWorkers | None":
        its = getattr(loader, "worker_init_fn", None)
        return its if isinstance(its, cls) else None

    @classmethod
    def attach(cls, loader: Any, cleanup: ExitStack) -> None:
        """Before the loader is first iterated. One with a state of its own sees to its workers."""
        is_plain = isinstance(loader, DataLoader) and not hasattr(loader, "load_state_dict")
        if is_plain and loader.num_workers and not cls.of(loader):
            cleanup.callback(_detach, weakref.ref(loader), loader.worker_init_fn)
            loader.worker_init_fn = cls(loader)

    def expect(self, saved: dict[str, Any] | None) -> None:
        """Before the workers start: the first pass that `begin_pass` announces resumes the one that was described."""
        self._saved = saved if saved and saved["count"] == self._count else {}

    def begin_pass(self) -> None:
        self._shared[_PASS] += 1
        self._shared[_SKIPPED_ROUNDS] = 0

    def describe(self, drawn: int) -> dict[str, Any]:
        """With that many of the pass's batches handed to training."""
        deadline = time.monotonic() + _NOTING_SECONDS
        while self._are_persistent and not self._noted(0) and time.monotonic() < deadline:
            time.sleep(0.005)
        rounds, start = drawn // self._count, self._noted(0) if self._are_persistent else None
        return {"count": self._count, "start": start, "rounds": rounds, "place": self._noted(rounds)}

    @property
    def starts_alike(self) -> bool:
        return not self._are_persistent or bool(self._saved.get("start"))

    @property
    def can_skip(self) -> bool:
        return bool(self._saved.get("place"))

    def skip(self, iterator: Any, drawn: int) -> int:
        """Pass over whole rounds but the last, after which each worker takes its saved state. Returns the batches."""
        rounds = self._saved["rounds"] - 1 - math.ceil(drawn / self._count)
        skipped = torch_private.skip_batches(iterator, rounds * self._count)
        self._shared[_SKIPPED_ROUNDS] = skipped // self._count
        return skipped

    def _slot(self, rounds: int) -> int:
        return rounds and 1 + rounds % self._ring

    def _noted(self, rounds: int) -> list[RandomState] | None:
        slot = self._slot(rounds)
        if self._labels[:, slot].tolist() != [[int(self._shared[_PASS]), rounds]] * self._count:
            return None
        return [pickle.loads(state.numpy().tobytes()) for state in self._states[:, slot]]

    def __call__(self, worker: int) -> None:
        if self._original:
            self._original(worker)
        if os.getpid() != self._owner:  # some loaders run their workers as threads
            create = partial(self._create_fetcher, _DatasetKind.create_fetcher)
            _DatasetKind.create_fetcher = create  # type: ignore[method-assign]

    def _create_fetcher(self, create: Callable[..., Any], kind: int, dataset: Any, *args: Any) -> Any:
        """In a worker, as each pass begins."""
        if not (me := get_worker_info()) or dataset is not me.dataset:  # it has a loader of its own
            return create(kind, dataset, *args)
        number, rounds = int(self._shared[_PASS]), 0
        saved = self._saved if number == 1 else {}
        if saved.get("start"):
            random_state.restore(saved["start"][me.id], _CPU, ())
        self._note(me.id, number, rounds)
        fetcher = create(kind, dataset, *args)
        fetch_unnoted = fetcher.fetch

        def fetch(indices: Any) -> Any:
            nonlocal rounds
            batch, rounds = fetch_unnoted(indices), rounds + 1
            if saved.get("place") and rounds < saved["rounds"] == rounds + int(self._shared[_SKIPPED_ROUNDS]):
                random_state.restore(saved["place"][me.id], _CPU, ())
                rounds = saved["rounds"]
            self._note(me.id, number, rounds)
            return batch

        fetcher.fetch = fetch
        return fetcher

    def _note(self, worker: int, number: int, rounds: int) -> None:
        slot, content = self._slot(rounds), pickle.dumps(random_state.capture(_CPU, ()))
        self._states.numpy()[worker, slot, : len(content)] = np.frombuffer(content, np.uint8)
        self._labels.numpy()[worker, slot] = number, rounds


def _detach(reference: "weakref.ref[DataLoader]", original: Any) -> None:
    """By a weak reference, since a run may make a new loader in each epoch."""
    if (loader := reference()) is not None:
        loader.worker_init_fn = original
