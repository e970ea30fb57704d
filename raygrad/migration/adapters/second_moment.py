"""The kinds that by default keep a second moment alone: RMSprop, Adagrad and Adafactor."""

import math

import torch

from raygrad.migration.adapter import (
    Adapter,
    Group,
    NeutralState,
    Place,
    Response,
    Shape,
    State,
    complete,
    filled,
    jitter,
)
from raygrad.migration.factors import Factors
from raygrad.migration.kinds import OptimizerKind


class RMSpropAdapter(Adapter):
    name = OptimizerKind.RMSPROP
    optimizer_class = torch.optim.RMSprop
    cautious_lr = 2e-5

    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        step = int(state["step"])
        second = state["square_avg"] / filled(group["alpha"], step)
        if not group["momentum"]:
            return NeutralState(None, second, step)
        # The buffer sums gradients that were already divided by their RMS.
        scale = (state["square_avg"].sqrt() + group["eps"]) * (1 - group["momentum"])
        return NeutralState(state["momentum_buffer"] * scale, second, step)

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        momentum, second, step = complete(neutral)
        # RMSprop corrects no bias, so it gets the full average: any less would inflate its next steps.
        state = {"step": step, "square_avg": second}
        if group["momentum"]:
            state["momentum_buffer"] = momentum / ((second.sqrt() + group["eps"]) * (1 - group["momentum"]))
        return state | ({"grad_avg": torch.zeros_like(second)} if group["centered"] else {})

    def memory(self, group: Group) -> float | None:
        return group["momentum"] or None

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        return Response(1 / (1 - group["momentum"]), jitter(group["momentum"]), eps=group["eps"])


class AdagradAdapter(Adapter):
    name = OptimizerKind.ADAGRAD
    optimizer_class = torch.optim.Adagrad
    takes_sparse_gradients = True

    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        step = int(state["step"])
        gathered = (state["sum"] - group["initial_accumulator_value"]).clamp_min_(0)
        return NeutralState(None, gathered.div_(max(step, 1)), step)

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        _, second, step = complete(neutral)
        return {"step": step, "sum": (second * max(step, 1)).add_(group["initial_accumulator_value"])}

    def memory(self, group: Group) -> float | None:
        return None

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        root = math.sqrt(step + 1)
        floor = math.sqrt(group["initial_accumulator_value"]) + group["eps"]
        return Response(1 / (root * (1 + step * group["lr_decay"])), eps=floor / root)


class AdafactorAdapter(Adapter):
    name = OptimizerKind.ADAFACTOR
    optimizer_class = torch.optim.Adafactor
    summary_keys = ("step", "row_var", "col_var")
    cautious_lr = 1e-3
    elementwise = False
    factored = True
    relative = True

    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        if len(place.shape) < 2:
            return NeutralState(None, state["variance"], int(state["step"]))
        *_, height, width = place.shape
        factors = Factors(state["row_var"].reshape(-1, height, 1), state["col_var"].reshape(-1, 1, width))
        return NeutralState(None, factors.spread(place.start, place.count), int(state["step"]))

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        if neutral.factors is None:
            return {"step": neutral.step, "variance": neutral.second_moment}
        *stack, height, width = place.shape
        rows, columns = neutral.factors.rows.view(*stack, height, 1), neutral.factors.columns.view(*stack, 1, width)
        return {"step": neutral.step, "row_var": rows, "col_var": columns}

    def memory(self, group: Group) -> float | None:
        return None

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        capped = min(1.0, (step + 1) ** -0.5 / float(group["lr"])) if group["lr"] else 1.0
        return Response(max(group["eps"][1], weight_rms) * capped)

    def decoupled(self, group: Group) -> bool:
        return True
