"""The page's histograms: each parameter's first and newest, of its weights and of its gradient."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raygrad.report.source import Source
from raygrad.stats import bins, step
from raygrad.store import files, tables
from raygrad.values import printable

_MOST_PARAMETERS = 640
_PARTS = 3  # read from each end of the table. One holds at least a whole step
_TAIL = 1e-3  # this share of the values, the smallest in magnitude, may be drawn as one bin around zero

# For each parameter the step, or -1 if it has no histogram; and [parameters, BINS].
_Snapshot = tuple[NDArray[np.int64], NDArray[np.int64]]


def histograms(source: Source, worst_first: list[str]) -> list[dict[str, Any]]:
    """The whole model, then parameters in the model's order; of very many, the worst."""
    snapshots: dict[str, list[_Snapshot]] = {subject: [] for subject in step.HISTOGRAMS}
    for newest in (False, True):
        scanned = tables.scan(source.folder, "histograms", source.manifest, newest_first=newest)
        if parts := list(itertools.islice(scanned, _PARTS)):
            for subject, snapshot in _outermost(source, pa.concat_tables(parts), newest).items():
                snapshots[subject].append(snapshot)
    kept = set(list(dict.fromkeys([*worst_first, *source.parameters]))[:_MOST_PARAMETERS])
    choices: list[tuple[str, slice]] = [("Whole model", slice(None))]
    choices += [(name, slice(row, row + 1)) for row, name in enumerate(source.parameters) if name in kept]
    entries = [
        {"name": printable(name), **{subject: _chart(taken, rows) for subject, taken in snapshots.items()}}
        for name, rows in choices
    ]
    return [entry for entry in entries if any(entry[subject] for subject in snapshots)]


def _outermost(source: Source, table: pa.Table, newest: bool) -> dict[str, _Snapshot]:
    rows, steps = source.indices(table["parameter"]), files.numbers(table, "step").astype(np.int64)
    subjects, counts = np.array(table["of"].to_pylist()), tables.histogram_counts(table)
    order = np.argsort(-steps if newest else steps, kind="stable")
    snapshots = {}
    for subject in step.HISTOGRAMS:
        candidates = order[(subjects[order] == subject) & (rows[order] >= 0)]
        filled, first = np.unique(rows[candidates], return_index=True)
        taken, held = np.full(len(source.parameters), -1), np.zeros((len(source.parameters), bins.BINS), np.int64)
        taken[filled], held[filled] = steps[candidates[first]], counts[candidates[first]]
        snapshots[subject] = taken, held
    return snapshots


def _chart(snapshots: list[_Snapshot], rows: slice) -> dict[str, Any] | None:
    """Bins for magnitudes from 2**low to 2**high: the negative ones, one around zero, and the positive ones."""
    by_step = {int(steps[rows].max()): counts[rows].sum(axis=0) for steps, counts in snapshots}
    if not (by_step := {taken: counts for taken, counts in by_step.items() if counts.any()}):
        return None
    counts = np.array(list(by_step.values()))
    negative, positive = counts[:, bins.CENTER - 1 :: -1], counts[:, bins.CENTER + 1 :]  # by rising magnitude
    below = (negative + positive).cumsum(axis=1)
    low = int((below > _TAIL * below[:, -1:]).any(axis=0).argmax())
    high = int(np.flatnonzero((negative + positive).any(axis=0)).max(initial=low - 1)) + 1
    middle = counts[:, bins.CENTER - low : bins.CENTER + low + 1].sum(axis=1, keepdims=True)
    shown = np.hstack([negative[:, low:high][:, ::-1], middle, positive[:, low:high]])
    shares = shown / counts.sum(axis=1, keepdims=True)
    return {"low": low + bins.LOWEST_EXPONENT, "steps": list(by_step), "shares": list(shares)}
