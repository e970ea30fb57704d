"""DDP's wrapper, less its all-reduce."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from raygrad.torch_private import drop_reducer, forward_without_reducer


class Replica(torch.nn.Module):
    """Takes over from a DDP module, which has checked and broadcast the weights, and keeps the buffers in step.

    A comm hook that does nothing would still have DDP copy every gradient to its buckets and back.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        super().__init__()
        drop_reducer(ddp)
        self.module = ddp.module
        self._ddp = (ddp,)  # in a tuple, so that it is no submodule

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return forward_without_reducer(self._ddp[0], args, kwargs)

    def no_sync(self) -> Any:
        return self._ddp[0].no_sync()
