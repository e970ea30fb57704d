"""A Status as tables of text, which the terminal, the notebook and the page each draw in their own way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raygrad.migration.report import MigrationReport, MigrationStatus
from raygrad.report.incidents import ACTIONS
from raygrad.report.status import TIMES, Layer, Status
from raygrad.report.wording import count, number

_LOGARITHMIC_RANGE = 30
_FEW_RANKS = 8  # these stand in their own order


@dataclass(frozen=True)
class Words:
    text: str
    alarming: bool = False
    numeric: bool = False


@dataclass(frozen=True)
class Spark:
    values: list[float]

    def heights(self) -> list[float]:
        """From 0 to 1, on a log scale if the range is wide; infinity where the value is not finite."""
        values = np.array(self.values)
        finite = np.isfinite(values)
        if finite.any():
            kept = values[finite]
            kept = np.log(kept) if 0 < kept.min() < kept.max() / _LOGARITHMIC_RANGE else kept
            values[finite] = (kept - kept.min()) / np.ptp(kept) if np.ptp(kept) else 0.4
        heights: list[float] = np.where(finite, values, np.inf).tolist()
        return heights


Cell = Words | Spark


@dataclass(frozen=True)
class Sheet:
    """Columns stand in the order of their importance. The first heading is the title."""

    header: list[str]
    rows: list[list[Cell]]
    note: str = ""
    ends_in_prose: bool = False

    @property
    def numeric(self) -> list[bool]:
        return [isinstance(cell, Words) and cell.numeric for cell in self.rows[0]]


def overview(status: Status, most: int) -> list[Sheet]:
    """With at most `most` rows of layers, of ranks and of alerts."""
    every = figures(status), layers(status, most), ranks(status, most), alerts(status, most), migrations(status, most)
    return [sheet for sheet in every if sheet.rows]


def figures(status: Status) -> Sheet:
    rows = [
        [status.label(figure), figure.latest, Spark(figure.trend), Spark(figure.recent)] for figure in status.figures
    ]
    return _sheet(["Figures", "latest", "whole run", "last 100 steps"], rows)


def layers(status: Status, most: int) -> Sheet:
    def row(layer: Layer) -> list[object]:
        weights = layer.weights
        return [
            *(layer.name, _Faults(layer.incidents), layer.grad_norm, layer.max_grad_norm),
            *(_Faults(layer.explosions), _Faults(layer.vanishings), _Faults(weights.nonfinite if weights else 0)),
            *(
                (weights.std, weights.mean, weights.min, weights.max, weights.sparsity, weights.count)
                if weights
                else [None] * 6
            ),
        ]

    header = ["Worst layers", "incidents", "grad norm", "largest", "exploded", "vanished", "bad weights"]
    header += ["weight std", "mean", "min", "max", "sparsity", "values"]
    return _sheet(header, [row(layer) for layer in status.layers[:most]], _rest(status.layers, most, "layer"))


def ranks(status: Status, most: int) -> Sheet:
    few = len(status.ranks) <= min(most, _FEW_RANKS)
    rows = [
        [
            *(f"{one.rank} on {one.node}", _Faults(one.incidents), one.loss, one.grad_norm, one.max_grad_norm),
            *(1000 * getattr(one, name) for name in TIMES),
        ]
        for one in (sorted(status.ranks, key=lambda one: one.rank) if few else status.ranks[:most])
    ]
    header = ["Ranks" if few else "Worst ranks", "incidents", "loss", "own norm", "largest"]
    header += [name.replace("_seconds", " ms") for name in TIMES]
    return _sheet(header, rows, f"Over the last 100 steps. {_rest(status.ranks, most, 'rank')}".strip())


def alerts(status: Status, most: int) -> Sheet:
    """The newest."""
    shown = sorted(status.alerts, key=lambda alert: (alert.step, alert.kind in ACTIONS))[-most:]
    rows = [[Words(alert.kind, alert.kind not in ACTIONS), alert.message] for alert in shown]
    note = f"The newest {most:,} of {len(status.alerts):,} alerts." * (len(status.alerts) > most)
    return _sheet(["Alerts", ""], rows, note, ends_in_prose=True)


def migrations(status: Status, most: int) -> Sheet:
    rows = [[f"{one.from_kind} -> {one.to_kind}", _outcome(one)] for one in status.migrations[-most:]]
    note = f"The newest {most:,} of {len(status.migrations):,} migrations." * (len(status.migrations) > most)
    return _sheet(["Migrations", ""], rows, note, ends_in_prose=True)


def _outcome(report: MigrationReport) -> str:
    text = report.status + ("" if report.step is None else f" at step {report.step:,}")
    text += f", optimizer {report.optimizer}" * bool(report.optimizer)
    if report.status != MigrationStatus.ABORTED and report.lr_before and report.lr_after:
        text += f", rate {number(report.lr_before[0])} -> {number(report.lr_after[0])}"
    return text + f": {report.reason}" * bool(report.reason)


class _Faults(int):
    """A count that is alarming unless it is zero."""


def _rest(items: Sequence[object], most: int, noun: str) -> str:
    return f"{count(len(items) - most, f'more {noun}')} not shown." * (len(items) > most)


def _sheet(header: list[str], rows: Sequence[Sequence[object]], note: str = "", ends_in_prose: bool = False) -> Sheet:
    """Leaves out the columns that have nothing to say."""
    kept = [index for index in range(len(header)) if not all(_is_blank(row[index]) for row in rows)]
    cells = [[_cell(row[index]) for index in kept] for row in rows]
    return Sheet([header[index] for index in kept], cells, note, ends_in_prose)


def _is_blank(value: object) -> bool:
    return (
        value is None or (isinstance(value, float) and math.isnan(value)) or (isinstance(value, _Faults) and not value)
    )


def _cell(value: object) -> Cell:
    if isinstance(value, Words | Spark):
        return value
    if isinstance(value, int):
        return Words(f"{value:,}", isinstance(value, _Faults) and value > 0, numeric=True)
    if isinstance(value, float):
        return Words(number(value), math.isinf(value), numeric=True)
    return Words("-", numeric=True) if value is None else Words(str(value))
