"""All figures of any number of tensors, from one pass over their memory."""

from collections.abc import Mapping, Sequence
from types import ModuleType

import torch
from torch import Tensor

from raygrad.errors import UnmeasurableError
from raygrad.stats import record
from raygrad.stats.backends import rows_of
from raygrad.stats.batch import Batch
from raygrad.stats.dense import require_measurable
from raygrad.stats.weight_stats import WeightStats


def measure(tensors: Mapping[str, Tensor]) -> dict[str, WeightStats]:
    """The figures of each tensor, by name. On a GPU this waits once, for all the results.

        >>> stats = measure({"bias": torch.tensor([0.0, 3.0, -4.0, torch.nan])})["bias"]
        >>> stats.norm, stats.min, stats.count, stats.nonfinite
        (5.0, -4.0, 3, 1)

    A sparse tensor counts with its implicit zeros, and a complex one as its real and imaginary parts.

    Raises:
        UnmeasurableError: A value is not a tensor, or holds no values that can be read here.
    """
    if not isinstance(tensors, Mapping):
        raise UnmeasurableError(
            f"measure() takes a mapping of names to tensors, but was given a {type(tensors).__name__}. "
            "For a module, pass dict(module.named_parameters()); for one tensor, call WeightStats.of(tensor)."
        )
    try:
        records = measure_records(list(tensors.values()))
    except UnmeasurableError:
        for name, tensor in tensors.items():
            require_measurable(tensor, f"{name!r}, ")
        raise
    return dict(zip(tensors, WeightStats.from_records(records.cpu().numpy()), strict=True))


def measure_records(tensors: Sequence[Tensor]) -> Tensor:
    """A float64 record for each tensor, [len(tensors), record.WIDTH], on the first one's device (for MPS, the CPU).

    On a GPU the work joins the current stream, and the host does not wait for it.
    """
    return rows_of(tensors, _records) if len(tensors) else torch.from_numpy(record.empty(0))


def _records(backend: ModuleType, batch: Batch) -> Tensor:
    records = backend.records(batch)
    for index, repeats, zeros in batch.implied:
        row = records[index]
        if repeats > 1:
            for column in (record.COUNT, record.M2, record.ZEROS, record.NONFINITE):
                row[column].mul_(repeats)
        if zeros:
            implicit = torch.zeros_like(row)
            for column in (record.COUNT, record.ZEROS):
                implicit[column].fill_(zeros)
            row.copy_(record.merge(torch.stack([row, implicit]), torch))
    return records
