"""The rates that the user's code works out by itself, which are still meant for the kind that it built."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

# How far, as a logarithm, a written rate may lie from the one before and still be the same schedule going on.
_LEAST_SLACK, _MOST_SLACK = 0.02, 0.25
# Calls of `follow` after a switch within which code that sets the rate on every step has done so.
_PROMPT = 3

Groups = Sequence[dict[str, Any]]


@dataclasses.dataclass
class CodeRates:
    """One optimizer's. It holds plain values only, so `dataclasses.asdict` of it goes into a checkpoint.

    Code may compute a rate anew (`= schedule(step)`), which needs the migrations' factor, or from the last one
    (`*= 0.9`), which has it already. Only the first makes the rate jump back to where it was before the switch.
    """

    built: list[float] = dataclasses.field(default_factory=list)
    """Each group's rate when the code built the optimizer."""
    factors: list[float] = dataclasses.field(default_factory=lambda: [1.0])
    """Each group's factor from all migrations since."""
    last: list[float] = dataclasses.field(default_factory=list)
    pace: float = 1.0
    """The last change that the code made, as a ratio."""
    computed_anew: bool = False
    looks: int = 0
    """Calls of `follow` since the switch."""
    has_switched: bool = False

    def factor(self, number: int) -> float:
        return self.factors[number if number < len(self.factors) else 0]

    def note_switch(self, factors: Sequence[float], groups: Groups) -> None:
        self.factors = [self.factor(number) * (factor or 1.0) for number, factor in enumerate(factors)]
        self.looks, self.has_switched = 0, True
        self.accept(groups)

    def accept(self, groups: Groups) -> None:
        """Take the groups' rates as they are."""
        self.last = rates_of(groups)

    def follow(self, groups: Groups) -> bool:
        """Rescale the rates that were computed anew since the last call. False if it is not sure that it did right."""
        rates, is_sure = rates_of(groups), True
        self.looks += 1
        written = [number for number, (was, now) in enumerate(zip(self.last, rates, strict=False)) if was != now > 0]
        if written:
            was, now, factor = self.last[written[0]], rates[written[0]], self.factor(written[0])
            rescale, is_sure = self._judge(was, now, factor)
            for number in written if rescale else ():
                groups[number]["lr"] *= self.factor(number)
            self.pace = groups[written[0]]["lr"] / was if was > 0 else self.pace
        self.accept(groups)
        return is_sure

    def _judge(self, was: float, now: float, factor: float) -> tuple[bool, bool]:
        """Whether to rescale, and whether that is sure."""
        if not self.computed_anew and (math.isclose(factor, 1) or math.isclose(now, was * self.pace)):
            return False, True
        if was <= 0:  # no multiple of 0 leaves it
            return True, True
        as_it_is, rescaled = (
            min(abs(math.log(rate / expected)) for expected in (was, was * self.pace)) for rate in (now, now * factor)
        )
        # People multiply by round numbers. A rate that is computed anew makes one only if the factor does.
        is_multiple = _is_round(now / was)
        if (is_multiple and not _is_round(1 / factor)) or as_it_is <= _LEAST_SLACK < rescaled:
            self.computed_anew = False
            return False, True
        if self.computed_anew:
            return True, True
        if is_multiple and self.looks > _PROMPT and as_it_is > rescaled:
            return factor < 1, False
        if as_it_is <= rescaled:
            return False, as_it_is <= _MOST_SLACK
        self.computed_anew = rescaled <= min(_LEAST_SLACK + abs(math.log(self.pace)), _MOST_SLACK)
        return self.computed_anew or factor < 1, self.computed_anew  # in doubt, the lower of the two


def rates_of(groups: Groups) -> list[float]:
    """A rate in a tensor counts as 0, since reading it at each step would wait for the device."""
    return [float(group["lr"]) if isinstance(group.get("lr"), float | int) else 0.0 for group in groups]


def _is_round(value: float) -> bool:
    return math.isclose(value, float(f"{value:.4g}"), rel_tol=1e-12)
