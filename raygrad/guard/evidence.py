"""What each rank knows of a step, summed over the ranks in one small collective. No call here waits for a GPU."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from raygrad.optim.peers import peers_in
from raygrad.probes import transfer
from raygrad.probes.transfer import Measurement
from raygrad.stats import record
from raygrad.stats.local import local
from raygrad.stats.measure import measure_records

Figure = Tensor | float

# The pooled tensor: these, and then OWN, LOSS and DROPPED for each rank in turn.
BEFORE, NOW, SAMPLES, PASSES, PER_RANK = range(5)
OWN, LOSS, DROPPED = range(3)


class Evidence(NamedTuple):
    """One rank's. A sum of squares is infinite if any value is not finite."""

    before: Figure  # its share of the averaged gradient's squares, after the backward pass
    now: Figure  # and as the optimizer is about to see them
    samples: float
    passes: float  # backward passes whose loss it saw
    own: Figure  # its own gradient's squares; 0 if unknown
    loss: Figure
    dropped: Figure  # how many of its buckets were left out

    def pooled(self, rank: int, world_size: int, device: torch.device) -> Tensor:
        """A collective."""
        device = torch.device("cpu") if device.type == "mps" else device  # it has no float64
        pool = torch.zeros(PER_RANK + 3 * world_size, dtype=torch.float64, device=device)
        first = PER_RANK + 3 * rank
        for place, figure in zip((*range(PER_RANK), *range(first, first + 3)), self, strict=True):
            if isinstance(figure, Tensor):
                pool[place].add_(figure if figure.is_cpu else figure.to(device))
            elif figure:
                pool[place].fill_(figure)
        if world_size > 1:
            dist.all_reduce(pool, group=peers_in(None).group_for(device))
        return pool


def squares_in(records: Tensor, counted: Tensor | None = None) -> Tensor:
    squares = record.squared_norm(records).masked_fill(records[:, record.NONFINITE] > 0, math.inf)
    return (squares if counted is None else squares.where(counted, 0)).sum()


def squares_of_members(measurement: Measurement, members: NDArray[np.bool_]) -> Tensor:
    """From a pass that the monitor has made anyway, of one optimizer's parameters."""
    counted, records = members[measurement.indices], measurement.on_device
    return squares_in(records, None if counted.all() else transfer.to_device(torch.from_numpy(counted), records.device))


def share_of_squares(gradients: Iterable[Tensor], world_size: int) -> Figure:
    """A pass of its own over all that this rank holds, in which replicas are weighted to count once."""
    by_shards = defaultdict(list)
    for gradient in gradients:
        by_shards[_shards(gradient)].append(local(gradient))
    return sum(squares_in(measure_records(held)) * (shards / world_size) for shards, held in by_shards.items())


def _shards(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    layout = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in layout if not placement.is_replicate())
