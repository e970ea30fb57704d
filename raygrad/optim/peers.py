"""The other ranks of a process group, and the small agreements that are made with them on the host."""

import sys
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from raygrad.errors import CollectiveError, ConfigurationError

# Far from the tags that a user's own messages are likely to have. Messages of one tag arrive in order.
AGREEMENT_TAG, GRADIENT_TAG, WEIGHT_TAG, STATE_TAG = range(0x52470000, 0x52470004)

# A rank that is handling an exception is most likely alone.
SECONDS_AFTER_EXCEPTION = 20.0

_peers: "weakref.WeakKeyDictionary[dist.ProcessGroup, Peers]" = weakref.WeakKeyDictionary()


def place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This process's rank, and the group's size. With no process group at all, it is alone."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    if dist.get_rank(group) < 0:
        raise ConfigurationError(f"Rank {dist.get_rank()} is not a member of the `process_group` that it was given.")
    return dist.get_rank(group), dist.get_world_size(group)


def peers_in(group: dist.ProcessGroup | None) -> "Peers":
    group = group or dist.group.WORLD
    assert group is not None
    if group not in _peers:
        _peers[group] = Peers(group)
    return _peers[group]


class Peers:
    """Shared by all optimizers on one group. Every rank of the group must make the same calls, in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)  # so that destroy_process_group can free it
        self._host_group: weakref.ref[Any] | None = self._group if "cpu" in dist.get_backend_config(group) else None
        self._device_group = self._group
        self.rank, self.size = group.rank(), group.size()
        self.others = [(self.rank + shift) % self.size for shift in range(1, self.size)]
        self._meetings = 0

    @property
    def host_group(self) -> Any:
        """Carries host tensors, so that an agreement never waits for a GPU."""
        if self._host_group is None:
            try:
                self._host_group = self._twin(backend="gloo")
            except RuntimeError as error:
                raise CollectiveError(
                    "A sharded optimizer needs a gloo group beside the GPUs' own, and the ranks could not form one. "
                    "Set GLOO_SOCKET_IFNAME to the network interface by which the nodes reach each other."
                ) from error
        return self._host_group()

    def group_for(self, device: torch.device) -> Any:
        return self.host_group if device.type == "cpu" else self._device_group()

    def isolate(self, timeout: timedelta | None) -> None:
        """Move device traffic to a group of its own.

        During backward, ranks may start a bucket before or after another collective, SyncBatchNorm's say.
        """
        if self._device_group is self._group:
            self._device_group = self._twin(timeout=timeout)

    def _twin(self, **options: Any) -> "weakref.ref[Any]":
        group: Any = self._group()
        if group is dist.group.WORLD:
            return weakref.ref(dist.new_group(**options))
        ranks = dist.get_process_group_ranks(group)
        return weakref.ref(dist.new_group(ranks, use_local_synchronization=True, **options))

    def maximum(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """The largest of each value over the ranks, in log2(size) exchanges; gloo's all-reduce takes 2 * size."""
        known = torch.from_numpy(values.copy())
        heard, distance = torch.empty_like(known), 1
        group = self.host_group
        try:
            while distance < self.size:
                receiving = group.recv([heard], (self.rank - distance) % self.size, AGREEMENT_TAG)
                sending = group.send([known], (self.rank + distance) % self.size, AGREEMENT_TAG)
                receiving.wait()
                sending.wait()
                torch.maximum(known, heard, out=known)
                distance *= 2
        except RuntimeError as error:
            raise CollectiveError(
                f"A sharded optimizer steps on all {self.size} ranks together, but rank {self.rank} lost contact with "
                "another. That rank has failed (see its own error first), or it skipped the step."
            ) from error
        return known.numpy()

    def equal(self, values: Sequence[int]) -> NDArray[np.bool_]:
        """Whether each value is the same on all ranks. The largest complement gives the smallest value."""
        ours = np.array(values, np.int64)
        highest, inverted_lowest = np.split(self.maximum(np.concatenate([ours, ~ours])), 2)
        return np.equal(highest, ~inverted_lowest)

    def all_equal(self, *values: int) -> bool:
        return bool(self.equal(values).all())

    def meet(self, call: str, seconds: float) -> None:
        """Wait for every rank, or raise. Unlike a collective that fails, this leaves the group fit for use."""
        cause = sys.exception()
        seconds = seconds if cause is None else min(seconds, SECONDS_AFTER_EXCEPTION)
        try:
            missing = self._attend(seconds)
        except dist.DistError:  # the store went with the process that held it
            missing = self.others
        if missing:
            after = "" if cause is None else f" It was called while handling {type(cause).__name__}: {cause}"
            raise CollectiveError(
                f"{call} needs all {self.size} ranks, as each holds a part of the state, but only some called it: "
                f"rank {self.rank} waited up to {seconds:g} s for rank {', '.join(map(str, sorted(missing)[:8]))}. "
                "Call it on every rank, then write the result on one; if a rank is merely slow, raise "
                f"`optimizer.timeout`.{after}"
            ) from cause

    def _attend(self, seconds: float) -> list[int]:
        """The first verdict to be stored holds for all: "met" by the last to come, or "off" by one that gave up."""
        group: Any = self._group()
        while True:
            self._meetings += 1
            store = dist.PrefixStore(f"raygrad/meeting/{self._meetings}", group.get_group_store())
            if not store.check(["verdict"]):
                break
        store.set(str(self.rank), "here")
        last = store.add("arrivals", 1) == self.size
        deadline, pause = time.monotonic() + seconds, 1e-4
        # Polled, since a blocking wait would hold up other threads that use the store.
        while not last and not store.check(["verdict"]) and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.05))
        if store.compare_set("verdict", "", "met" if last else "off") == b"met":
            return []
        return [rank for rank in self.others if not store.check([str(rank)])] or self.others
