"""Looking into a batch of any structure."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


def tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(batch):
        for field in dataclasses.fields(batch):
            yield from tensors_in(getattr(batch, field.name))


def count_samples(batch: Any) -> float:
    """The first dimension, if all of the batch's tensors agree on it; else NaN."""
    sizes = {tensor.size(0) for tensor in tensors_in(batch) if tensor.ndim}
    return sizes.pop() if len(sizes) == 1 else math.nan
