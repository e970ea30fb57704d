"""Undoing what a bad batch's forward pass did to the model's buffers, such as batch norm's running statistics."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from raygrad.optim.screen import may_be_set
from raygrad.probes.shares import local
from raygrad.torch_private import foreach_copy_

_Slot = tuple[nn.Module, str, torch.Size]


class Buffers:
    """Flat copies, one for each dtype, so that a GPU needs a few launches however many buffers there are."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [(layer, name) for layer in model.modules() for name, _ in layer.named_buffers(recurse=False)]
        self._saved: list[tuple[list[_Slot], Tensor]] = []

    @torch.no_grad()
    def save(self) -> None:
        found = defaultdict(list)
        for layer, name in self._places:
            if (buffer := _writable(layer, name)) is not None:
                found[buffer.dtype, buffer.device].append(((layer, name, buffer.shape), buffer.reshape(-1)))
        self._saved = [([slot for slot, _ in each], torch.cat([flat for _, flat in each])) for each in found.values()]

    @torch.no_grad()
    def restore_if(self, flag: Tensor) -> None:
        """A buffer that has changed its shape or dtype, as a cache may, stays as it is."""
        for slots, saved in self._saved if may_be_set(flag) else ():
            pairs = [
                (buffer, old)
                for (layer, name, shape), old in zip(
                    slots, saved.split([slot[2].numel() for slot in slots]), strict=True
                )
                if (buffer := _writable(layer, name)) is not None
                and (buffer.shape, buffer.dtype, buffer.device) == (shape, old.dtype, old.device)
            ]
            if pairs:
                buffers, olds = zip(*pairs, strict=True)
                now = torch.cat([buffer.reshape(-1) for buffer in buffers])
                chosen = torch.where(flag.to(now.device), torch.cat(olds), now).split([len(old) for old in olds])
                foreach_copy_(buffers, [flat.view(each.shape) for flat, each in zip(chosen, buffers, strict=True)])


def _writable(layer: nn.Module, name: str) -> Tensor | None:
    buffer = getattr(layer, name, None)
    if not isinstance(buffer, Tensor) or nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided:
        return None
    is_expanded = any(stride == 0 and size > 1 for stride, size in zip(buffer.stride(), buffer.shape, strict=True))
    return None if is_expanded or buffer.is_inference() else local(buffer)
