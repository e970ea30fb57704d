"""A copy of a model and its optimizers in host memory, to go back to while the run goes on forward."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from raygrad.migration.groups import parameters_of
from raygrad.migration.pieces import is_dtensor
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.optim.state_dicts import pack_groups


class Snapshot:
    """This rank's weights, buffers and optimizer state. Every rank takes and restores its own: no collectives.

    The groups' settings are no part of it, so a schedule goes on from where it is.
    """

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        stepped = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        # By identity from the optimizers, since FSDP2 may have gathered copies in the model's places.
        self._weights = [(each, _Saved(each)) for each in stepped]
        self._buffers = [
            (layer, name, _Saved(buffer))
            for layer in model.modules()
            for name, buffer in layer.named_buffers(recurse=False)
        ]
        known = set(stepped)
        if not any(map(is_dtensor, stepped)):  # an EMA teacher, say, changes with no optimizer
            self._weights += [(each, _Saved(each)) for each in model.parameters() if each not in known]
        self._states = [_save_state(optimizer) for optimizer in optimizers]

    @torch.no_grad()
    def restore(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Each of `optimizers` must be of the kind that it was when the snapshot was taken."""
        for parameter, saved in self._weights:
            saved.copy_into(parameter)
        for layer, name, saved in self._buffers:
            buffer = getattr(layer, name)
            if buffer is not None and buffer.shape == saved.shape:
                saved.copy_into(buffer)
            else:
                setattr(layer, name, saved.rebuilt())
        for optimizer, state in zip(optimizers, self._states, strict=True):
            if isinstance(optimizer, ShardedOptimizer):
                optimizer.load_local_state_dict(state | {"param_groups": pack_groups(optimizer.param_groups)})
                continue
            optimizer.state.clear()
            for parameter, entries in state.items():
                optimizer.state[parameter] = {
                    key: value.rebuilt() if isinstance(value, _Saved) else copy.deepcopy(value)
                    for key, value in entries.items()
                }


class _Saved:
    def __init__(self, tensor: Any) -> None:
        self.shape, self._device = tensor.shape, tensor.device
        self._layout = (tensor.device_mesh, tensor.placements, tensor.stride()) if is_dtensor(tensor) else None
        self._values = _local(tensor).to("cpu", copy=True)

    def copy_into(self, tensor: torch.Tensor) -> None:
        _local(tensor).copy_(self._values)

    def rebuilt(self) -> torch.Tensor:
        values = self._values.to(self._device, copy=True)
        if self._layout is None:
            return values
        from torch.distributed.tensor import DTensor

        mesh, placements, stride = self._layout
        return DTensor.from_local(values, mesh, placements, shape=self.shape, stride=stride)


def _local(tensor: Any) -> torch.Tensor:
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


def _save_state(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    if isinstance(optimizer, ShardedOptimizer):
        return optimizer.local_state_dict()
    return {
        parameter: {
            key: _Saved(value) if torch.is_tensor(value) else copy.deepcopy(value) for key, value in state.items()
        }
        for parameter, state in optimizer.state.items()
    }
