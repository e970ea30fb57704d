"""WeightStats: a record in the form that people read."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from raygrad.stats import record
from raygrad.values import Value

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class WeightStats(Value):
    """Figures of a tensor's finite values. With none, `mean`, `std`, `min` and `max` are NaN.

    Attributes:
        std: The population standard deviation.
        sparsity: The share of the finite values whose magnitude is under 1e-8.
        count: How many values are finite.
        nonfinite: How many are NaN or infinite.
        norm: The L2 norm.
    """

    mean: float
    std: float
    min: float
    max: float
    sparsity: float
    count: int
    nonfinite: int
    norm: float

    @classmethod
    def of(cls, tensor: "Tensor") -> "WeightStats":
        """Measure one tensor. For several, `raygrad.measure` is faster."""
        from raygrad.stats.measure import measure  # here, so that reading a run does not import torch

        return measure({"tensor": tensor})["tensor"]

    @classmethod
    def from_records(cls, records: record.Floats) -> list["WeightStats"]:
        """One WeightStats for each row of [n, WIDTH]."""
        columns: dict[str, Any] = record.figures(records)
        for name in ("count", "nonfinite"):
            columns[name] = columns[name].astype(np.int64)
        return [cls(*row) for row in zip(*(column.tolist() for column in columns.values()), strict=True)]

    def merge(self, other: "WeightStats") -> "WeightStats":
        """The figures of both sets of values together."""
        return self.from_records(record.merge(np.array([[self._record()], [other._record()]])))[0]

    def _record(self) -> tuple[float, ...]:
        if not self.count:
            return (*record.EMPTY[: record.NONFINITE], self.nonfinite)
        zeros = round(self.sparsity * self.count)
        return (self.count, self.mean, self.std**2 * self.count, self.min, self.max, zeros, self.nonfinite)

    def __str__(self) -> str:
        text = (
            f"{self.count:,} values: mean {self.mean:.4g}, std {self.std:.4g}, from {self.min:.4g} to {self.max:.4g}, "
            f"norm {self.norm:.4g}, sparsity {self.sparsity:.1%}"
        )
        return f"{text}; {self.nonfinite:,} more are not finite" if self.nonfinite else text
