"""Leaving a rank's share out of a bucket's average if it is not finite. No call here waits for a GPU."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from raygrad.stats import record
from raygrad.stats.measure import measure_records


class Screen:
    """A spoilt share is sent as zeros, and the ranks then scale the bucket up to the mean of the others."""

    def __init__(self) -> None:
        self._flags: deque[Tensor] = deque(maxlen=1 << 16)  # in case nobody takes the count

    def is_spoilt(self, gradients: Sequence[Tensor]) -> Tensor:
        """A bool on their device."""
        self._flags.append(measure_records(gradients)[:, record.NONFINITE].any())
        return self._flags[-1]

    def take_count(self) -> Tensor | int:
        """How many of this rank's buckets were spoilt since the last call."""
        flags = list(self._flags)
        self._flags.clear()
        return torch.stack(flags).sum() if flags else 0


def may_be_set(flag: Tensor) -> bool:
    """On the CPU, looking costs less than the work that it may save. On a GPU it would wait."""
    return not flag.is_cpu or bool(flag)


def make_up_for(spoilt: Tensor, mean: Tensor, world_size: int) -> None:
    """`mean` counted `spoilt` ranks as zeros. If that is all of them it becomes NaN, since there is no mean."""
    if may_be_set(spoilt):
        # Not `world_size / tensor`, which multiplies by a reciprocal and so need not give exactly 1.
        mean.mul_(torch.full_like(spoilt, world_size) / (world_size - spoilt))
