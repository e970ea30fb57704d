"""The range of one parameter that this rank updates."""

import torch
from torch import Tensor


def real(tensor: Tensor) -> Tensor:
    """torch's optimizers treat a complex tensor as its real and imaginary parts, and so does the layout."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def flat(tensor: Tensor) -> Tensor:
    """Row-major and contiguous: a view where possible."""
    return real(tensor).contiguous().view(-1)


def stepped_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision is too coarse to take small updates, so those go to a float32 master copy."""
    return torch.promote_types(dtype.to_real(), torch.float32)


class Piece:
    """Elements `start` to `stop` of `parameter`, in row-major order.

    Attributes:
        index: The parameter's place among all of the optimizer's.
        group: The index of its group.
        position: Its place in that group.
        shape: The parameter's if the piece is all of it, else flat. Never 0-dim, which marks a scalar of the state.
        weights: A view of the range.
        master: The float32 copy of half-precision weights.
    """

    __slots__ = ("group", "index", "is_whole", "master", "parameter", "position", "shape", "start", "stop", "weights")

    def __init__(self, parameter: Tensor, index: int, group: int, position: int, start: int, stop: int) -> None:
        self.parameter, self.index, self.group, self.position = parameter, index, group, position
        self.start, self.stop = start, stop
        shape = real(parameter).shape
        self.is_whole = stop - start == shape.numel()
        self.shape = shape if self.is_whole and shape else torch.Size([stop - start])
        self.master: Tensor | None = None
        self.weights: Tensor

    @property
    def tensor(self) -> Tensor:
        """What the update rule works on."""
        return self.weights if self.master is None else self.master

    def of(self, whole: Tensor) -> Tensor:
        """The same range of a tensor that is shaped like the parameter. Contiguous, and a view where possible."""
        if self.is_whole and whole.shape == self.shape:
            return whole.contiguous()
        return flat(whole)[self.start : self.stop].view(self.shape)

    def bind(self, flat_weights: Tensor, master: Tensor | None) -> None:
        self.weights = flat_weights[self.start : self.stop].view(self.shape)
        dtype = stepped_dtype(self.weights.dtype)
        if dtype != self.weights.dtype:
            self.master = self.weights.to(dtype) if master is None else master.to(self.weights.device)

    def refresh_master(self) -> None:
        """Take in the weights that no longer are the master's rounding: they were edited from outside."""
        if self.master is None:
            return
        rounded, weights = self.master.to(self.weights.dtype), self.weights
        # On the CPU, looking first costs a fraction of `where`. On a GPU it would wait.
        if not (weights.is_cpu and (rounded.view(torch.int16).numpy() == weights.view(torch.int16).numpy()).all()):
            torch.where(rounded == weights, self.master, weights, out=self.master)
