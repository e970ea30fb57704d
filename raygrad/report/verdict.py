"""The verdict on a run: healthy, or what went wrong, where and when."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from raygrad.health.alert import Alert
from raygrad.migration.report import MigrationStatus
from raygrad.report.incidents import Incident
from raygrad.report.source import Source
from raygrad.report.wording import count, duration, series
from raygrad.store import tables
from raygrad.store.manifest import is_launched
from raygrad.values import Value, printable

Level = Literal["healthy", "recovered", "warning", "failed", "unknown"]

_IDLE_SECONDS = 1800  # longer than most validations
_MOST_MESSAGES = 3


@dataclass(frozen=True)
class Verdict(Value):
    """What a person should know first.

    Attributes:
        level: `healthy`: no alert. `recovered`: every incident was handled. `warning`: one was not, and training
            went on. `failed`: the run diverged, hangs, died or was stopped by SpikeGuard. `unknown`: no figures.
        headline: One sentence.
        details: The alerts' own words, and what else bears on the verdict.
        alert: The alert that the headline is about, if any.
    """

    level: Level
    headline: str
    details: list[str]
    alert: Alert | None = None

    def __str__(self) -> str:
        return "\n".join(map(printable, [f"{self.level.upper()}: {self.headline}", *self.details]))


def judge(source: Source) -> Verdict:
    level, headline, incident, details = _main_finding(source)
    if incident:
        shown = [*incident.alerts[: _MOST_MESSAGES - 1], *incident.alerts[_MOST_MESSAGES - 1 :][-1:]]
        details = [*(alert.message for alert in shown), *details]
    details += _others([other for other in source.incidents if other is not incident], incident is not None)
    return Verdict(level, headline, details + _caveats(source), incident.first if incident else None)


def _main_finding(source: Source) -> tuple[Level, str, Incident | None, list[str]]:
    ending = _bad_ending(source)
    for incident in source.incidents:
        if "stopped" in incident.actions and _is_current(incident, source):
            return "failed", _sentence(incident), incident, []
    cause = _lasting_cause(source)
    if cause and not cause.handled:
        return "failed", f"{_sentence(cause)} The run has not recovered.", cause, ending
    if hang := _current_hang(source):
        return "failed", _sentence(hang), hang, ending
    if ending:
        return "failed", ending[0], None, ending[1:] + _last_words(source)
    gravest = min(source.incidents, key=lambda incident: incident.gravity, default=None)
    if cause and _steps_since(cause.first, source):
        return "warning", f"{_sentence(cause)} The fault has not gone away.", cause, []
    if gravest:
        level: Level = "recovered" if gravest.handled else "warning"
        return level, _sentence(gravest), gravest, _sequel(gravest, source)
    if not source.attempt.monitored:
        return "unknown", "This run is not monitored.", None, ["GradientMonitor and WeightMonitor record its figures."]
    if not (recorded := len(source.steps["step"])):
        return "unknown", "No step is recorded" + (" yet." if source.state == "running" else "."), None, []
    if source.nonfinite.any():
        first = int(source.steps["step"][source.nonfinite][0])
        return "warning", f"Step {first:,} was not finite, and its alert is not in the run folder.", None, []
    if source.state == "running" and source.idle_seconds > _IDLE_SECONDS:
        return "warning", f"No alert in {count(recorded, 'step')}, but the run has gone quiet.", None, []
    return "healthy", f"No alert in {count(recorded, 'step')}.", None, []


def _sentence(incident: Incident) -> str:
    return f"{incident.title} at step {incident.first.step:,}." + f" {incident.response}." * bool(incident.response)


def _steps_since(alert: Alert, source: Source) -> int:
    return int((source.steps["step"] > alert.step).sum())


def _is_current(incident: Incident, source: Source) -> bool:
    """False if a later attempt took the run up again after it."""
    return incident.alerts[-1].step >= source.attempt.first_step


def _lasting_cause(source: Source) -> Incident | None:
    """The incident from which on no step has been finite."""
    steps, nonfinite = source.steps["step"], source.nonfinite
    # With several optimizers, one may diverge while the others go on.
    for optimizer in source.optimizers:
        its = source.steps["optimizer"] == optimizer
        if nonfinite[its][-1]:
            since = steps[its & (steps > steps[its & ~nonfinite].max(initial=-1))][0]
            causes = [one for one in source.incidents if one.is_nonfinite and one.first.step <= since]
            if causes:
                return causes[-1]
    return None


def _current_hang(source: Source) -> Incident | None:
    hangs = [incident for incident in source.incidents if incident.first.kind == "silent_rank"]
    if hangs and source.state != "finished" and not _steps_since(hangs[-1].first, source):
        return hangs[-1] if _is_current(hangs[-1], source) else None
    return None


def _bad_ending(source: Source) -> list[str]:
    when = "" if source.steps_done is None else f" after {count(source.steps_done, 'step')}"
    if source.state == "failed":
        return [f"Training ended with an error{when}.", "The job's own output has the traceback."]
    if source.state == "died":
        advice = "Look for the out-of-memory killer or a time limit."
        if is_launched(source.folder):
            advice = "If its launch is still running, that may restart it."
        return [f"The training process died{when}.", f"Process {source.attempt.pid} is gone. {advice}"]
    return []


def _last_words(source: Source) -> list[str]:
    return [f"The last alert was at {alert.message}" for alert in source.alerts[-1:]]


def _sequel(incident: Incident, source: Source) -> list[str]:
    later = source.steps["step"] > incident.alerts[-1].step
    if not incident.is_nonfinite or not later.any():
        return []
    bad = int((later & source.nonfinite).sum())
    outcome = f"of which {bad:,} {'was' if bad == 1 else 'were'} not finite" if bad else "all finite"
    return [f"Training went on for {count(int(later.sum()), 'more step')}, {outcome}."]


def _others(incidents: list[Incident], further: bool) -> list[str]:
    if not incidents:
        return []
    kinds = series([f"{what} ({amount:,})" for what, amount in Counter(one.what for one in incidents).most_common()])
    text = f"{count(len(incidents), 'other incident' if further else 'incident')}: {kinds}."
    if handled := sum(incident.handled for incident in incidents):
        text += f" SpikeGuard handled {handled:,}."
    return [text]


def _caveats(source: Source) -> list[str]:
    caveats = []
    for report in source.migrations:
        if report.status in (MigrationStatus.ABORTED, MigrationStatus.ROLLED_BACK):
            caveats = [f"A migration from {report.from_kind} to {report.to_kind} was {report.status}: {report.reason}"]
    if len(source.steps["step"]) and source.state != "running" and not tables.parts(source.folder, "ranks"):
        caveats.append("The folder lacks its table of ranks, and may lack alerts too. If it is a copy, copy it again.")
    if source.dropped_steps:
        caveats.append(f"Figures are missing for {count(source.dropped_steps, 'step')}, which no alert can cover.")
    has_gradients = not np.isnan(source.steps["grad_norm"]).all()
    if len(source.steps["step"]) and not has_gradients and not source.dropped_steps:
        caveats.append("No averaged gradient is recorded. GradientMonitor records it, under a strategy that has one.")
    if source.state == "running" and source.attempt.monitored and source.idle_seconds > _IDLE_SECONDS:
        caveats.append(f"The last figures are {duration(source.idle_seconds)} old.")
        if not source.attempt.is_local():
            caveats[-1] += f" Whether the job still lives can be seen only on its host, {source.attempt.host}."
    return caveats
