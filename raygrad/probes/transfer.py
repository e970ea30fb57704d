"""Getting figures and times off a device without waiting for it."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raygrad.stats import record
from raygrad.stats.record import Floats

Mark = float | torch.cuda.Event


def to_host(tensor: Tensor) -> Tensor:
    """A copy, in pinned memory if it comes from a GPU. It may be read once a later mark has passed."""
    return tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def wait_for(mark: Mark) -> None:
    if isinstance(mark, torch.cuda.Event):
        mark.synchronize()


def mark(device: torch.device) -> Mark:
    """Now, as the device sees it: a GPU runs well behind the thread that feeds it."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def has_passed(mark: Mark) -> bool:
    if isinstance(mark, float):
        return True
    with torch.cuda.device(mark.device):  # on another thread, a bare query would open a context on GPU 0
        return mark.query()


def seconds_between(start: Mark, end: Mark) -> float:
    if isinstance(start, torch.cuda.Event) and isinstance(end, torch.cuda.Event):
        with torch.cuda.device(start.device):
            return start.elapsed_time(end) / 1000
    return end - start  # type: ignore[operator]


class Measurement:
    """The records of some of the parameters, on their way to the host."""

    def __init__(
        self, indices: Sequence[int], records: Tensor, scale: Tensor | None = None, rows: list[int] | None = None
    ) -> None:
        self.indices = indices
        self.on_device, self.is_scaled = records, scale is not None
        self._rows = slice(None) if rows is None else rows  # those of `records` that `indices` names
        self._records = records if records.is_cpu else to_host(records)
        self._scale = scale  # on the host; the values were this many times too large

    def write_into(self, records: Floats) -> Floats:
        rows = self._records.numpy()[self._rows]
        if self._scale is not None:
            rows = rows.copy()
            with np.errstate(all="ignore"):  # a scaler that only ever overflows reaches 0
                rows[:, [record.MEAN, record.MIN, record.MAX]] /= self._scale.item()
                rows[:, record.M2] /= self._scale.item() ** 2
        records[self.indices] = rows
        return records
