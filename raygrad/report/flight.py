"""What the page shows of an incident's flight record: the rank against its peers, and its parameters that moved."""

from typing import Any

import numpy as np

from raygrad.health.alert import Alert
from raygrad.report import thinning
from raygrad.report.source import Source
from raygrad.stats.record import Floats
from raygrad.store import files, flights
from raygrad.values import printable

_MOST_PARAMETERS = 16
_STEPS_BEFORE, _STEPS_AFTER = 99, 20


def steps_around(alert: Alert) -> Floats:
    return np.arange(max(0, alert.step - _STEPS_BEFORE), alert.step + _STEPS_AFTER + 1.0)


def among_peers(source: Source, alert: Alert, own_norms: Floats) -> dict[str, Any] | None:
    """Whole gradients around the alert. `own_norms` is [rows, (step, rank, norm)]."""
    steps = steps_around(alert)
    near = own_norms[(own_norms[:, 0] >= steps[0]) & (own_norms[:, 0] <= steps[-1])]
    if np.isnan(near[:, 2]).all():
        return None
    steps, columns = np.unique(near[:, 0], return_inverse=True)
    norms = np.full((int(max(near[:, 1].max(), alert.rank or 0)) + 1, len(steps)), np.nan)
    norms[near[:, 1].astype(int), columns] = near[:, 2]
    chart: dict[str, Any] = {"x": steps.astype(int)}
    if alert.rank is not None:
        chart["own"] = norms[alert.rank]
    if len(others := np.delete(norms, [] if alert.rank is None else [alert.rank], axis=0)):
        others[np.isinf(others)] = np.nan
        chart |= {"least": np.fmin.reduce(others), "most": np.fmax.reduce(others)}
    if len(norms) > 1:
        chart["averaged"] = source.at(steps, "grad_norm")
    return chart


def parameters(source: Source, alert: Alert) -> dict[str, Any] | None:
    """A heat map of the named rank's own gradient, or else of the averaged one."""
    if not (path := flights.find(source.folder, source.manifest, alert.step)):
        return None
    table = flights.read(path, [alert.rank])
    ranks, rows = files.numbers(table, "rank"), source.indices(table["parameter"])
    chosen = (np.isnan(ranks) if alert.rank is None else ranks == alert.rank) & (rows >= 0)
    if not chosen.any():
        return None
    steps, columns = np.unique(files.numbers(table, "step")[chosen].astype(int), return_inverse=True)
    norms = np.full((len(source.parameters), len(steps)), np.nan)
    norms[rows[chosen], columns] = files.numbers(table, "grad_norm")[chosen]
    shown = _most_moved(norms, source.parameters.index(alert.parameter) if alert.parameter in source.parameters else -1)
    values = {"title": "Gradient norm", "edges": np.r_[steps, steps[-1] + 1], "values": norms[shown].ravel()}
    labels = [printable(source.parameters[row]) for row in shown]
    return {"labels": labels, "perRow": 1, "maps": [values], "nonfinite": bool(np.isinf(norms[shown]).any())}


def _most_moved(norms: Floats, named: int) -> list[int]:
    """In the model's order. Of those that moved alike, as all that are not finite do, the nearest to the named one."""
    with np.errstate(divide="ignore", invalid="ignore"):
        moved = np.abs(np.log(norms[:, -1] / thinning.finite_median(norms, axis=1)[:, 0]))
    moved = np.where(np.isinf(norms[:, -1]), np.inf, np.nan_to_num(moved, nan=0))
    rows = np.flatnonzero(~np.isnan(norms).all(axis=1))
    order = np.lexsort([np.abs(rows - named), -moved[rows], rows != named])
    return sorted(rows[order[:_MOST_PARAMETERS]].tolist())
