"""Turning steps into the rows of the run folder's tables."""

import json
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from raygrad.health.alert import Alert
from raygrad.health.watch import Reading
from raygrad.stats import record, step
from raygrad.stats.record import Floats
from raygrad.stats.step import StepFigures
from raygrad.store import flights
from raygrad.store.tables import SCHEMAS, TableWriter

# Parameters have a row a step until DETAILED_STEPS, and a row a window after.
DETAILED_STEPS = 1000
WINDOW = 100
FLIGHT_STEPS = 100
_MOST_FLIGHT_RECORDS = 100
_REPEAT_STEPS = 10
_CLIP_EPSILON = 1e-6  # torch's, in clip_grad_norm_


def whole_model_row(figures: StepFigures, reading: Reading, weights: Floats | None) -> dict[str, float]:
    norm, clipped, update_ratio = reading.norms[0, -1], np.nan, np.nan
    if figures.clip_limit is not None and norm < np.inf:
        clipped = norm * min(1, figures.clip_limit / (norm + _CLIP_EPSILON))
    elif step.CLIPPED_SQUARE in figures.sums:
        clipped = np.sqrt(figures.sums[step.CLIPPED_SQUARE][0])
    if step.UPDATE_SQUARES in figures.sums:
        update_ratio = float(_ratio(figures.sums[step.UPDATE_SQUARES].sum(axis=1)))
    return {
        "step": figures.step,
        "epoch": figures.epoch,
        "optimizer": figures.optimizer,
        "ranks": len(figures.per_rank),
        "loss": figures.per_rank[:, step.LOSS].mean() if len(figures.per_rank) == len(reading.norms) - 1 else np.nan,
        "lr": figures.lr,
        "grad_norm": norm,
        "clipped_grad_norm": clipped,
        "noise_scale": reading.noise_scale,
        "loss_scale": figures.loss_scale or np.nan,
        "weight_norm": np.nan if weights is None else np.sqrt(record.squared_norm(weights).sum()),
        "update_ratio": update_ratio,
    }


def _ratio(squares: Floats) -> Floats:
    return np.sqrt(squares[0] / np.where(squares[1] > 0, squares[1], np.nan))


class History:
    def __init__(self, folder: Path, attempt: int, parameters: Sequence[str]) -> None:
        self._folder, self._attempt = folder, attempt
        self._names = pa.array(parameters)
        self._writers = {name: TableWriter(folder, name, attempt) for name in SCHEMAS if name != "incidents"}
        self._rows: dict[str, list[Floats]] = {"steps": [], "ranks": [], "parameters": []}  # numbers, until a flush
        self._window: list[tuple[int, Floats, Floats | None, Floats | None]] = []
        self._flight: deque[tuple[int, Floats]] = deque(maxlen=FLIGHT_STEPS)
        self._incidents: dict[int, list[tuple[int, Floats]]] = {}
        self._last_alerts: dict[tuple[str, int | None], int] = {}
        self._flight_steps: set[int] = set()

    def add(self, figures: StepFigures, reading: Reading, weights: Floats | None, row: dict[str, float]) -> None:
        self._rows["steps"].append(np.array([list(row.values())]))
        steps = np.full(len(figures.per_rank), figures.step)
        self._rows["ranks"].append(np.column_stack([steps, figures.per_rank, reading.norms[1 + figures.ranks, -1]]))
        norms = reading.norms[:, : len(self._names)].copy()
        self._flight.append((figures.step, norms))
        self._window.append((figures.step, norms[0].copy(), weights, figures.sums.get(step.UPDATE_SQUARES)))
        if figures.step < DETAILED_STEPS or (figures.step + 1) % WINDOW == 0 or len(self._window) == WINDOW:
            self.close_window()
        for subject in step.HISTOGRAMS:
            if subject in figures.sums:
                counts = figures.sums[subject]
                filled = np.flatnonzero(counts.any(axis=1))
                columns = {"parameter": self._names.take(filled), "counts": counts[filled].tolist()}
                self._writers["histograms"].append(
                    {"step": [figures.step] * len(filled), "of": [subject] * len(filled), **columns}
                )

    def add_alert(self, alert: Alert) -> None:
        row = alert.to_dict() | {"sample_ids": None if alert.sample_ids is None else json.dumps(alert.sample_ids)}
        self._writers["alerts"].append({name: [value] for name, value in row.items()})
        # SpikeGuard reports each step of a lasting fault, which would use up the records.
        is_repeat = alert.step - self._last_alerts.get((alert.kind, alert.rank), -np.inf) <= _REPEAT_STEPS
        self._last_alerts[alert.kind, alert.rank] = alert.step
        if self._flight and not is_repeat and len(self._flight_steps) < _MOST_FLIGHT_RECORDS:
            self._flight_steps.add(alert.step)  # the alerts of one step share a record
            self._incidents[alert.step] = list(self._flight)

    def close_window(self) -> None:
        if self._window:
            self._rows["parameters"].append(self._window_rows())
            self._window = []

    def _window_rows(self) -> Floats:
        """One row a parameter: the mean and extremes of its gradient's norm, and its newest and extreme weights."""
        steps, norms, weights, updates = zip(*self._window, strict=True)
        nothing = np.full(len(self._names), np.nan)
        stacked = np.array(norms)
        finite = np.isfinite(stacked)
        most = np.fmax.reduce(stacked)
        mean = np.divide(
            stacked.sum(axis=0, where=finite), finite.sum(axis=0), out=most.copy(), where=finite.any(axis=0)
        )
        columns = [np.arange(len(nothing)), np.full(len(nothing), len(steps)), mean, np.fmin.reduce(stacked), most]

        if measured := [records for records in weights if records is not None]:
            newest, window = record.figures(measured[-1]), np.array(measured)
            extremes = record.figures(record.merge(window)) if len(window) > 1 else newest
            nonfinite = window[..., record.NONFINITE].max(axis=0)
            columns += [newest["mean"], newest["std"], extremes["min"], extremes["max"]]
            columns += [newest["sparsity"], nonfinite, newest["norm"]]
        else:
            columns += [nothing] * 7
        columns.append(np.fmax.reduce([nothing, *(_ratio(squares) for squares in updates if squares is not None)]))
        rows = np.column_stack([np.full(len(nothing), steps[-1]), *columns])
        return rows if measured else rows[~np.isnan(most)]

    def _columns(self, table: str, rows: Floats) -> dict[str, object]:
        columns = dict(zip(SCHEMAS[table].names, rows.T, strict=False))
        if "parameter" in columns:
            columns["parameter"] = self._names.take(columns["parameter"].astype(np.int64))
        return dict(columns)

    def flush(self) -> None:
        for table, blocks in self._rows.items():
            if blocks:
                self._writers[table].append(self._columns(table, np.concatenate(blocks)))
                blocks.clear()
        incidents, self._incidents = self._incidents, {}
        open_window = self._columns("parameters", self._window_rows()) if self._window else None
        for table, writer in self._writers.items():
            writer.flush(open_window if table == "parameters" else None)
        for alert_step, flight in incidents.items():
            flights.write(self._folder, self._attempt, alert_step, self._names, flight)
