"""The adapters of the eleven built-in kinds."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from raygrad.migration.adapter import Adapter, Group, NeutralState, Place, Response, State, intake, jitter
from raygrad.migration.factors import Factors
from raygrad.migration.kinds import OptimizerKind
from raygrad.optim.lion import Lion
from raygrad.optim.muon import Muon, adamw_settings, takes_muon

Shape = tuple[int, ...]
_SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq")


def _filled(beta: float, step: int) -> float:
    """The share of a moving average that `step` values have filled. A count that was reset stands beside a full one."""
    return 1 - float(beta) ** step if step else 1.0


def _known(neutral: NeutralState) -> tuple[torch.Tensor, torch.Tensor, int]:
    assert neutral.momentum is not None and neutral.second_moment is not None and neutral.step is not None
    return neutral.momentum, neutral.second_moment, neutral.step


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
        second, peak = (state[key] / _filled(beta2, step) if key in state else None for key in _SECOND_MOMENTS)
        return NeutralState(state["exp_avg"] / _filled(beta1, step), second, step, peak=peak)

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        (momentum, second, step), (beta1, beta2) = _known(neutral), group["betas"]
        # From a count of 0, the next step's correction must not inflate the momentum more than the denominator.
        share = _filled(beta1, step) if step else min(1.0, (1 - beta1) / math.sqrt(1 - beta2))
        state = {"step": step, "exp_avg": momentum * share, "exp_avg_sq": second * _filled(beta2, step)}
        peak = second if neutral.peak is None else neutral.peak
        return state | ({"max_exp_avg_sq": peak * _filled(beta2, step)} if group.get("amsgrad") else {})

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
        for step in range(1, _known(neutral)[2] + 1):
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
        length = max(5.0, limit - 2 * step * beta2**step / _filled(beta2, step)) if step else 5.0
        if limit <= 5:  # it never turns adaptive
            return Response(jitter=jitter(beta1), normalized=False)
        rectifier = math.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
        return Response(rectifier, jitter(beta1), eps=group["eps"] / math.sqrt(_filled(beta2, step)))


class AdamaxAdapter(AdamAdapter):
    name = OptimizerKind.ADAMAX
    optimizer_class = torch.optim.Adamax
    estimate_worth = None

    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        step = int(state["step"])
        second = (state["exp_inf"] - group["eps"]).clamp_min_(0).div_(self._peak(group, step)).square_()
        return NeutralState(state["exp_avg"] / _filled(group["betas"][0], step), second, step)

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        (momentum, second, step), beta1 = _known(neutral), group["betas"][0]
        peak = second.sqrt().mul_(self._peak(group, step)).add_(group["eps"])
        return {"step": step, "exp_avg": momentum * _filled(beta1, max(step, 1)), "exp_inf": peak}

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        peak = self._peak(group, step)
        return Response(1 / peak, jitter(float(group["betas"][0])), eps=group["eps"] / peak)

    @staticmethod
    def _peak(group: Group, step: int) -> float:
        """About the largest magnitude among the normal values, of RMS 1, that the decaying maximum remembers."""
        remembered = min(max(step, 1), 1 / (1 - float(group["betas"][1])))
        return math.sqrt(1 + 1.1 * math.log(remembered))


class SGDAdapter(Adapter):
    name = OptimizerKind.SGD
    optimizer_class = torch.optim.SGD
    keeps_second_moment = False
    defaults: ClassVar[Mapping[str, Any]] = {"momentum": 0.9}
    shared: ClassVar[Mapping[str, str]] = {"fused": "fused"}
    cautious_lr = 1e-3
    takes_sparse_gradients = True

    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        return NeutralState(state["momentum_buffer"] / self._sum_of_weights(group) if group["momentum"] else None)

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        return {"momentum_buffer": _known(neutral)[0] * self._sum_of_weights(group)} if group["momentum"] else {}

    def memory(self, group: Group) -> float | None:
        return group["momentum"] or None

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        memory = group["momentum"]
        fresh = 1 - memory**2 if group["nesterov"] else None
        return Response(self._sum_of_weights(group), jitter(memory, fresh), False, intake=intake(memory, fresh))

    def spoils_gradients(self, group: Group) -> bool:
        return bool(group["nesterov"])  # the foreach step, a GPU's default, adds the momentum to it

    @staticmethod
    def _sum_of_weights(group: Group) -> float:
        return (1 - group["dampening"]) / (1 - group["momentum"]) if group["momentum"] else 1.0


class LionAdapter(Adapter):
    name = OptimizerKind.LION
    optimizer_class = Lion
    keeps_second_moment = False
    cautious_lr = 1.5e-5
    _UNFILLED = 0.55  # the memory is so long that a gradient seldom lasts to fill this share of it

    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        return NeutralState(state["exp_avg"])

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        return {"exp_avg": neutral.momentum}

    def memory(self, group: Group) -> float | None:
        return float(group["betas"][1])

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        # The sign's RMS is 1. Its mean is sqrt(2 / pi) times the blend's mean over the blend's noise.
        blend, memory = group["betas"]
        gain = math.sqrt(2 / math.pi) * (1 - blend * self._UNFILLED) / jitter(memory, fresh=1 - blend)
        return Response(gain, 1 / gain)

    def decoupled(self, group: Group) -> bool:
        return True


class RMSpropAdapter(Adapter):
    name = OptimizerKind.RMSPROP
    optimizer_class = torch.optim.RMSprop
    cautious_lr = 2e-5

    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        step = int(state["step"])
        second = state["square_avg"] / _filled(group["alpha"], step)
        if not group["momentum"]:
            return NeutralState(None, second, step)
        # The buffer sums gradients that were already divided by their RMS.
        scale = (state["square_avg"].sqrt() + group["eps"]) * (1 - group["momentum"])
        return NeutralState(state["momentum_buffer"] * scale, second, step)

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        momentum, second, step = _known(neutral)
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
        _, second, step = _known(neutral)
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


class MuonAdapter(Adapter):
    """For raygrad's Muon, and for torch's, which is the same with matrices only."""

    name = OptimizerKind.MUON
    optimizer_class = Muon
    keeps_second_moment = False
    elementwise = False
    shared: ClassVar[Mapping[str, str]] = {"adamw_betas": "adam_betas", "adamw_eps": "adam_eps"}
    _SINGULAR_VALUE = 0.9  # about what five Newton-Schulz steps leave, in place of 1

    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        return NeutralState(state["momentum_buffer"])

    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        return {"momentum_buffer": neutral.momentum}

    def memory(self, group: Group) -> float | None:
        return group["momentum"]

    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        rms = 0.2 if group["adjust_lr_fn"] == "match_rms_adamw" else 1 / math.sqrt(shape[1])
        blend = group["momentum"], 1 - group["momentum"] ** 2 if group["nesterov"] else None
        return Response(self._SINGULAR_VALUE * rms / jitter(*blend), jitter(*blend), intake=intake(*blend))

    def decoupled(self, group: Group) -> bool:
        return True

    def routes(self, group: Group) -> list[tuple[Adapter, Group]]:
        if "adamw_betas" not in group:
            return super().routes(group)
        rest = (AdamWAdapter(), adamw_settings(dict(group)))
        return [(self, group) if muon else rest for muon in takes_muon(dict(group))]


BUILT_IN = (
    AdamAdapter(),
    AdamWAdapter(),
    SGDAdapter(),
    LionAdapter(),
    RMSpropAdapter(),
    AdagradAdapter(),
    AdafactorAdapter(),
    MuonAdapter(),
    NAdamAdapter(),
    RAdamAdapter(),
    AdamaxAdapter(),
)
