"""Sorts tensors into batches that a kernel may read through raw addresses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raygrad.stats.dense import DTYPES, require_measurable, to_dense

# A batch ends once it holds this much in temporary copies.
COPY_BYTES = 256 << 20

_KINDS = {dtype: kind for kind, dtype in enumerate(DTYPES)}
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}


@dataclass
class Batch:
    """Tensors on one device, each a gapless run of one of DTYPES.

    Attributes:
        tensors: Held so that their memory outlives the kernel's start.
        table: Address, size and kind of each, flattened.
        implied: (row, repeats, zeros) for those that stand for more values than they hold; see Dense.
    """

    device: torch.device
    tensors: list[Tensor] = field(default_factory=list)
    table: list[int] = field(default_factory=list)
    implied: list[tuple[int, int, int]] = field(default_factory=list)


def batches(tensors: Sequence[Tensor]) -> Iterator[Batch]:
    """Consecutive runs of the tensors: just one, unless devices are mixed or much must be copied."""
    position = 0
    while position < len(tensors):
        batch = _next_batch(tensors[position:])
        position += len(batch.tensors)
        yield batch


def _next_batch(tensors: Sequence[Tensor]) -> Batch:
    require_measurable(tensors[0])
    device = tensors[0].device
    batch, copied = Batch(device), 0
    held, table = batch.tensors, batch.table
    for tensor in tensors:
        # Every tensor of every step passes here, so the usual case calls no function of ours.
        try:
            if (
                type(tensor) in _PLAIN_TYPES
                and tensor.device == device
                and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))
                and not tensor.is_neg()
                # A view of memory that is not allocated reports its offset as its address.
                and ((address := tensor.data_ptr()) > 8 * tensor.storage_offset() or not tensor.numel())
            ):
                table += (address, tensor.numel(), _KINDS[tensor.dtype])
                held.append(tensor)
                continue
        except (KeyError, RuntimeError):  # another dtype; a layout that has no strides or no address
            pass

        if copied >= COPY_BYTES or (isinstance(tensor, Tensor) and tensor.device != device):
            break
        values, repeats, zeros = to_dense(tensor)
        if repeats > 1 or zeros:
            batch.implied.append((len(held), repeats, zeros))
        address = values.data_ptr() if values.is_cpu or values.is_cuda else 0
        if not address or tensor.layout != torch.strided or address != tensor.data_ptr():
            copied += values.nbytes
        table += (address, values.numel(), _KINDS[values.dtype])
        held.append(values)
    return batch
