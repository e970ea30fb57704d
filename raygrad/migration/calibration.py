"""The rate at which a new update rule disturbs the weights about as much as the old one did."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from raygrad.migration.adapter import NeutralState, Response

MEASURES = ("update size", "curvature-weighted update size", "gradient noise", "gradient noise in sharp directions")
# With less momentum, steps are larger and add up to less, so an equal size would be too timid.
SIZE_ALLOWANCE = 1.7
# A rule that does not normalize diverges beyond some rate, and is noisy well before.
UNNORMALIZED_CAUTION = 0.8
# Steps with no momentum overshoot, so weights that were trained by them are used to more noise than the rate says.
NOISE_ALLOWANCE = 1.05
# Weights that were trained with no second moment are not used to a rule that has one, and v is only an estimate.
ESTIMATE_CAUTION = 0.65


class Measures(NamedTuple):
    """Sums over elements. s is the gradient's RMS, and r is s after the rule has normalized it, if it does."""

    size: float  # r ** 2
    weighted: float  # s * r ** 2
    noise: float  # s * r


@dataclasses.dataclass(frozen=True)
class Sums:
    """One parameter's: the measures of the old rule and of the new, the second moment, and the squared weights."""

    old: Measures
    new: Measures
    second_moment: float
    weights: float
    elements: float

    @staticmethod
    def terms(neutral: NeutralState, old: Response, new: Response, weights: torch.Tensor) -> torch.Tensor:
        """A chunk's share, as a row that `total` takes."""
        assert neutral.second_moment is not None
        rms = neutral.second_moment.sqrt()
        peak = rms if neutral.peak is None else neutral.peak.sqrt()
        forms = [(each.normalized, each.eps, each.by_peak) for each in (old, new)]
        measures = {}
        for normalized, eps, by_peak in set(forms):
            divisor = (peak if by_peak else rms) + max(eps, torch.finfo(rms.dtype).tiny) if normalized else None
            answer = rms if divisor is None else torch.div(rms, divisor, out=divisor)
            product = rms * answer
            measures[normalized, eps, by_peak] = [answer @ answer, product @ answer, product.sum()]
        counted = [rms @ rms, weights @ weights, rms.new_full((), len(rms))]
        return torch.stack([*measures[forms[0]], *measures[forms[1]], *counted])

    @classmethod
    def total(cls, shares: Iterable[Sequence[float]]) -> "Sums":
        sums = list(map(math.fsum, zip(*shares, strict=True)))
        return cls(Measures(*sums[:3]), Measures(*sums[3:6]), *sums[6:])

    @property
    def weight_rms(self) -> float:
        return math.sqrt(self.weights / self.elements)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One parameter under the old rule and under the new, both at the old rate `lr`."""

    lr: float
    sums: Sums
    old: Response
    new: Response
    guessed: bool = False
    """Whether the kind changes on an estimated second moment."""


def matched_factor(comparisons: Sequence[Comparison]) -> tuple[float, str] | None:
    """The largest factor on the rate that keeps every measure within its margin, and the one that binds.

    Each alone fails for some pair. The update's size misses where it lands; weighting it by the gradient's RMS, which
    stands in for the curvature, misses flat directions; and both miss that momentum makes small steps add up.
    """
    old = _at_rate([(each.lr, each.sums.old, each.old) for each in comparisons])
    new = _at_rate([(each.lr, each.sums.new, each.new) for each in comparisons])
    if not all((*old, *new)):
        return None
    guessed = any(each.guessed for each in comparisons)
    margins = (ESTIMATE_CAUTION,) * len(MEASURES) if guessed else _margins(comparisons)
    # Three digits make the rate the same at any world size, and leave it exactly as it was between like rules.
    factors = [float(f"{margin * was / now:.3g}") for margin, was, now in zip(margins, old, new, strict=True)]
    return min(factors), MEASURES[factors.index(min(factors))] + (", with a margin for an estimate" if guessed else "")


def _margins(comparisons: Sequence[Comparison]) -> tuple[float, ...]:
    if all(each.new.normalized for each in comparisons):
        size = SIZE_ALLOWANCE
    else:
        size = UNNORMALIZED_CAUTION if any(each.old.normalized for each in comparisons) else 1.0
    noise = NOISE_ALLOWANCE if all(each.old.jitter == 1 > each.new.jitter for each in comparisons) else 1.0
    return size, size, noise, noise


def _at_rate(parameters: Sequence[tuple[float, Measures, Response]]) -> tuple[float, ...]:
    size = weighted = noise = sharp = 0.0
    for lr, measures, response in parameters:
        gain = lr * response.gain
        size += (gain * response.jitter) ** 2 * measures.size
        weighted += (gain * response.jitter) ** 2 * measures.weighted
        noise += gain * measures.noise
        sharp += gain * measures.noise * response.intake
    return math.sqrt(size), math.sqrt(weighted), noise, sharp


def mean_old_gain(comparisons: Sequence[Comparison]) -> float:
    """How far a term added to the gradient moved the weights at rate 1, where the gradient is large."""
    total = sum(each.sums.second_moment for each in comparisons)
    return sum(each.old.gain * each.sums.old.noise for each in comparisons) / total if total else 0.0
