"""Keeps the state of Adam's pieces in flat buffers, behind the per-parameter dicts that torch's users know."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raygrad.errors import ConfigurationError
from raygrad.optim.adam_state import AdamState
from raygrad.optim.piece import Piece
from raygrad.optim.shard import Shard

Family = tuple[torch.device, torch.dtype]


class Views(NamedTuple):
    """A piece's part of an AdamState, under torch's names."""

    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Moments:
    """The dicts in `optimizer.state` are the truth: whatever is put there is copied in before it is used.

    Attributes:
        states: One for each device and dtype that is stepped; nearly always just one.
        views: By parameter index.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._stamp: object = None
        self._families: dict[Family, list[Piece]] = {}
        self.states: dict[Family, AdamState] = {}
        self.views: dict[int, Views] = {}

    @torch.inference_mode(False)
    def follow(self) -> bool:
        """Make new buffers if the shard's pieces have changed. The dicts keep the old ones until `adopt`."""
        shard = self._shard
        if self._stamp is shard.stamp:
            return False
        families: dict[Family, list[Piece]] = {}
        for segment in shard.segments:
            families.setdefault((segment.device, segment.buffer_dtype), []).extend(segment.pieces)
        counts = self.steps() if self.states else torch.zeros(0)
        self._stamp = shard.stamp
        if families == self._families and len(counts) == len(shard.parameters):
            return False  # the weights have only moved within their device, as an RNN's may on every step
        self.states, self.views, self._families = {}, {}, families
        for (device, dtype), members in families.items():
            # On a GPU, odd sizes go last so that the others are aligned.
            pieces = sorted(members, key=lambda one: (one.weights.is_cuda and one.shape.numel() % 4 > 0, one.index))
            sizes = [piece.shape.numel() for piece in pieces]
            state = self.states[device, dtype] = AdamState.new(sum(sizes), len(shard.parameters), dtype, device)
            state.step[: len(counts)] = counts
            for piece, m, v in zip(pieces, state.m.split(sizes), state.v.split(sizes), strict=False):
                self.views[piece.index] = Views(state.step[piece.index], m.view(piece.shape), v.view(piece.shape))
        return True

    def clear(self) -> None:
        self._stamp, self._families, self.states, self.views = None, {}, {}, {}

    def steps(self) -> Tensor:
        """For each parameter. A family's own count is the truth for its members, and the others' follow it."""
        first, *others = self.states.values()
        if not others:
            return first.step
        counts = first.step.clone()
        for index, views in self.views.items():
            counts[index] = views.step
        return counts

    def adopt(self, piece: Piece, state: dict[str, Any]) -> None:
        """Have `state` hold the piece's views, with the values that it had, or zeros if it was empty."""
        views = self.views[piece.index]
        if (
            state.get("exp_avg") is views.exp_avg
            and state["exp_avg_sq"] is views.exp_avg_sq
            and state["step"] is views.step
        ):
            return
        if state and (missing := set(Views._fields) - state.keys()):
            raise ConfigurationError(
                f"This state is not Adam's: it lacks {', '.join(sorted(missing))}. Load it into the class that saved "
                "it, and change that with raygrad.migrate."
            )
        for key, view in zip(Views._fields, views, strict=True):
            state[key] = view.copy_(torch.as_tensor(state[key])) if key in state else view.zero_()

    def advance(self, used: NDArray[np.bool_], skip: Tensor | None) -> None:
        """Count a step for each used parameter, unless `skip` is set. The host does not wait for a GPU."""
        for (device, _), state in self.states.items():
            taken: Any = 1 if skip is None else 1 - skip.to(device)
            if not used.all():
                mask = torch.from_numpy(used)
                taken = taken * (mask.pin_memory() if device.type == "cuda" else mask).to(device, non_blocking=True)
            state.step += taken
