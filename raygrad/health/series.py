"""Running statistics of many series of gradient norms at once, each judged against its own recent level."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from raygrad.stats.gradient_statistics import HISTORY_LENGTH
from raygrad.stats.record import Floats

# The baseline is of the norm's logarithm, so that these are factors and no scale is special.
_MEMORY = 0.05  # the weight of the newest step
_WARM_UP = 5  # steps before anything is judged
_LEAST_JUMP = np.log(5)
_SPREADS = 7  # a jump must also be this many times the series' usual rise

# What a series remembers beside its history, with the values that it starts from.
STATE = {
    "count": 0,
    "min": np.inf,
    "max": -np.inf,
    "explosions": 0,
    "vanishings": 0,
    "nonfinite": 0,
    "baseline_count": 0,
    "baseline_level": 0.0,
    "baseline_spread": 0.0,
}


@dataclass(frozen=True)
class Thresholds:
    explosion: float | None = None  # None: judge by the series' own level
    vanishing: float = 1e-7


@dataclass(frozen=True)
class Verdict:
    """One step of every series. Row 0 is the averaged gradient, and row 1 + r is rank r's own."""

    norms: Floats
    jump: Floats  # the logarithm of norm / recent level; 0 where there is no level yet
    severity: Floats  # the jump as a multiple of the least that counts as an explosion
    exploded: NDArray[np.bool_]  # finite norms only
    vanished: NDArray[np.bool_]


class NormSeries:
    def __init__(self, shape: tuple[int, int], thresholds: Thresholds) -> None:
        self.thresholds = thresholds
        self.state = {name: np.full(shape, start) for name, start in STATE.items()}
        # A ring: a series' finite norm number n lies at n % HISTORY_LENGTH.
        self.history = np.zeros((*shape, HISTORY_LENGTH))
        self._ring_starts = np.arange(0, self.history.size, HISTORY_LENGTH).reshape(shape)

    def add(self, norms: Floats, overflow: bool = False, slack: float = 1.0) -> Verdict:
        """Record one step.

        With `overflow`, an infinite norm is a loss scaler's doing and no explosion. A norm may be `slack` times larger
        than otherwise before it is one.
        """
        state = self.state
        finite, nonfinite = np.isfinite(norms), np.isinf(norms)
        vanished = norms < self.thresholds.vanishing
        jump, severity = self._judge(norms, finite & ~vanished & (norms > 0), slack)
        limit = self.thresholds.explosion
        exploded = severity > 1 if limit is None else finite & (norms > limit)

        np.put(self.history, (self._ring_starts + state["count"] % HISTORY_LENGTH)[finite], norms[finite])
        np.minimum(state["min"], norms, out=state["min"], where=finite)
        np.maximum(state["max"], norms, out=state["max"], where=finite)
        state["count"] += finite
        state["nonfinite"] += nonfinite
        state["vanishings"] += vanished
        state["explosions"] += exploded if overflow else exploded | nonfinite
        return Verdict(norms, jump, severity, exploded, vanished)

    def _judge(self, norms: Floats, usable: NDArray[np.bool_], slack: float) -> tuple[Floats, Floats]:
        count, level, spread = (self.state[f"baseline_{name}"] for name in ("count", "level", "spread"))
        logarithm = np.log(norms, out=level.copy(), where=usable)
        np.copyto(level, logarithm, where=count == 0)
        jump = logarithm - level
        share = 1 / (count + 1)
        # A young baseline knows its spread poorly, so it asks for more.
        least = np.maximum(_LEAST_JUMP, _SPREADS * spread) * (1 + _WARM_UP * share)
        severity = jump / (least + np.log(slack)) * (count >= _WARM_UP)

        # A spike moves the baseline no further than an ordinary step could. A lasting change is adopted in time.
        reach = np.maximum(1, 3 * spread)
        pull = np.minimum(jump, reach)
        np.maximum(pull, -reach, out=pull, where=count >= _WARM_UP)
        weight = np.maximum(share, _MEMORY) * usable
        level += weight * pull
        # Only rises count: norms fall fast early in training, and that says nothing of how far they may jump.
        spread += weight * (2 * np.maximum(pull, 0) - spread)
        count += usable
        return jump, severity
