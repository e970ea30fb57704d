"""Choosing each new group's rate and weight decay."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from raygrad.errors import ConfigurationError
from raygrad.migration.adapter import Adapter, Group
from raygrad.migration.calibration import Comparison, matched_factor, mean_old_gain
from raygrad.migration.evidence import Evidence, reference_rates
from raygrad.migration.schedulers import rescaled_rates
from raygrad.migration.target import Target

_FAR_ABOVE = 2.0


@dataclasses.dataclass
class Rates:
    factors: list[float]
    """Each group's new rate over its old."""
    choice: str
    settings: list[dict[str, Any]]
    """What changes in each new group."""
    notes: list[str]


def choose_rates(
    old: Sequence[Group], new: Sequence[Group], source: Adapter, target: Target, evidence: Evidence
) -> Rates:
    matched, side = matched_factor(evidence.main), matched_factor(evidence.side)
    factors, choice = _factors(old, source, target, matched or side)
    rates = Rates(
        factors, choice, [rescaled_rates(group, [factor]) for group, factor in zip(new, factors, strict=True)], []
    )
    if target.lr is not None and matched and max(factors) > _FAR_ABOVE * matched[0]:
        rates.notes.append(f"the rate is {max(factors) / matched[0]:.1f} times the calibrated one: the loss may rise")
    for number, settings in enumerate(rates.settings):
        if side and factors[number] and "adamw_lr_ratio" not in target.given(number):
            settings["adamw_lr_ratio"] = new[number]["adamw_lr_ratio"] * side[0] / factors[number]
        if "weight_decay" in new[number] and not target.groups:
            decay = _weight_decay(number, old, new[number], source, target, rates, evidence.by_group.get(number, []))
            settings["weight_decay"] = decay
    _note_decay(old, rates)
    return rates


def _factors(
    old: Sequence[Group], source: Adapter, target: Target, matched: tuple[float, str] | None
) -> tuple[list[float], str]:
    rates = reference_rates(old)
    first = next((rate for rate in rates if rate), 0.0)
    if target.lr is None and matched:
        return [matched[0]] * len(old), f"calibrated on the {matched[1]}"
    if target.lr is None and source is target.adapter:
        return [1.0] * len(old), "kept"
    if not first:
        raise ConfigurationError("Every group's rate is 0, so it has no scale to go by. Set a rate, then migrate.")
    if target.lr is None:
        # A warm-up may have only begun, and it is the schedule's peak that must be cautious.
        peak = max(float(group.get(name, 0.0)) for group in old for name in ("lr", "initial_lr", "max_lr"))
        factor = target.adapter.cautious_lr / peak
        return [factor] * len(old), "a cautious default: there was no state or gradient to calibrate on"
    if not isinstance(target.lr, Sequence):
        return [target.lr / first] * len(old), "given"
    if len(target.lr) != len(old) or any(given and not rate for given, rate in zip(target.lr, rates, strict=True)):
        raise ConfigurationError(
            f"lr={list(target.lr)} does not fit the groups, whose rates are {rates}. Give one number for the first "
            "group, or one for each, with 0 for a group whose rate is 0."
        )
    return [given / rate if rate else 1.0 for given, rate in zip(target.lr, rates, strict=True)], "given"


def _weight_decay(
    number: int,
    old: Sequence[Group],
    new: Group,
    source: Adapter,
    target: Target,
    rates: Rates,
    comparisons: Sequence[Comparison],
) -> float:
    decays = [float(group.get("weight_decay", 0.0)) for group in old]
    decay, factor = decays[number], rates.factors[number] or 1.0
    if "weight_decay" in target.arguments:  # groups that were spared the decay stay spared
        return target.arguments["weight_decay"] * (decay / max(decays) if any(decays) else 1.0)
    was_decoupled, is_decoupled = source.decoupled(old[number]), target.adapter.decoupled(new)
    if not decay or not (was_decoupled or is_decoupled) or (source is target.adapter and was_decoupled == is_decoupled):
        return decay
    if was_decoupled and is_decoupled:
        return decay / factor
    if is_decoupled:
        return decay * mean_old_gain(comparisons) / factor
    # An adaptive rule would blow an L2 term up wherever the gradient is small, and wipe those weights out.
    if not comparisons or any(each.new.normalized for each in comparisons):
        return 0.0
    return decay / (factor * comparisons[0].new.gain)


def _note_decay(old: Sequence[Group], rates: Rates) -> None:
    was = max(float(group.get("weight_decay", 0.0)) for group in old)
    now = max(settings.get("weight_decay", was) for settings in rates.settings)
    if was and not now:
        rates.notes.append(f"weight_decay {was:.3g} -> 0; give weight_decay= for one in the new kind's own terms")
    elif not math.isclose(was, now):
        rates.notes.append(f"weight_decay {was:.3g} -> {now:.3g}")
