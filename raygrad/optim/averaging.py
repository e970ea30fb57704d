"""Compares the ranks' tensors: whether gradients arrive already averaged, and whether the weights start alike."""

import functools
import gc
import itertools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from raygrad.errors import ConfigurationError
from raygrad.log import logger
from raygrad.optim.peers import Peers
from raygrad.optim.piece import flat
from raygrad.torch_private import is_joined, parameters_of_reducer

_CHUNK = 1 << 18
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Equal gradients on this many steps are no coincidence.
_STEPS_BEFORE_HINT = 10


class Detector:
    """Gradients that are equal on all ranks need no averaging, whatever made them so.

    One step with unequal gradients settles the question for good. Equal ones settle it only where DDP wraps the
    parameters, since ranks may also just have seen the same batch; else they are compared again on the next step.
    """

    def __init__(self) -> None:
        self.verdict: bool | None = None
        self._equal_steps = 0
        self._wrapped: set[int] | None = None
        self._wrappers: weakref.WeakSet[DistributedDataParallel] | None = None

    def reconsider(self) -> None:
        """DDP does not reduce a parameter that was added or unfrozen after it was built."""
        self.verdict = self.verdict or None

    def wrapped(self, parameters: Sequence[Tensor]) -> list[bool]:
        """Whether DDP reduces each of these. Not a collective."""
        if self._wrapped is None:
            self._wrapped = {id(each) for ddp in self._find_wrappers(parameters) for each in parameters_of_reducer(ddp)}
        return [id(parameter) in self._wrapped for parameter in parameters]

    def refuse_join(self, parameters: Sequence[Tensor]) -> None:
        if any(map(is_joined, self._find_wrappers(parameters))):
            raise ConfigurationError(
                "A sharded optimizer cannot work under DDP's join(): a rank that has run out of data would still have "
                "to update its shard. Give every rank the same number of batches, as DistributedSampler does."
            )

    def _find_wrappers(self, parameters: Sequence[Tensor]) -> "weakref.WeakSet[DistributedDataParallel]":
        """A parameter does not know its wrapper, so this looks through all objects, once."""
        if self._wrappers is None:
            ours = set(parameters)
            self._wrappers = weakref.WeakSet(
                each
                for each in gc.get_objects()
                if issubclass(type(each), DistributedDataParallel)
                and getattr(each, "reducer", None) is not None
                and not ours.isdisjoint(each.parameters())
            )
        return self._wrappers

    def must_average(self, parameters: Sequence[Tensor], peers: Peers) -> bool:
        if self.verdict is not None:
            return self.verdict
        wrapped = all(self.wrapped(parameters))
        if not peers.all_equal(wrapped, *_fingerprints([parameter.grad for parameter in parameters])):
            self.verdict = True
        elif wrapped:
            self.verdict = False
        else:
            self._equal_steps += 1
            if self._equal_steps == _STEPS_BEFORE_HINT and peers.rank == 0:
                logger.info(
                    "Gradients reach the optimizer equal on all ranks. If your code averages them, pass "
                    "average_gradients=False to save comparing them on every step."
                )
        return bool(self.verdict)


def first_unequal(parameters: Sequence[Tensor], peers: Peers) -> Tensor | None:
    """The first whose weights are not the same on all ranks. A collective."""
    equal = peers.equal(_fingerprints([parameter.detach() for parameter in parameters]))
    return next(itertools.compress(parameters, ~equal), None)


def _fingerprints(tensors: Sequence[Tensor | None]) -> list[int]:
    """Exact, and sensitive to position: the bits as integers, weighted at random and summed modulo 2**64."""
    sums = []
    for tensor in tensors:
        total = torch.zeros((), dtype=torch.int64, device="cpu" if tensor is None else tensor.device)
        if tensor is not None and tensor.numel():
            values = flat(tensor)
            for chunk in values.view(_INTEGERS[values.itemsize]).split(_CHUNK):
                total = total * 1_000_003 + (chunk * _weights(chunk.device)[: len(chunk)]).sum() + 1
        sums.append(total)
    return [int(total) for total in sums]


@functools.cache
def _weights(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_CHUNK,), generator=generator, device="cpu") | 1).to(device)
