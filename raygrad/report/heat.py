"""The page's heat maps: parameters by step, and ranks by step. The tables are read one file at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raygrad.report.source import Source
from raygrad.stats.record import Floats
from raygrad.store import files, tables
from raygrad.values import printable

# No more than a phone has pixels for, so that no cell is lost in the drawing either.
_MOST_LAYERS, _LAYER_COLUMNS = 640, 150
_MOST_RANKS, _RANK_COLUMNS = 256, 200

_WEIGHT_COLUMNS = ("update_ratio", "weight_std", "weight_min", "weight_max", "weight_nonfinite")
_RANK_TIMES = {"data_seconds": "Data time", "compute_seconds": "Compute time", "wait_seconds": "Wait time"}


class Grid:
    """Cells of [rows, steps]. Where there are too many of either, neighbours share a cell."""

    def __init__(self, source: Source, labels: Sequence[str], most_rows: int, most_columns: int) -> None:
        steps = source.steps["step"]
        self._first, self._last = int(steps[0]), int(steps[-1])
        self._width = -(-(self._last + 1 - self._first) // most_columns)
        self._labels, self._height = labels, -(-len(labels) // most_rows)
        self._shape = -(-len(labels) // self._height), (self._last - self._first) // self._width + 1
        self._ends = np.full(self._shape[1], -1)  # the last step seen in each column
        self._peaks: dict[str, Floats] = {}
        self._sums: dict[str, Floats] = {}

    def cells(self, rows: NDArray[np.int64], steps: Floats) -> NDArray[np.int64]:
        """A live run may have gone on since its steps were read; that goes into the last column."""
        whole = steps.astype(np.int64).clip(self._first)
        columns = ((whole - self._first) // self._width).clip(max=self._shape[1] - 1)
        np.maximum.at(self._ends, columns, whole)
        return rows // self._height * self._shape[1] + columns

    def add_peaks(self, title: str, cells: NDArray[np.int64], values: Floats) -> None:
        np.fmax.at(self._peaks.setdefault(title, np.full(np.prod(self._shape), np.nan)), cells, values)

    def add_means(self, title: str, cells: NDArray[np.int64], values: Floats) -> None:
        known, size = ~np.isnan(values), int(np.prod(self._shape))
        sums = self._sums.setdefault(title, np.zeros((2, size)))
        sums += [np.bincount(cells, np.where(known, values, 0), size), np.bincount(cells, known, size)]

    def result(self) -> dict[str, Any] | None:
        """Each map has its own columns: one without any figure joins the next that has."""
        means = {title: total / np.where(count, count, np.nan) for title, (total, count) in self._sums.items()}
        maps = []
        for title, values in (self._peaks | means).items():
            values = values.reshape(self._shape)
            if len(filled := np.flatnonzero(~np.isnan(values).all(axis=0))):
                edges = np.r_[self._first, self._ends[filled] + 1]
                summary = "peak" if title in self._peaks else "mean"
                maps.append({"title": title, "summary": summary, "edges": edges, "values": values[:, filled].ravel()})
        labels = [printable(label) for label in self._labels]
        return {"labels": labels, "perRow": self._height, "maps": maps} if maps else None


def layers(source: Source) -> dict[str, Any] | None:
    if not (len(source.steps["step"]) and source.parameters):
        return None
    grid = Grid(source, source.parameters, _MOST_LAYERS, _LAYER_COLUMNS)
    columns = ["parameter", "steps", "grad_norm", "grad_norm_max", *_WEIGHT_COLUMNS]
    for table in tables.scan(source.folder, "parameters", source.manifest, columns):
        rows = source.indices(table["parameter"])
        known = rows >= 0  # an earlier attempt may have had others
        one = {name: files.numbers(table, name)[known] for name in table.column_names if name != "parameter"}
        cells = grid.cells(rows[known], one["step"])
        # A scaler's overflow hides the window's finite peak, and the mean is the best that is left.
        routine = np.isinf(one["grad_norm_max"]) & source.only_overflowed(one["step"] + 1 - one["steps"], one["step"])
        fallback = np.where(np.isinf(one["grad_norm"]), np.nan, one["grad_norm"])
        grid.add_peaks("Gradient norm", cells, np.where(routine, fallback, one["grad_norm_max"]))
        grid.add_peaks("Update ratio", cells, one["update_ratio"])
        grid.add_peaks("Weight std", cells, one["weight_std"])
        largest = np.fmax(-one["weight_min"], one["weight_max"])
        grid.add_peaks("Largest weight", cells, np.where(one["weight_nonfinite"] > 0, np.inf, largest))
    return grid.result()


def ranks(source: Source, wanted_steps: Floats) -> tuple[dict[str, Any] | None, Floats]:
    """Also [rows, (step, rank, own norm)] at `wanted_steps`, which saves reading the largest table twice."""
    kept = [np.empty((0, 3))]
    if not len(source.steps["step"]):
        return None, kept[0]
    world_size = max(len(attempt.nodes) for attempt in source.manifest.attempts)
    grid = Grid(source, [f"rank {rank}" for rank in range(world_size)], _MOST_RANKS, _RANK_COLUMNS)
    for table in tables.scan(source.folder, "ranks", source.manifest, ["rank", "grad_norm", "loss", *_RANK_TIMES]):
        steps, rank, norms = (files.numbers(table, name) for name in ("step", "rank", "grad_norm"))
        cells = grid.cells(rank.astype(np.int64), steps)
        infinite = np.flatnonzero(np.isinf(norms))
        norms[infinite[source.only_overflowed(steps[infinite], steps[infinite])]] = np.nan
        grid.add_peaks("Own gradient norm", cells, norms)
        grid.add_peaks("Loss", cells, files.numbers(table, "loss"))
        for name, title in _RANK_TIMES.items():
            grid.add_means(f"{title} (s)", cells, files.numbers(table, name))
        wanted = np.isin(steps.astype(np.int64), wanted_steps.astype(np.int64), kind="table")
        kept.append(np.column_stack([steps[wanted], rank[wanted], norms[wanted]]))
    return grid.result(), np.concatenate(kept)
