"""Adam and its relatives, which keep both moments and correct their start-up bias."""

import math
from collections.abc import Mapping
from typing import ClassVar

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
    intake,
    jitter,
)
from raygrad.migration.kinds import OptimizerKind

_SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq")


class AdamAdapter(Adapter):
    name = OptimizerKind.ADAM
    optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam
    shared: ClassVar[Mapping[str, str]] = {
        "betas": "adam_betas",
        "eps": "adam_eps",
        "amsgrad": "amsgrad",
        "fused": "fused",
    }
    estimate_worth: int | None = 8

    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        step, (beta1, beta2) = int(state["step"]), group["betas"]
        second, peak = (state[key] / filled(beta2, step) if key in state else None for key in _SECOND_MOMENTS)
        return NeutralState(state["exp_avg"] / filled(beta1, step), second, step, peak=peak)

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        (momentum, second, step), (beta1, beta2) = complete(neutral), group["betas"]
        # From a count of 0, the next step's correction must not inflate the momentum more than the denominator.
        share = filled(beta1, step) if step else min(1.0, (1 - beta1) / math.sqrt(1 - beta2))
        state = {"step": step, "exp_avg": momentum * share, "exp_avg_sq": second * filled(beta2, step)}
        peak = second if neutral.peak is None else neutral.peak
        return state | ({"max_exp_avg_sq": peak * filled(beta2, step)} if group.get("amsgrad") else {})

    def memory(self, group: Group) -> float | None:
        return float(group["betas"][0])

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        return Response(jitter=jitter(float(group["betas"][0])), eps=group["eps"], by_peak=group.get("amsgrad", False))


class AdamWAdapter(AdamAdapter):
    name = OptimizerKind.ADAMW
    optimizer_class = torch.optim.AdamW

    def decoupled(self, group: Group) -> bool:
        return True


class NAdamAdapter(AdamAdapter):
    name = OptimizerKind.NADAM
    optimizer_class = torch.optim.NAdam
    summary_keys = ("step", "mu_product")

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        product = 1.0
        for step in range(1, complete(neutral)[2] + 1):
            product *= self._mu(group, step)
            if product < 1e-45:  # zero in float32
                break
        return super().write(neutral, group, place) | {"mu_product": product}

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        beta1 = float(group["betas"][0])
        fresh = 1 - self._mu(group, step + 1) * beta1
        return Response(jitter=jitter(beta1, fresh), eps=group["eps"], intake=intake(beta1, fresh))

    @staticmethod
    def _mu(group: Group, step: int) -> float:
        return float(group["betas"][0]) * (1 - 0.5 * 0.96 ** (step * group["momentum_decay"]))


class RAdamAdapter(AdamAdapter):
    name = OptimizerKind.RADAM
    optimizer_class = torch.optim.RAdam
    estimate_worth = None  # a small count would put it back into its built-in warm-up

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        beta1, beta2 = map(float, group["betas"])
        limit = 2 / (1 - beta2) - 1
        length = max(5.0, limit - 2 * step * beta2**step / filled(beta2, step)) if step else 5.0
        if limit <= 5:  # it never turns adaptive
            return Response(jitter=jitter(beta1), normalized=False)
        rectifier = math.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
        return Response(rectifier, jitter(beta1), eps=group["eps"] / math.sqrt(filled(beta2, step)))


class AdamaxAdapter(AdamAdapter):
    name = OptimizerKind.ADAMAX
    optimizer_class = torch.optim.Adamax
    estimate_worth = None

    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        step = int(state["step"])
        second = (state["exp_inf"] - group["eps"]).clamp_min_(0).div_(self._peak(group, step)).square_()
        return NeutralState(state["exp_avg"] / filled(group["betas"][0], step), second, step)

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        (momentum, second, step), beta1 = complete(neutral), group["betas"][0]
        peak = second.sqrt().mul_(self._peak(group, step)).add_(group["eps"])
        return {"step": step, "exp_avg": momentum * filled(beta1, max(step, 1)), "exp_inf": peak}

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        peak = self._peak(group, step)
        return Response(1 / peak, jitter(float(group["betas"][0])), eps=group["eps"] / peak)

    @staticmethod
    def _peak(group: Group, step: int) -> float:
        """About the largest magnitude among the normal values, of RMS 1, that the decaying maximum remembers."""
        remembered = min(max(step, 1), 1 / (1 - float(group["betas"][1])))
        return math.sqrt(1 + 1.1 * math.log(remembered))
