"""Runs the Numba kernels on as many threads as torch may use."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raygrad.stats import bins, cpu_kernels, plain, record
from raygrad.stats.batch import Batch
from raygrad.stats.cpu_kernels import Integers
from raygrad.stats.dense import DTYPES

# Waking a thread for fewer values costs more than it saves.
VALUES_PER_THREAD = 1 << 20


def records(batch: Batch) -> Tensor:
    pieces, size = _cut(batch)
    partials, merged = np.empty((len(pieces), record.WIDTH)), np.empty((len(batch.tensors), record.WIDTH))
    _share(batch, size, cpu_kernels.measure_pieces, pieces, partials)
    cpu_kernels.merge_pieces(pieces, partials, merged)
    return torch.from_numpy(merged)


def histograms(batch: Batch) -> Tensor:
    pieces, size = _cut(batch)
    partials = np.zeros((len(pieces), bins.BINS), np.int64)
    _share(batch, size, cpu_kernels.count_pieces, pieces, _bins_by_top_bits(), partials)
    counts = torch.zeros(len(batch.tensors), bins.BINS, dtype=torch.int64, device="cpu")
    return counts.index_add_(0, torch.from_numpy(pieces[:, 3]), torch.from_numpy(partials))


def _cut(batch: Batch) -> tuple[Integers, int]:
    size = sum(batch.table[1::3])
    table = np.fromiter(batch.table, np.int64, len(batch.table)).reshape(-1, 3)
    pieces = np.empty((len(table) + size // cpu_kernels.PIECE, 4), np.int64)
    return pieces[: cpu_kernels.cut(table, pieces)], size


def _share(batch: Batch, size: int, kernel: Callable[..., None], pieces: Integers, *arguments: Any) -> None:
    cursor = np.zeros(1, np.int64)

    def work(_: Batch) -> None:  # holds the tensors, in case an interrupt ends the caller first
        kernel(pieces, cursor, *arguments)

    threads = min(torch.get_num_threads(), size // VALUES_PER_THREAD)
    helpers = [_pool(os.getpid()).submit(work, batch) for _ in range(threads - 1)]
    work(batch)
    for helper in helpers:
        if not helper.cancel():
            helper.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One a process, as threads do not survive a fork. Numba's own pools kill a forked child or reset torch's."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="raygrad-measure")


@functools.cache
def _bins_by_top_bits() -> NDArray[np.uint8]:
    """[kind, 2**16]. In every kind these bits hold the sign and the whole exponent."""
    tables = []
    for dtype in DTYPES:
        bits = np.arange(1 << 16, dtype=f"u{dtype.itemsize}") << (8 * dtype.itemsize - 16)
        # In chunks too small for torch's threads, which would hang in a forked child.
        tables += [plain.bin_of(chunk) for chunk in torch.frombuffer(bits, dtype=dtype).split(1 << 14)]
    return np.array([table.numpy() for table in tables], np.uint8).reshape(len(DTYPES), -1)
