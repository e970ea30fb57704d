"""The kernels in plain torch, for devices that have no faster ones. Only the final merge needs float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raygrad.stats import bins, record
from raygrad.stats.batch import Batch
from raygrad.stats.dense import to_dense

# Bounds the temporaries, and keeps counts exact in float32.
CHUNK = 1 << 22


def records(batch: Batch) -> Tensor:
    """A record for each tensor. For MPS, which lacks float64, they are on the CPU."""
    chunks = [_chunks(tensor) for tensor in batch.tensors]
    sums = [_scaled_sums(chunk) for pieces in chunks for chunk in pieces]
    stacked = torch.stack(sums)
    stacked = (stacked.cpu() if stacked.is_mps else stacked).double()
    count, scale, center, total, squares, low, high, zeros, nonfinite = stacked.unbind(1)
    offset = total / count.clamp(min=1)
    m2 = (squares - total * offset).clamp(min=0) * scale * scale
    partials = torch.stack([count, (center + offset) * scale, m2, low, high, zeros, nonfinite], dim=1)
    groups = partials.split([len(pieces) for pieces in chunks])
    return torch.stack([group[0] if len(group) == 1 else record.merge(group, torch) for group in groups])


def histograms(batch: Batch) -> Tensor:
    counts = torch.zeros(len(batch.tensors), bins.BINS + 1, dtype=torch.int64, device=batch.device)
    for row, tensor in zip(counts, batch.tensors, strict=True):
        for chunk in _chunks(tensor):
            row.scatter_add_(0, bin_of(chunk), row.new_ones(1).expand(len(chunk)))
    return counts[:, : bins.BINS].contiguous()


def bin_of(values: Tensor) -> Tensor:
    """Each value's bin, or BINS for one that is not finite."""
    values = _widen(values)
    integers, mantissa, bias = (torch.int64, 52, 1023) if values.itemsize == 8 else (torch.int32, 23, 127)
    exponent = (values.abs().view(integers) >> mantissa) - bias
    distance = (exponent - bins.LOWEST_EXPONENT + 1).clamp(0, bins.CENTER)
    return (bins.CENTER + torch.where(values < 0, -distance, distance)).where(values.isfinite(), bins.BINS).long()


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    flat = tensor.detach() if tensor.is_contiguous() else to_dense(tensor).values
    return flat.view(-1).split(CHUNK)


def _widen(chunk: Tensor) -> Tensor:
    return chunk.float() if chunk.itemsize < 4 else chunk


def _scaled_sums(chunk: Tensor) -> Tensor:
    """Sums about the mean, of values scaled by a power of two so that their squares stay in range."""
    size = len(chunk)
    values = _widen(chunk) if size else torch.full((1,), torch.nan, device=chunk.device)
    finite = values.isfinite()
    count = finite.sum(dtype=values.dtype)
    low, high = values.where(finite, torch.inf).amin(), values.where(finite, -torch.inf).amax()
    largest_zero = record.LARGEST_ZERO_64 if values.itemsize == 8 else record.LARGEST_ZERO_32
    zeros = (values.abs() <= largest_zero).sum(dtype=values.dtype)

    largest = torch.maximum(-low, high).clamp(2.0**-126, 2.0**126).float()
    scale = (largest.view(torch.int32) & 0x7F800000).view(torch.float32).to(values.dtype)
    scaled = values.where(finite, 0) / scale
    center = torch.where(low == high, low / scale, scaled.sum() / count.clamp(min=1))
    deviations = (scaled - center).where(finite, 0)
    total, squares = deviations.sum(), deviations.square().sum()
    return torch.stack([count, scale, center, total, squares, low, high, zeros, size - count])
