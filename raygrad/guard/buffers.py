"""Undoing what a bad batch's forward pass did to the model's buffers, such as batch norm's running statistics."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from raygrad.optim.screen import may_be_set
from raygrad.stats.local import local
from raygrad.torch_private import foreach_copy_

_CHUNK = 1 << 20  # values that are handled together, so that a GPU needs few launches and little room


class _Slot(NamedTuple):
    layer: nn.Module
    name: str
    shape: torch.Size


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._places = [(layer, name) for layer in model.modules() for name, _ in layer.named_buffers(recurse=False)]
        self._saved: list[tuple[list[_Slot], Tensor]] = []

    @torch.no_grad()
    def save(self) -> None:
        self._saved = []
        chunks: dict[object, list[tuple[_Slot, Tensor]]] = {}
        offset = 0
        for layer, name in self._places:
            if (buffer := _changeable(layer, name)) is not None:
                offset += buffer.numel()
                chunk = chunks.setdefault((buffer.dtype, buffer.device, offset // _CHUNK), [])
                chunk.append((_Slot(layer, name, buffer.shape), buffer.reshape(-1)))
        self._saved = [([slot for slot, _ in each], torch.cat([flat for _, flat in each])) for each in chunks.values()]

    @torch.no_grad()
    def restore_if(self, flag: Tensor) -> None:
        """A buffer that has changed its shape or dtype, as a cache may, stays as it is."""
        for slots, saved in self._saved if may_be_set(flag) else ():
            sizes = [slot.shape.numel() for slot in slots]
            buffers = [_still(slot, old) for slot, old in zip(slots, saved.split(sizes), strict=True)]
            now = torch.cat([buffer.reshape(-1) for buffer in buffers])
            chosen = torch.where(flag.to(now.device), saved, now, out=now).split(sizes)
            foreach_copy_(buffers, [flat.view(each.shape) for flat, each in zip(chosen, buffers, strict=True)])


def _still(slot: _Slot, old: Tensor) -> Tensor:
    """The buffer if it is of the saved kind, or else the saved values as a stand-in."""
    buffer = _changeable(slot.layer, slot.name)
    fits = buffer is not None and (buffer.shape, buffer.dtype, buffer.device) == (slot.shape, old.dtype, old.device)
    return buffer if buffer is not None and fits else old


def _changeable(layer: nn.Module, name: str) -> Tensor | None:
    buffer = getattr(layer, name, None)
    if not isinstance(buffer, Tensor) or nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided:
        return None
    is_table = not buffer.is_floating_point() and buffer.numel() >= _CHUNK  # a mask, or quantized weights
    is_expanded = any(stride == 0 and size > 1 for stride, size in zip(buffer.stride(), buffer.shape, strict=True))
    return None if is_table or is_expanded or buffer.is_inference() else local(buffer)
