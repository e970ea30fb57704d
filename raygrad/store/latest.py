"""The files that describe a run as it stands: running gradient statistics, and the newest weight figures.

In both, a row with no rank is of the averaged gradient or of the whole parameter.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from raygrad.health.series import STATE, NormSeries
from raygrad.stats import record
from raygrad.stats.gradient_statistics import HISTORY_LENGTH, GradientStatistics
from raygrad.stats.record import Floats
from raygrad.stats.step import WeightCopy
from raygrad.store import files

RECORD_COLUMNS = ("count", "mean", "m2", "min", "max", "zeros", "nonfinite")
_GROUP_ROWS = 4096


def path_of(folder: Path, subject: str, attempt: int) -> Path:
    return folder / "latest" / f"{subject}-{attempt:03}.parquet"


def encode_series(series: Mapping[int, NormSeries], names: Sequence[str]) -> memoryview:
    """A row for each optimizer, rank and name."""
    tables = []
    for optimizer, one in series.items():
        rows, columns = np.indices(one.history.shape[:2]).reshape(2, -1)
        keys = {
            "optimizer": np.full(len(rows), optimizer),
            "rank": pa.array(rows - 1, mask=rows == 0),
            "name": pa.array(names).take(columns),
        }
        state = {name: values.ravel() for name, values in one.state.items()}
        history = pa.FixedSizeListArray.from_arrays(one.history.ravel(), HISTORY_LENGTH)
        tables.append(pa.table({**keys, **state, "history": history}))
    parquet = files.to_parquet(
        pa.concat_tables(tables), compression="none", write_statistics=False, row_group_size=_GROUP_ROWS
    )
    return memoryview(parquet)


def decode_series(content: bytes, names: Sequence[str], series_of: Callable[[int], NormSeries]) -> None:
    """Fill in the series that `content` has under the same name. Ranks' own are kept only at the same world size."""
    table = pq.ParquetFile(pa.BufferReader(content)).read()
    optimizers, rows = table["optimizer"].to_numpy(), table["rank"].fill_null(-1).to_numpy() + 1
    columns = pc.index_in(table["name"], pa.array(names)).fill_null(-1).to_numpy()
    history = pc.list_flatten(table["history"]).to_numpy().reshape(-1, HISTORY_LENGTH)
    for optimizer in np.unique(optimizers).tolist():
        series = series_of(optimizer)
        same_world = rows.max() + 1 == len(series.history)
        kept = (optimizers == optimizer) & (columns >= 0) & (same_world | (rows == 0))
        series.history[rows[kept], columns[kept]] = history[kept]
        for name in STATE:
            # At another world size the batch is another size, and the old level no longer holds.
            if same_world or not name.startswith("baseline"):
                series.state[name][rows[kept], columns[kept]] = table[name].to_numpy()[kept]


def read_gradient_statistics(
    path: Path, name: str, rank: int | None, optimizer: int | None
) -> GradientStatistics | None:
    """With no optimizer given, of the first that has any figures under that name."""
    with files.open_parquet(path) as file:
        keys = file.read(["optimizer", "rank", "name", "count", "nonfinite"])
        optimizers = keys["optimizer"].to_numpy()
        matches = np.flatnonzero(
            pc.equal(keys["name"], name).to_numpy()
            & (keys["rank"].fill_null(-1).to_numpy() == (-1 if rank is None else rank))
            & (keys["count"].to_numpy() + keys["nonfinite"].to_numpy() > 0)
            & (optimizer is None or optimizers == optimizer)
        )
        if not len(matches):
            return None
        group, offset = divmod(int(matches[optimizers[matches].argmin()]), _GROUP_ROWS)
        [row] = file.read_row_group(group).slice(offset, 1).to_pylist()
    return _statistics(row)


def read_averaged_statistics(path: Path) -> dict[str, GradientStatistics]:
    """Of the averaged gradient, for every name at once, each under the first optimizer that has figures for it."""
    rows = []
    with files.open_parquet(path) as file:
        averaged = np.flatnonzero(np.isnan(files.numbers(file.read(["rank"]), "rank")))
        for group in np.unique(averaged // _GROUP_ROWS).tolist():
            table = file.read_row_group(group)
            rows += table.filter(table["rank"].is_null()).to_pylist()
    rows.sort(key=lambda row: -row["optimizer"])
    return {row["name"]: _statistics(row) for row in rows if row["count"] + row["nonfinite"]}


def _statistics(row: Mapping[str, Any]) -> GradientStatistics:
    count = row["count"]
    norms = np.roll(row["history"][:count], -count)
    average, variance, least, most = (norms.mean(), norms.var(), row["min"], row["max"]) if count else [np.nan] * 4
    return GradientStatistics(
        norm_history=deque(norms.tolist(), HISTORY_LENGTH),
        average_norm=float(average),
        max_norm=most,
        min_norm=least,
        explosion_count=row["explosions"],
        vanishing_count=row["vanishings"],
        recent_variance=float(variance),
        nonfinite_count=row["nonfinite"],
    )


def encode_weights(
    names: Sequence[str], whole: Floats, copies: Sequence[WeightCopy], members: Mapping[int, NDArray[np.bool_]]
) -> pa.Buffer:
    """A row for each whole parameter, then one for each distinct copy of it, with the ranks that hold that copy."""
    records = np.concatenate([whole, *(copy.records for copy in copies)])
    holders, parameters = np.divmod(np.arange(len(records)), len(names))
    optimizers = [[optimizer for optimizer, its in members.items() if its[index]] for index in range(len(names))]
    columns = {
        "parameter": pa.array(names).take(parameters),
        "ranks": pa.array([None, *(copy.ranks for copy in copies)]).take(holders),
        "optimizers": pa.array(optimizers, pa.list_(pa.int64())).take(parameters),
        **dict(zip(RECORD_COLUMNS, records.T, strict=True)),
    }
    return files.to_parquet(pa.table(columns))


def read_weights(path: Path, rank: int | None, optimizer: int | None) -> dict[str, Floats]:
    """The record of each parameter."""
    with files.open_parquet(path) as file:
        table = file.read()
    table = table.filter(table["ranks"].is_null()) if rank is None else _containing(table, "ranks", rank)
    if optimizer is not None:
        table = _containing(table, "optimizers", optimizer)
    records = np.array([files.numbers(table, name) for name in RECORD_COLUMNS]).T.reshape(-1, record.WIDTH)
    return dict(zip(table["parameter"].to_pylist(), records, strict=True))


def _containing(table: pa.Table, column: str, value: int) -> pa.Table:
    lists = table[column].combine_chunks()
    return table.take(pc.list_parent_indices(lists).filter(pc.equal(pc.list_flatten(lists), value)))
