"""Rules that ask for a migration when something happens."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from raygrad.errors import ConfigurationError
from raygrad.health.alert import Alert
from raygrad.log import logger
from raygrad.migration.agenda import make_order, parse_order

# The monitors' kinds.
_ALERT_KINDS = ("nonfinite", "explosion", "vanishing", "outlier_rank", "replica_drift", "straggler", "silent_rank")


class OnPlateau:
    """Migrate to `to`, once, when a logged metric has not improved by `min_delta` in `patience` checks.

    It is checked after each validation, or after each epoch if the run has none. `options` are the migration's.
    """

    def __init__(
        self, monitor: str, to: str, *, patience: int = 3, min_delta: float = 0.0, mode: str = "min", **options: Any
    ) -> None:
        if mode not in ("min", "max") or patience < 1 or min_delta < 0:
            raise ConfigurationError(
                f"OnPlateau got mode={mode!r}, patience={patience} and min_delta={min_delta}. "
                "Give 'min' or 'max', 1 or more, and 0 or more."
            )
        self.monitor, self.patience, self.min_delta, self.mode = monitor, patience, min_delta, mode
        self.request = _checked(to, options)
        self.state = self.first_state()

    @staticmethod
    def first_state() -> dict[str, float]:
        return {"best": math.inf, "waited": 0}

    def has_plateaued(self, metrics: Mapping[str, Any]) -> bool:
        if self.monitor not in metrics:
            logged = ", ".join(metrics) or "nothing"
            logger.warning("OnPlateau cannot check %r, which has not been logged. Logged: %s.", self.monitor, logged)
            return False
        value = float(metrics[self.monitor]) * (1 if self.mode == "min" else -1)
        if value < self.state["best"] - self.min_delta:
            self.state = {"best": value, "waited": 0}
        else:
            self.state["waited"] += 1
        return self.state["waited"] >= self.patience


class OnAlert:
    """Migrate to `to`, once, when an alert of this kind, or of one of these, fires. It needs a monitor beside it."""

    def __init__(self, kind: str | Iterable[str], to: str, **options: Any) -> None:
        self.kinds = [kind] if isinstance(kind, str) else list(kind)
        if unknown := [each for each in self.kinds if each not in _ALERT_KINDS]:
            raise ConfigurationError(f"OnAlert cannot wait for {unknown[0]!r}. Use one of: {', '.join(_ALERT_KINDS)}.")
        self.request = _checked(to, options)

    def matches(self, alert: Alert) -> bool:
        return alert.kind in self.kinds


def _checked(to: str, options: dict[str, Any]) -> dict[str, Any]:
    request = options | {"to": to}
    parse_order(make_order("rule", request))
    return request
