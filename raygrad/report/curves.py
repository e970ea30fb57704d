"""The page's line charts: whole-model figures by step, and the events that are marked on them."""

from typing import Any

import numpy as np

from raygrad.migration.report import MigrationStatus
from raygrad.report import thinning
from raygrad.report.incidents import Incident
from raygrad.report.source import Source
from raygrad.report.status import FIGURES
from raygrad.report.wording import number
from raygrad.stats.record import Floats
from raygrad.values import printable

_MOST_POINTS = 4000  # in one chart
_MEAN_POINTS = 200
_MOST_STRETCHES = 200
_MOST_MARKS = 300


def charts(source: Source) -> list[dict[str, Any]]:
    """One for each figure that the run has."""
    every = [_chart(source, name) for name in FIGURES]
    return [chart for chart in every if chart["lines"]]


def _chart(source: Source, name: str) -> dict[str, Any]:
    lines, latest = [], []
    for optimizer in source.optimizers:
        steps, values = source.of_optimizer(name, optimizer)
        if not len(steps):
            continue
        latest.append(number(values[-1]))
        label = f"optimizer {optimizer}" if len(source.optimizers) > 1 else FIGURES[name]
        most = _MOST_POINTS // len(source.optimizers)
        lines.append({"label": label, "series": optimizer, "role": "figure", **_thinned(steps, values, most)})
        if len(source.optimizers) == 1:
            lines += _companions(source, name, steps, values)
    return {"name": name, "title": FIGURES[name].capitalize(), "latest": ", ".join(latest), "lines": lines}


def _companions(source: Source, name: str, steps: Floats, values: Floats) -> list[dict[str, Any]]:
    finite = np.isfinite(values)
    if name == "loss" and finite.sum() >= _MEAN_POINTS:
        starts = thinning.starts(int(finite.sum()), min(_MEAN_POINTS, int(finite.sum()) // 10))
        sizes = np.diff(starts, append=finite.sum())
        middles, means = (np.add.reduceat(column[finite], starts) / sizes for column in (steps, values))
        return [{"label": f"mean of {sizes.min()} steps", "role": "mean", "x": middles.astype(int), "y": means}]
    if name == "grad_norm" and (source.steps["clipped_grad_norm"] < 0.999 * source.steps["grad_norm"]).any():
        clipped = source.of_optimizer("clipped_grad_norm", source.optimizers[0])
        return [{"label": "after clipping", "role": "beside", **_thinned(*clipped, _MOST_POINTS)}]
    return []


def _thinned(steps: Floats, values: Floats, most: int) -> dict[str, Any]:
    finite = np.flatnonzero(np.isfinite(values))
    kept = finite[thinning.extremes(values[finite], most)]
    return {"x": steps[kept].astype(int), "y": values[kept]}


def nonfinite_stretches(source: Source) -> list[tuple[float, float]]:
    steps = source.steps["step"]
    return thinning.stretches(steps, source.nonfinite, np.ptp(steps) / _MOST_STRETCHES) if len(steps) else []


def marks(source: Source, anchors: dict[int, str]) -> list[dict[str, Any]]:
    """The gravest incidents, and the migrations that took place. `anchors` is by index of incident."""
    gravest = sorted(enumerate(source.incidents), key=lambda pair: pair[1].gravity)[:_MOST_MARKS]
    return [_incident_mark(incident, anchors.get(index)) for index, incident in gravest] + [
        {
            "step": report.step,
            "kind": "migration",
            "text": printable(f"{report.from_kind} to {report.to_kind}: {report.status}"),
            "anchor": "migrations",
        }
        for report in source.migrations[-_MOST_MARKS:]
        if report.step is not None and report.status in (MigrationStatus.COMMITTED, MigrationStatus.ROLLED_BACK)
    ]


def _incident_mark(incident: Incident, anchor: str | None) -> dict[str, Any]:
    alert = incident.first
    return {
        "step": alert.step,
        "kind": "handled" if incident.handled else "incident",
        "text": printable(". ".join(filter(None, [incident.title, incident.response]))),
        "anchor": anchor or "alerts",
        "rank": alert.rank,
        "parameter": alert.parameter and printable(alert.parameter),
    }
