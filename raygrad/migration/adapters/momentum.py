"""The kinds that keep no second moment: SGD, Lion and Muon."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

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
    intake,
    jitter,
)
from raygrad.migration.adapters.adams import AdamWAdapter
from raygrad.migration.kinds import OptimizerKind
from raygrad.optim.lion import Lion
from raygrad.optim.muon import Muon, adamw_settings, takes_muon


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
        return {"momentum_buffer": complete(neutral)[0] * self._sum_of_weights(group)} if group["momentum"] else {}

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
