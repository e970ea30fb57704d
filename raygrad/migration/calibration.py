"""The rate at which a new update rule disturbs the weights no more than the old one did."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from raygrad.migration.adapter import Response

MEASURES = ("update size", "curvature-weighted update size", "gradient noise")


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


def matched_factor(comparisons: Sequence[Comparison]) -> tuple[float, str] | None:
    """The largest factor on the rate that raises none of three measures, and the measure that binds.

    Each alone fails for some pair. The update's size misses where it lands; weighting it by v, which stands in for
    the curvature, misses flat directions; and both miss that momentum makes small steps add up.
    """
    old = _measures([(each.lr, each.sums, each.old) for each in comparisons])
    new = _measures([(each.lr, each.sums, each.new) for each in comparisons])
    if not all((*old, *new)):
        return None
    # Three digits make the rate the same at any world size, and leave it exactly as it was between like rules.
    factors = [float(f"{was / now:.3g}") for was, now in zip(old, new, strict=True)]
    return min(factors), MEASURES[factors.index(min(factors))]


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
