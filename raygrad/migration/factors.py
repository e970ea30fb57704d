"""Row and column means of a parameter's second moment, gathered from flat ranges and spread back over them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch

Block = tuple[slice, slice, slice]


@dataclasses.dataclass
class Factors:
    """The parameter is seen as a stack of matrices: `rows` is [stack, rows, 1] and `columns` [stack, 1, columns]."""

    rows: torch.Tensor
    columns: torch.Tensor

    @classmethod
    def zeros(cls, shape: Sequence[int], like: torch.Tensor) -> "Factors":
        stack = math.prod(shape[:-2])
        return cls(like.new_zeros(stack, shape[-2], 1), like.new_zeros(stack, 1, shape[-1]))

    def add(self, values: torch.Tensor, start: int) -> None:
        """Add the share of the flat range that begins at `start`. The shares of all ranges sum to the means."""
        for (stack, rows, columns), block in self._blocks(values, start):
            self.rows[stack, rows] += block.sum(2, keepdim=True) / self.columns.shape[2]
            self.columns[stack, :, columns] += block.sum(1, keepdim=True) / self.rows.shape[1]

    def spread(self, start: int, count: int) -> torch.Tensor:
        """A flat range of the rank-one matrices that have these means."""
        values = self.rows.new_empty(count)
        for (stack, rows, columns), block in self._blocks(values, start):
            level = self.rows[stack].mean(1, keepdim=True).clamp_min(torch.finfo(values.dtype).tiny)
            torch.mul(self.rows[stack, rows] / level, self.columns[stack, :, columns], out=block)
        return values

    def _blocks(self, values: torch.Tensor, start: int) -> Iterator[tuple[Block, torch.Tensor]]:
        """A flat range is at most five boxes: part of a row, rows, whole matrices, rows, part of a row."""
        height, width, done = self.rows.shape[1], self.columns.shape[2], 0
        while left := values.numel() - done:
            matrix, within = divmod(start + done, height * width)
            row, column = divmod(within, width)
            if column or left < width:
                size = (1, 1, min(width - column, left))
            elif row or left < height * width:
                size = (1, min(height - row, left // width), width)
            else:
                size = (left // (height * width), height, width)
            place = (slice(matrix, matrix + size[0]), slice(row, row + size[1]), slice(column, column + size[2]))
            yield place, values[done : done + math.prod(size)].view(size)
            done += math.prod(size)
