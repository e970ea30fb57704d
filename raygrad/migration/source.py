"""Reading the old optimizer's state in its neutral form, with the second moment estimated where it has none."""

import dataclasses
import math
from typing import NamedTuple

import torch

from raygrad.migration.adapter import Adapter, Group, NeutralState, Place, State, jitter
from raygrad.migration.factors import Factors
from raygrad.migration.groups import parameters_of
from raygrad.migration.pieces import chunks, dense_local, gradients_of, is_sharded, pieces_of, skip_flags, take

_LEAST_SHARE = 0.01
"""Of its parameter's mean, below which no estimated second moment lies."""


@dataclasses.dataclass(frozen=True)
class Known:
    """What the old optimizer knows of a parameter that it has stepped."""

    step: int | None
    momentum: bool
    second_moment: bool
    gradient: bool
    """Whether the last gradient is at hand."""


class Survey(NamedTuple):
    known: dict[int, Known]
    gradient_size: float
    excess: float
    """Above 0 if the gradient is too large for the momentum to have taken it in: a spike, whose step was skipped."""


def merge_surveys(surveys: list[Survey]) -> dict[int, Known]:
    """A parameter counts if any rank has stepped it. Zeroed, overflowed or spiking gradients do not serve."""
    size, excess = sum(survey.gradient_size for survey in surveys), sum(survey.excess for survey in surveys)
    usable = 0 < size < math.inf and excess <= 0
    merged: dict[int, Known] = {}
    for survey in surveys:
        for index, facts in survey.known.items():
            gradient = usable and facts.gradient and merged.get(index, facts).gradient
            merged[index] = dataclasses.replace(facts, gradient=gradient)
    return {
        index: each for index, each in sorted(merged.items()) if each.momentum or each.second_moment or each.gradient
    }


def routes_of(adapter: Adapter, optimizer: torch.optim.Optimizer) -> list[tuple[Adapter, Group]]:
    return [route for group in optimizer.param_groups for route in adapter.routes(group)]


class Source:
    """This rank's share of the old state. Nothing here alters it, and nothing is a collective."""

    def __init__(self, optimizer: torch.optim.Optimizer, adapter: Adapter, skipped: bool = False) -> None:
        self.adapter = adapter
        self.pieces = pieces_of(optimizer)
        self.routes = routes_of(adapter, optimizer)
        parameters = parameters_of(optimizer)
        self.shapes = [tuple((each if is_sharded(optimizer) else dense_local(each)).shape) for each in parameters]
        self.dtypes = [torch.promote_types(parameter.dtype, torch.float32) for parameter in parameters]
        self.devices = [parameter.device for parameter in parameters]
        self.factors: dict[int, Factors] = {}
        """Row and column means of the squared samples, for the parameters whose second moment is estimated."""
        self._states = {index: optimizer.state.get(piece.parameter) or {} for index, piece in self.pieces.items()}
        gradients = {} if skipped or any(skip_flags(optimizer)) else gradients_of(optimizer)
        spoilt = [rule.spoils_gradients(group) for rule, group in self.routes]
        self._gradients = {index: gradient for index, gradient in gradients.items() if not spoilt[index]}
        self._open: tuple[int, State, torch.Tensor | None] | None = None

    def survey(self) -> Survey:
        known, norms, excesses = {}, [], []
        for index in self.pieces:
            stepped = self._is_stepped(index)
            neutral = self._read(index, Place(self.shapes[index])) if stepped else NeutralState()
            if stepped or self.is_stateless(index):
                gradient = self._opened(index)[1] if neutral.second_moment is None else None
                known[index] = Known(
                    neutral.step, neutral.momentum is not None, neutral.second_moment is not None, gradient is not None
                )
                if gradient is not None:
                    norms.append(torch.linalg.vector_norm(gradient, dtype=self.dtypes[index]))
                    excesses += [] if neutral.momentum is None else self._excess(index, gradient)
        return Survey(known, sum(norm.item() for norm in norms), sum(excess.item() for excess in excesses))

    def is_stateless(self, index: int) -> bool:
        adapter, group = self.routes[index]
        return adapter.memory(group) is None and not adapter.keeps_second_moment

    def sample(self, known: dict[int, Known]) -> None:
        """Fill `factors` with this rank's share."""
        for index, facts in known.items():
            if facts.second_moment:
                continue
            shape = self.shapes[index]
            matrix = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))
            self.factors[index] = Factors.zeros(matrix, self.empty(index))
            if piece := self.pieces.get(index):
                for place in chunks(shape, piece.start, piece.stop, self.devices[index]):
                    self.factors[index].add(self._squares(index, place, self._read(index, place), facts), place.start)

    def neutral(self, index: int, place: Place, facts: Known) -> NeutralState:
        neutral = self._read(index, place)
        if not facts.second_moment:
            # One sample says little of its own element, and a small one would make a huge step. Rows and columns say
            # more, and the sample itself keeps an outlier from being underrated.
            factors = self.factors[index]
            estimate = factors.spread(place.start, place.count).lerp_(self._squares(index, place, neutral, facts), 0.25)
            # A row that this batch missed, a rare token's or a quiet unit's, may still have momentum, or wake up.
            estimate.clamp_(min=_LEAST_SHARE * factors.rows.mean())
            if neutral.momentum is not None and facts.gradient:
                torch.maximum(estimate, self._momentum_squares(index, neutral) / 4, out=estimate)
            neutral.second_moment = estimate
        return neutral

    def empty(self, index: int) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtypes[index], device=self.devices[index])

    def _excess(self, index: int, gradient: torch.Tensor) -> list[torch.Tensor]:
        """On the first chunk. Even if gradients alternate in sign, their mean keeps (1 - memory) / 2 of the last."""
        (adapter, group), piece = self.routes[index], self.pieces[index]
        if (place := next(chunks(self.shapes[index], piece.start, piece.stop, self.devices[index]), None)) is None:
            return []
        momentum, values = self._read(index, place).momentum, self._range(index, gradient, place)
        assert momentum is not None
        most = (momentum @ momentum) * (2 / (1 - (adapter.memory(group) or 0.0))) ** 2
        return [torch.where(most > 0, values @ values - most, 0)]

    def _squares(self, index: int, place: Place, neutral: NeutralState, facts: Known) -> torch.Tensor:
        """Squares whose mean is the gradient's second moment: of the last gradient, or else of the momentum."""
        if facts.gradient:
            gradient = self._opened(index)[1]
            assert gradient is not None
            return self._range(index, gradient, place).square()
        return self._momentum_squares(index, neutral)

    def _momentum_squares(self, index: int, neutral: NeutralState) -> torch.Tensor:
        adapter, group = self.routes[index]
        assert neutral.momentum is not None
        return (neutral.momentum / jitter(adapter.memory(group) or 0.0)).square_()

    def _read(self, index: int, place: Place) -> NeutralState:
        adapter, group = self.routes[index]
        state = {
            key: value if key in adapter.summary_keys else self._range(index, value, place)
            for key, value in self._opened(index)[0].items()
        }
        return adapter.read(state, group, place) if state else NeutralState()

    def _range(self, index: int, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        first = place.start - self.pieces[index].start if place.count else 0
        return take(tensor, first, place.count).to(self.dtypes[index])

    def _opened(self, index: int) -> tuple[State, torch.Tensor | None]:
        """The parameter's state and gradient as plain dense tensors, kept while its chunks are read."""
        if self._open is None or self._open[0] != index:
            entries = {key: value for key, value in self._states[index].items() if value is not None}
            state = {key: dense_local(value) if torch.is_tensor(value) else value for key, value in entries.items()}
            for key in self.routes[index][0].summary_keys:
                if torch.is_tensor(state.get(key)):  # a count goes to the host once, not once a chunk
                    state[key] = state[key].to(self.dtypes[index]) if state[key].ndim else state[key].item()
            self._open = (index, state, dense_local(self._gradients[index]) if index in self._gradients else None)
        return self._open[1:]

    def _is_stepped(self, index: int) -> bool:
        """A count of 0 may have been reset, or may stand beside the constant state that Adagrad starts with."""
        state = self._opened(index)[0]
        if state.get("step", 1):
            return bool(state)
        fresh = self.routes[index][1].get("initial_accumulator_value", 0)
        return any((value != fresh).any() for value in state.values() if torch.is_tensor(value))
