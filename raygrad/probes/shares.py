"""Dividing the measuring among the ranks, so that each value of the model is measured once."""

import heapq
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from raygrad.stats.local import local


class Shares:
    def __init__(self, parameters: Sequence[Tensor], rank: int, world_size: int) -> None:
        self._parameters = parameters
        self._distributed = [index for index, parameter in enumerate(parameters) if isinstance(parameter, DTensor)]
        self._all_plain = not self._distributed and not any(map(nn.parameter.is_lazy, parameters))
        self.shards = np.zeros(len(parameters), np.int64)  # which shard of each parameter this rank holds
        mine = []
        for index in self._distributed:
            self.shards[index], is_first_replica = _place(parameters[index])  # type: ignore[arg-type]
            if is_first_replica:
                mine.append(index)

        # Every rank holds all of the others. The largest goes first, each to the rank that has least.
        sizes = {
            index: 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
            for index, parameter in enumerate(parameters)
            if not isinstance(parameter, DTensor)
        }
        loads = [(0, owner) for owner in range(world_size)]
        for index in sorted(sizes, key=lambda index: (not parameters[index].requires_grad, -sizes[index])):
            load, owner = loads[0]
            heapq.heapreplace(loads, (load + sizes[index], owner))
            if owner == rank:
                mine.append(index)
        self.mine = sorted(mine)

    def weights(self, indices: Sequence[int]) -> tuple[list[int], list[Tensor]]:
        """What this rank holds of these parameters, less any that a lazy module has yet to make."""
        if self._all_plain:
            return list(indices), [self._parameters[index] for index in indices]
        made = [index for index in indices if not nn.parameter.is_lazy(self._parameters[index])]
        return made, [local(self._parameters[index]) for index in made]

    def gradients(self) -> tuple[list[int], list[Tensor]] | None:
        """This rank's share of `.grad`; None if a gradient is spread over the ranks in another way than its weights."""
        for index in self._distributed:
            parameter = self._parameters[index]
            if parameter.grad is not None and parameter.grad.placements != parameter.placements:  # type: ignore[attr-defined]
                return None
        found = {index: gradient for index in self.mine if (gradient := self._parameters[index].grad) is not None}
        return list(found), list(map(local, found.values()) if self._distributed else found.values())


def _place(parameter: DTensor) -> tuple[int, bool]:
    mesh = parameter.device_mesh
    # A mesh without rank 0 is one of several that hold the same values.
    shard, is_first_replica = 0, 0 in mesh.mesh
    for placement, size, coordinate in zip(parameter.placements, mesh.shape, mesh.get_coordinate() or (), strict=True):
        if placement.is_replicate():
            is_first_replica &= coordinate == 0
        else:
            shard = shard * size + coordinate
    return shard, is_first_replica
