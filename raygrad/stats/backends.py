"""Picks the kernels for a device. Each backend is a module with `records(batch)` and `histograms(batch)`."""

import functools
import logging
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from raygrad.stats import plain
from raygrad.stats.batch import Batch, batches


def rows_of(tensors: Sequence[Tensor], compute: Callable[[ModuleType, Batch], Tensor]) -> Tensor:
    """A row for each of one or more tensors, on the first one's device."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(rows_of)(tensors, compute)
    parts = []
    for batch in batches(tensors):
        parts.append(compute(backend_for(batch.device), batch))
        del batch  # frees its copies before the next batch makes its own
    first = parts[0]
    return first if len(parts) == 1 else torch.cat([p.to(first.device, non_blocking=first.is_cuda) for p in parts])


def backend_for(device: torch.device) -> ModuleType:
    backend = _fastest(device)
    # A captured CUDA graph would outlive the address table that the Triton kernels read.
    return plain if device.type == "cuda" and torch.cuda.is_current_stream_capturing() else backend


@functools.cache
def _fastest(device: torch.device) -> ModuleType:
    """Numba and Triton take a while to import, so each is imported only for its own device."""
    if device.type == "cpu":
        from raygrad.stats import cpu

        return cpu
    if device.type != "cuda":
        return plain
    try:
        from raygrad.stats import gpu

        gpu.check(device)
    except Exception as error:
        logging.getLogger("raygrad").warning(
            "Triton does not work on %s (%s), so tensors there are measured by plain torch, which is much slower. "
            "Triton needs Linux, a C compiler and Python's headers.",
            device,
            error,
        )
        return plain
    return gpu
