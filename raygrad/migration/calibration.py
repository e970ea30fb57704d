"""The rate at which a new update rule disturbs the weights no more than the old one did."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from raygrad.migration.adapter import Response

MEASURES = ("update size", "curvature-weighted update size", "gradient noise")
# A rule with less momentum takes larger steps that add up to less, so an equal size would be too timid.
SIZE_ALLOWANCE = 1.4
# Weights that were trained with no second moment are not used to a rule that has one, and v is only an estimate.
ESTIMATE_CAUTION = 0.5


class Sums(NamedTuple):
    """Sums over a parameter's elements, of powers of the gradient's second moment v and of the weights w."""

    elements: float
    root: float  # sqrt(v)
    second: float  # v
    square: float  # v ** 2
    weights: float  # w ** 2

    @staticmethod
    def terms(second_moment: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        root = second_moment.sqrt()
        return torch.stack([root.sum(), root @ root, second_moment @ second_moment, weights @ weights])

    @classmethod
    def total(cls, shares: Iterable["Sums"]) -> "Sums":
        return cls(*map(math.fsum, zip(*shares, strict=True)))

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
    """The largest factor on the rate that keeps three measures within their margins, and the one that binds.

    Each alone fails for some pair. The update's size misses where it lands; weighting it by v, which stands in for
    the curvature, misses flat directions; and both miss that momentum makes small steps add up.
    """
    old = _measures([(each.lr, each.sums, each.old) for each in comparisons])
    new = _measures([(each.lr, each.sums, each.new) for each in comparisons])
    if not all((*old, *new)):
        return None
    guessed = any(each.guessed for each in comparisons)
    margins = (ESTIMATE_CAUTION,) * 3 if guessed else (SIZE_ALLOWANCE, SIZE_ALLOWANCE, 1.0)
    # Three digits make the rate the same at any world size, and leave it exactly as it was between like rules.
    factors = [float(f"{margin * was / now:.3g}") for margin, was, now in zip(margins, old, new, strict=True)]
    return min(factors), MEASURES[factors.index(min(factors))] + (", halved" if guessed else "")


def _measures(parameters: Sequence[tuple[float, Sums, Response]]) -> tuple[float, float, float]:
    size = weighted = noise = 0.0
    for lr, sums, response in parameters:
        gain = lr * response.gain
        size += (gain * response.jitter) ** 2 * (sums.elements if response.normalized else sums.second)
        weighted += (gain * response.jitter) ** 2 * (sums.second if response.normalized else sums.square)
        noise += gain * (sums.root if response.normalized else sums.second)
    return math.sqrt(size), math.sqrt(weighted), noise


def mean_gain(parameters: Sequence[tuple[Sums, Response]]) -> float:
    """How far a term added to the gradient moves the weights at rate 1, where the gradient is large."""
    total = sum(sums.second for sums, _ in parameters)
    return _measures([(1.0, sums, response) for sums, response in parameters])[2] / total if total else 0.0
