"""Launches the Triton kernels: one launch for each dtype, then one to three merges. The host never waits."""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from raygrad.stats import bins, gpu_kernels, record
from raygrad.stats.batch import Batch
from raygrad.stats.dense import DTYPES

Integers = NDArray[np.int64]

BLOCK = 8192  # values that one program holds in registers
GROUP = 1024  # records that one program merges

# For each of DTYPES, Triton's name for it and the warps of a program.
KINDS = ((tl.float32, 4), (tl.bfloat16, 4), (tl.float16, 4), (tl.float64, 8))
OPTIONS = {"enable_fp_fusion": True}  # Triton warns if this is left to its default
_ITEMSIZES = np.array([dtype.itemsize for dtype in DTYPES])


def check(device: torch.device) -> None:
    """Raise if Triton cannot run on this device."""
    if torch.cuda.get_device_capability(device) < (7, 0):
        raise RuntimeError("the GPU is too old for it")
    triton.runtime.driver.active.get_current_device()  # builds Triton's driver module with the C compiler


def records(batch: Batch) -> Tensor:
    with _current(batch.device):
        plan = _plan_for(batch)
        partials = torch.empty(max(plan.blocks, 1), record.WIDTH, dtype=torch.float64, device=batch.device)
        plan.launch(gpu_kernels.measure_blocks, partials)
        return plan.merge(partials)


def histograms(batch: Batch) -> Tensor:
    with _current(batch.device):
        counts = torch.zeros(len(batch.tensors), bins.BINS, dtype=torch.int64, device=batch.device)
        _plan_for(batch).launch(gpu_kernels.count_blocks, counts)
        return counts


def upload(table: Integers, device: torch.device) -> Tensor:
    """Copy a table to the device on the current stream, without waiting.

    torch's pinned allocator does not hand the staging buffer out again until the copy has run.
    """
    staging = torch.empty(table.shape, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    staging.numpy()[...] = table
    return staging.to(device, non_blocking=True)


class Merge:
    """Called on float64 [pieces, WIDTH], gives for each i the merge of the pieces from starts[i] to stops[i].

    Make it once for a layout, and call it on the stream that it was made on, with its device current.
    """

    def __init__(self, starts: Integers, stops: Integers, device: torch.device) -> None:
        self._levels = []
        while (stops - starts).max(initial=0) > GROUP:
            groups = -((starts - stops) // GROUP)
            ends = groups.cumsum()
            cuts = np.repeat(starts - (ends - groups) * GROUP, groups) + np.arange(ends[-1]) * GROUP
            self._levels.append(upload(np.array([cuts, np.minimum(cuts + GROUP, np.repeat(stops, groups))]), device))
            starts, stops = ends - groups, ends
        self._levels.append(upload(np.array([starts, stops]), device))

    def __call__(self, partials: Tensor) -> Tensor:
        for ranges in self._levels:
            groups = ranges.shape[1]
            merged = partials.new_empty(groups, record.WIDTH)
            gpu_kernels.merge_groups[(groups,)](partials, ranges, groups, merged, GROUP, num_warps=8, **OPTIONS)
            partials = merged
        return partials


class _Plan:
    """The device's table of a batch, in which the blocks of each dtype are consecutive."""

    def __init__(self, table: tuple[int, ...], device: torch.device, stream: int) -> None:
        addresses, sizes, kinds = np.fromiter(table, np.int64, len(table)).reshape(-1, 3).T
        leads = addresses % 16 // _ITEMSIZES[kinds]
        blocks = np.where(sizes > 0, -(-(leads + sizes) // BLOCK), 0)
        order = kinds.argsort(kind="stable")
        starts = np.empty_like(blocks)
        starts[order] = blocks[order].cumsum() - blocks[order]

        self.blocks = int(blocks.sum())
        self.merge = _merge_for(starts.tobytes(), blocks.tobytes(), device, stream)
        self._blocks_by_kind = np.bincount(kinds, blocks, len(KINDS)).astype(np.int64).tolist()
        self._table = upload(np.array([starts[order], addresses[order], sizes[order], order]), device)

    def launch(self, kernel: Any, output: Tensor) -> None:
        first_block = 0
        for (dtype, warps), blocks in zip(KINDS, self._blocks_by_kind, strict=True):
            if blocks:
                arguments = (self._table, self._table.shape[1], first_block, output, dtype, BLOCK)
                kernel[(blocks,)](*arguments, num_warps=warps, **OPTIONS)
                first_block += blocks


# A table is made, read and freed on one stream, which orders the three. A plan holds addresses but no tensors:
# it is right for whatever lies there with the same sizes and dtypes.
_cached_plan = functools.lru_cache(maxsize=64)(_Plan)
# Gradients that are averaged in place are measured one at a time, and a model has many.
_cached_single_plan = functools.lru_cache(maxsize=4096)(_Plan)


def _current(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current device. Its interpreter runs on CPU tensors."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def _plan_for(batch: Batch) -> _Plan:
    stream = torch.cuda.current_stream(batch.device).cuda_stream if batch.device.type == "cuda" else 0
    cached = _cached_single_plan if len(batch.table) == 3 else _cached_plan
    return cached(tuple(batch.table), batch.device, stream)


@functools.lru_cache(maxsize=256)
def _merge_for(starts: bytes, blocks: bytes, device: torch.device, stream: int) -> Merge:
    """Cached apart from the plans, because it stays the same when gradients move to new addresses."""
    first = np.frombuffer(starts, np.int64)
    return Merge(first, first + np.frombuffer(blocks, np.int64), device)
