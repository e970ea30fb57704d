"""What a check may be told."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from raygrad.errors import ConfigurationError

_MOST_REPEATS = 1000


class Stencil(NamedTuple):
    weights: dict[int, float]  # by offset, in steps
    order: int
    side: int  # 0 if it looks both ways


STENCILS = {
    "forward": Stencil({1: 1, 0: -1}, order=1, side=1),
    "backward": Stencil({0: 1, -1: -1}, order=1, side=-1),
    "central": Stencil({1: 1 / 2, -1: -1 / 2}, order=2, side=0),
    "five-point": Stencil({1: 8 / 12, -1: -8 / 12, 2: -1 / 12, -2: 1 / 12}, order=4, side=0),
}


@dataclass(frozen=True, kw_only=True)
class GradientCheckConfig:
    """A gradient is right if its error is at most `absolute_tolerance + relative_tolerance * size`.

    Args:
        relative_tolerance: By default as tight as the dtype and the measured noise allow, and never above 5%.
        absolute_tolerance: By default set by the largest gradient, so that scaling the loss changes nothing.
        scheme: forward, backward, central or five-point.
        step: How far an element moves. By default it is searched for, starting from the dtype and the values' scale.
        points: At how many points to check.
        directions: The random directions for each tensor, besides that of its gradient.
        seed: Of the points and directions.
        ignore: Patterns, such as "teacher.*", for parameters that are not to be checked.
        trust_detach: Take each `.detach()` in a module's loss as meant, and hold its value constant.
    """

    relative_tolerance: float | None = None
    absolute_tolerance: float | None = None
    scheme: str = "central"
    step: float | None = None
    points: int = 1
    directions: int = 2
    seed: int = 0
    ignore: Sequence[str] = ()
    trust_detach: bool = False

    def __post_init__(self) -> None:
        for name in ("relative_tolerance", "absolute_tolerance", "step"):
            value = getattr(self, name)
            is_fit = _is_a(value, numbers.Real) and 0 <= value < math.inf and (value > 0 or name != "step")
            self._require(name, value is None or is_fit, "a finite, positive number, or None")
        for name in ("points", "directions"):
            value = getattr(self, name)
            is_fit = _is_a(value, numbers.Integral) and 1 <= value <= _MOST_REPEATS
            self._require(name, is_fit, f"a whole number from 1 to {_MOST_REPEATS}")
        self._require("seed", _is_a(self.seed, int) and 0 <= self.seed < 2**63, "a whole number from 0 to 2**63 - 1")
        self._require("scheme", self.scheme in list(STENCILS), f"one of {', '.join(STENCILS)}")
        are_patterns = isinstance(self.ignore, list | tuple) and all(isinstance(one, str) for one in self.ignore)
        self._require("ignore", are_patterns, 'a list of patterns, such as ["teacher.*"]')
        self._require("trust_detach", isinstance(self.trust_detach, bool), "True or False")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ConfigurationError(f"{name}={getattr(self, name)!r} cannot work: give {wanted}.")

    @property
    def stencil(self) -> Stencil:
        return STENCILS[self.scheme]

    def ignores(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.ignore)


def _is_a(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
