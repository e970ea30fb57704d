"""Alerts as incidents: a fault, together with what SpikeGuard did about it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from raygrad.health.alert import Alert
from raygrad.report import wording

# Gravest first.
FAULTS = {
    "nonfinite": "non-finite gradient",
    "silent_rank": "no progress",
    "replica_drift": "replica drift",
    "explosion": "exploding gradient",
    "vanishing": "vanishing gradient",
    "outlier_rank": "outlying gradients",
    "straggler": "slow steps",
}
ACTIONS = {
    "rank_dropped": "left that rank out",
    "clipped": "clipped the gradient",
    "skipped": "skipped the step",
    "rollback": "rolled back",
    "stopped": "stopped the run",
}
_GUARDED = ("nonfinite", "explosion")
_LAST_RESORTS = ("rollback", "stopped")  # these follow after the fault
# Alerts have no field for this, so it is read from their words. tests/report/test_incidents.py holds the two together.
_SUBJECT = re.compile("non-finite (loss|weights|gradient)|gradient spike")
_AFTERMATH_STEPS = 10
_LASTING_STEPS = 100  # of a fault that lasts this long, the guard then tells once in as many


@dataclass
class Incident:
    """The first alert is the fault, unless only the guard saw it. The others are the guard's."""

    alerts: list[Alert]

    @property
    def first(self) -> Alert:
        return self.alerts[0]

    @property
    def actions(self) -> list[str]:
        return list(dict.fromkeys(alert.kind for alert in self.alerts if alert.kind in ACTIONS))

    @property
    def handled(self) -> bool:
        return bool(self.actions) and "stopped" not in self.actions

    @property
    def what(self) -> str:
        alert = self.first
        if alert.kind not in ("nonfinite", *ACTIONS):
            return FAULTS.get(alert.kind, alert.kind.replace("_", " "))
        if subject := _SUBJECT.search(alert.message):
            return subject[0]
        return "high loss" if alert.kind in _LAST_RESORTS and alert.rank is None else FAULTS["nonfinite"]

    @property
    def is_nonfinite(self) -> bool:
        return self.what.startswith("non-finite")

    @property
    def title(self) -> str:
        """As in "Non-finite gradient on rank 3"."""
        return self.what.capitalize() + ("" if self.first.rank is None else f" on rank {self.first.rank}")

    @property
    def response(self) -> str:
        """As in "SpikeGuard skipped the step and rolled back"; empty if it did nothing."""
        skips = sum(alert.kind == "skipped" for alert in self.alerts)
        # A stop's own message gives the count that led to it, and one more step is under way by then.
        several = "steps" if "stopped" in self.actions else f"{skips:,} steps"
        phrases = ACTIONS | ({"skipped": f"skipped {several}"} if skips > 1 else {})
        done = [phrases[kind] for kind in self.actions]
        dropped = next((alert.rank for alert in self.alerts if alert.kind == "rank_dropped"), self.first.rank)
        if dropped is None or dropped != self.first.rank:
            done = [text.replace("that rank", "a rank" if dropped is None else f"rank {dropped}") for text in done]
        return f"SpikeGuard {wording.series(done)}" if done else ""

    @property
    def gravity(self) -> tuple[bool, bool, int, int]:
        """Sorts the one that a person should see first to the front."""
        kind = list(FAULTS).index(self.first.kind) if self.first.kind in FAULTS else len(FAULTS)
        return "stopped" not in self.actions, self.handled, kind, self.first.step


def gather(alerts: Iterable[Alert]) -> list[Incident]:
    """In the order of their steps. Skipping, clipping or dropping answers a fault only at that very step."""
    incidents: list[Incident] = []
    guarded: list[Incident] = []
    for alert in sorted(alerts, key=lambda alert: (alert.step, alert.kind in ACTIONS)):
        if alert.kind in ACTIONS and guarded and _answers(alert, guarded[-1]):
            guarded[-1].alerts.append(alert)
            continue
        incidents.append(Incident([alert]))
        # Weights are spoilt by a step that the guard let pass.
        if alert.kind in (*_GUARDED, *ACTIONS) and incidents[-1].what != "non-finite weights":
            guarded.append(incidents[-1])
    return incidents


def _answers(action: Alert, incident: Incident) -> bool:
    delay = action.step - incident.alerts[-1].step
    if action.kind in _LAST_RESORTS:
        return delay <= _AFTERMATH_STEPS or (action.kind == "stopped" and incident.alerts[-1].kind == "rollback")
    if incident.alerts[-1].kind not in ACTIONS:
        return delay == 0
    patience = _LASTING_STEPS if len(incident.alerts) >= _LASTING_STEPS else _AFTERMATH_STEPS
    same_rank = action.rank == incident.first.rank or None in (action.rank, incident.first.rank)
    return delay == 0 or (delay <= patience and same_rank)
