"""Setting each parameter's old update rule beside its new one, for the calibration."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from raygrad.migration.adapter import Group, NeutralState, Response
from raygrad.migration.calibration import Comparison, Sums
from raygrad.migration.transfer import Transfer

_LONG_RUN = 100_000
# What stands in for the state of an optimizer that has not stepped yet.
_TYPICAL_STEP = 1000
_TYPICAL_SECOND_MOMENT = 1e-6


@dataclasses.dataclass
class Evidence:
    """The parameters that there is something to calibrate on. Those that Muon leaves to AdamW are kept apart."""

    main: list[Comparison] = dataclasses.field(default_factory=list)
    side: list[Comparison] = dataclasses.field(default_factory=list)
    by_group: dict[int, list[Comparison]] = dataclasses.field(default_factory=dict)


def reference_rates(groups: Sequence[Group]) -> list[float]:
    """The groups' rates, or their base rates while a schedule holds them all at 0."""
    rates = [float(group["lr"]) for group in groups]
    return rates if any(rates) else [float(group.get("initial_lr", 0.0)) for group in groups]


def gather_evidence(groups: Sequence[Group], transfer: Transfer, sums: Mapping[int, Sums]) -> Evidence:
    evidence, rates, source, target = Evidence(), reference_rates(groups), transfer.source, transfer.target.adapter
    numbers = [number for number, group in enumerate(groups) for _ in group["params"]]
    for index, totals in (sums or _typical_sums(transfer)).items():
        treatment, number = transfer.treatments.get(index), numbers[index]
        steps = (treatment.old_step, treatment.new_step) if treatment else (_TYPICAL_STEP, _TYPICAL_STEP)
        (old, old_group), (new, new_group) = source.routes[index], transfer.routes[index]
        facts = (source.shapes[index], totals.weight_rms)
        was = old.response(old_group, steps[0], *facts)
        # A new rule may grow bolder by itself, as RAdam does. Its rate is still open, so no cap on that applies.
        ages = [steps[1]] + [_LONG_RUN] * (source.adapter is not target)
        now = max((new.response({**new_group, "lr": 0.0}, age, *facts) for age in ages), key=lambda each: each.gain)
        comparison = Comparison(
            rates[number],
            totals,
            was if old is source.adapter else _of_side_rule(was, groups[number]),
            now if new is target else _of_side_rule(now, transfer.new.param_groups[number]),
            guessed=bool(treatment and not treatment.known.second_moment and source.adapter is not target),
        )
        (evidence.main if new is target else evidence.side).append(comparison)
        evidence.by_group.setdefault(number, []).append(comparison)
    return evidence


def _typical_sums(transfer: Transfer) -> dict[int, Sums]:
    """Between rules that normalize the gradient and ignore the weights, the scale of neither matters."""
    neutral, sums = NeutralState(second_moment=torch.tensor([_TYPICAL_SECOND_MOMENT], device="cpu")), {}
    for index, routes in enumerate(zip(transfer.source.routes, transfer.routes, strict=True)):
        old, new = (rule.response(group, _TYPICAL_STEP, transfer.source.shapes[index], 1.0) for rule, group in routes)
        if not (old.normalized and new.normalized) or any(rule.relative for rule, _ in routes):
            return {}
        sums[index] = Sums.total([Sums.terms(neutral, old, new, torch.ones(1, device="cpu")).tolist()])
    return sums


def _of_side_rule(response: Response, group: Group) -> Response:
    return dataclasses.replace(response, gain=response.gain * group["adamw_lr_ratio"])
