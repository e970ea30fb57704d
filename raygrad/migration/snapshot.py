"""A copy of a model and its optimizers in host memory, to go back to while the run goes on forward."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from raygrad.migration.groups import parameters_of
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.optim.state_dicts import pack_groups
from raygrad.stats.local import is_dtensor, local


class Snapshot:
    """This rank's weights, buffers and optimizer state. Every rank takes and restores its own, with no collective.

    The groups' settings are no part of it, so a schedule goes on from where it is.
    """

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        stepped = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        # By identity from the optimizers, since FSDP2 may have gathered copies in the model's places.
        self._weights = [(each, _Saved(each)) for each in stepped]
        self._buffers = {
            f"{path}.{name}": (layer, name, _Saved(buffer))
            for path, layer in model.named_modules()
            for name, buffer in layer.named_buffers(recurse=False)
        }
        known = set(stepped)
        if not any(map(is_dtensor, stepped)):  # an EMA teacher, say, changes with no optimizer
            self._weights += [(each, _Saved(each)) for each in model.parameters() if each not in known]
        self._states = [_save_state(_holder_of_state(optimizer)) for optimizer in optimizers]
        self._names: dict[torch.Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        for number, optimizer in enumerate(optimizers):
            places = enumerate(parameters_of(optimizer))
            unnamed = [(index, each) for index, each in places if is_dtensor(each) or each not in self._names]
            self._names |= {each: f"{number}:{index}" for index, each in unnamed}

    def weights(self) -> dict[str, torch.Tensor]:
        """The whole weights and buffers, which fit any world size. Under FSDP2 it is a collective."""
        return {name: saved.whole() for name, saved in self._named()}

    def replace_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Go back to these, from another snapshot's `weights`, in place of the ones that were taken."""
        for name, saved in self._named():
            if name in weights:
                saved.replace(weights[name])

    @torch.no_grad()
    def restore_model(self) -> None:
        """The weights and buffers alone."""
        for parameter, saved in self._weights:
            saved.copy_into(parameter)
        for layer, name, saved in self._buffers.values():
            buffer = getattr(layer, name)
            if buffer is not None and buffer.shape == saved.shape and _is_writable(buffer):
                saved.copy_into(buffer)
            else:
                setattr(layer, name, saved.rebuilt())

    @torch.no_grad()
    def restore(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Each of `optimizers` must be of the kind that it was when the snapshot was taken."""
        self.restore_model()
        for optimizer, state in zip(map(_holder_of_state, optimizers), self._states, strict=True):
            if isinstance(optimizer, ShardedOptimizer):
                optimizer.load_local_state_dict(state | {"param_groups": pack_groups(optimizer.param_groups)})
                continue
            optimizer.state.clear()
            for parameter, entries in state.items():
                optimizer.state[parameter] = {
                    key: value.rebuilt() if isinstance(value, _Saved) else copy.deepcopy(value)
                    for key, value in entries.items()
                }

    def _named(self) -> Iterator[tuple[str, "_Saved"]]:
        yield from ((self._names[parameter], saved) for parameter, saved in self._weights)
        yield from ((name, saved) for name, (*_, saved) in self._buffers.items())


class _Saved:
    def __init__(self, tensor: Any) -> None:
        self.shape, self._device = tensor.shape, tensor.device
        self._layout = (tensor.device_mesh, tensor.placements, tensor.stride()) if is_dtensor(tensor) else None
        self._values = local(tensor.detach()).to("cpu", copy=True)

    def copy_into(self, tensor: torch.Tensor) -> None:
        local(tensor.detach()).copy_(self._values)

    def whole(self) -> torch.Tensor:
        return self._values if self._layout is None else self._spread().full_tensor().cpu()

    def replace(self, whole: torch.Tensor) -> None:
        self.shape = whole.shape
        if self._layout is not None:
            from torch.distributed.tensor import distribute_tensor

            whole = distribute_tensor(whole, *self._layout[:2], src_data_rank=None)
        self._values = local(whole.detach()).to("cpu", copy=True)

    def rebuilt(self) -> Any:
        return (self._values if self._layout is None else self._spread()).to(self._device, copy=True)

    def _spread(self) -> Any:
        """On the mesh's device, where an offloaded tensor is not."""
        from torch.distributed.tensor import DTensor

        assert self._layout is not None
        mesh, placements, stride = self._layout
        return DTensor.from_local(self._values, mesh, placements, shape=self.shape, stride=stride)


def _is_writable(buffer: torch.Tensor) -> bool:
    """Not if it is expanded, or was made during a validation."""
    is_expanded = buffer.layout == torch.strided and 0 in buffer.stride()
    return not (is_expanded or buffer.is_inference())


def _holder_of_state(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """ZeroRedundancyOptimizer keeps this rank's state in another optimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


def _save_state(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    if isinstance(optimizer, ShardedOptimizer):
        return optimizer.local_state_dict()
    return {
        parameter: {
            key: _Saved(value) if torch.is_tensor(value) else copy.deepcopy(value) for key, value in state.items()
        }
        for parameter, state in optimizer.state.items()
    }
