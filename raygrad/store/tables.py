"""The tables that grow with a run: a folder of Parquet files each, named ATTEMPT-PART.parquet."""

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raygrad.errors import RunFolderError
from raygrad.health.alert import Alert
from raygrad.stats import bins
from raygrad.stats.record import Floats
from raygrad.store import files
from raygrad.store.manifest import Manifest

# The newest part is written again at each flush until it is this large in memory, so a long run has few files.
_PART_BYTES = 2**21
# While the disk refuses writes, the oldest rows beyond this are given up.
_MOST_UNWRITTEN_BYTES = 2**26
_PART_NAME = "[0-9]*-" + "[0-9]" * 9 + ".parquet"  # and not a stray copy, as in "000-000000000 (1).parquet"


def _schema(**types: str | pa.DataType) -> pa.Schema:
    return pa.schema({"step": "int64", **types, "attempt": "int32"})


SCHEMAS = {
    "steps": _schema(
        epoch="int32",
        optimizer="int32",
        ranks="int32",
        loss="double",
        lr="double",
        grad_norm="double",
        clipped_grad_norm="double",
        noise_scale="double",
        loss_scale="double",
        weight_norm="double",
        update_ratio="double",
    ),
    "ranks": _schema(
        rank="int32",
        batch_idx="int64",
        loss="double",
        samples="int64",
        data_seconds="float",
        compute_seconds="float",
        wait_seconds="float",
        update_seconds="float",
        grad_norm="double",
    ),
    "parameters": _schema(
        parameter="string",
        steps="int32",
        grad_norm="double",
        grad_norm_min="double",
        grad_norm_max="double",
        weight_mean="double",
        weight_std="double",
        weight_min="double",
        weight_max="double",
        weight_sparsity="float",
        weight_nonfinite="int64",
        weight_norm="double",
        update_ratio="float",
    ),
    "histograms": _schema(of="string", parameter="string", counts=pa.list_(pa.int64())),
    "alerts": _schema(
        kind="string",
        rank="int32",
        node="string",
        parameter="string",
        epoch="int32",
        batch_idx="int64",
        message="string",
        sample_ids="string",  # JSON
    ),
    "incidents": _schema(rank="int32", parameter="string", grad_norm="double"),
}


def path_of(folder: Path, table: str, attempt: int, part: int) -> Path:
    return folder / table / f"{attempt:03}-{part:09}.parquet"


def parts(folder: Path, table: str) -> list[tuple[int, Path]]:
    """Each file with its attempt, oldest first."""
    return sorted((int(path.name.partition("-")[0]), path) for path in (folder / table).glob(_PART_NAME))


def build(table: str, attempt: int, columns: dict[str, object]) -> pa.Table:
    schema = SCHEMAS[table]
    # from_pandas makes NaN null, which pandas reads back as NaN.
    arrays = [pa.array(columns[name], from_pandas=True).cast(schema.field(name).type) for name in schema.names[:-1]]
    return pa.Table.from_arrays([*arrays, pa.repeat(pa.scalar(attempt, pa.int32()), len(arrays[0]))], schema=schema)


def scan(
    folder: Path, table: str, manifest: Manifest, columns: Sequence[str] | None = None, newest_first: bool = False
) -> Iterator[pa.Table]:
    """A file's rows at a time, less those that a later attempt replaced. `step` is always among the columns."""
    for attempt, path in parts(folder, table)[:: -1 if newest_first else 1]:
        if attempt > manifest.attempt:  # begun since the manifest was read
            continue
        with files.open_parquet(path) as file:
            if missing := set(SCHEMAS[table].names) - set(file.schema_arrow.names):
                raise RunFolderError(f"{path} is not a part of the {table} table: it lacks {min(missing)!r}. Move it.")
            rows = file.read(columns and ["step", *columns])
        horizon = manifest.horizon(attempt)
        if attempt < manifest.attempt and files.numbers(rows, "step").max(initial=-1) >= horizon:
            rows = rows.filter(pc.less(rows["step"], horizon))
        if len(rows):
            yield rows


def read(folder: Path, table: str, manifest: Manifest, columns: Sequence[str] | None = None) -> pa.Table:
    nothing = pa.Table.from_batches([], SCHEMAS[table])
    nothing = nothing.select(["step", *columns]) if columns else nothing
    return pa.concat_tables([nothing, *(rows.cast(nothing.schema) for rows in scan(folder, table, manifest, columns))])


def tail(folder: Path, table: str, manifest: Manifest, columns: Sequence[str], steps: int) -> dict[str, Floats]:
    """The numbers of the last `steps` steps, from only the files that hold them."""
    pieces: list[dict[str, Floats]] = []
    for rows in scan(folder, table, manifest, columns, newest_first=True):
        pieces.append({name: files.numbers(rows, name) for name in rows.column_names})
        if pieces[-1]["step"][0] <= pieces[0]["step"][-1] - steps:
            break
    whole = {name: np.concatenate([[], *(piece[name] for piece in pieces[::-1])]) for name in ["step", *columns]}
    recent = whole["step"] > whole["step"].max(initial=0) - steps
    return {name: values[recent] for name, values in whole.items()}


def read_alerts(folder: Path, manifest: Manifest) -> list[Alert]:
    rows = read(folder, "alerts", manifest).drop_columns("attempt").to_pylist()
    return [Alert(**row | {"sample_ids": row["sample_ids"] and json.loads(row["sample_ids"])}) for row in rows]


def histogram_counts(histograms: pa.Table) -> NDArray[np.int64]:
    """[rows, BINS]."""
    return (
        np.from_dlpack(pc.list_flatten(histograms["counts"]).combine_chunks())
        .reshape(-1, bins.BINS)
        .astype(np.int64, copy=False)
    )


def newest_histograms(
    folder: Path, manifest: Manifest, of: str, parameters: Collection[str], step: int | None
) -> list[NDArray[np.int64]]:
    """Each parameter's last at or before `step`, from only the files that it takes to find them."""
    found: dict[str, NDArray[np.int64]] = {}
    for rows in scan(folder, "histograms", manifest, newest_first=True):
        keys = zip(*(rows[name].to_pylist() for name in ("step", "of", "parameter")), strict=True)
        found = {
            parameter: counts.copy()
            for (taken, subject, parameter), counts in zip(keys, histogram_counts(rows), strict=True)
            if subject == of and parameter in parameters and parameter not in found and (step is None or taken <= step)
        } | found
        if len(found) == len(parameters):
            break
    return list(found.values())


def dropped_steps(steps: pa.Table, manifest: Manifest) -> int:
    """Monitored steps that the `steps` table lacks, or has from only some ranks."""
    attempts, numbers, ranks = (files.numbers(steps, name) for name in ("attempt", "step", "ranks"))
    dropped = 0
    for index, attempt in enumerate(manifest.attempts):
        if attempt.monitored:
            end = attempt.end_step or numbers[attempts == index].max(initial=-1) + 1
            whole = np.unique(numbers[(attempts == index) & (ranks == len(attempt.nodes))])
            dropped += max(0, int(min(end, manifest.horizon(index))) - attempt.first_step - len(whole))
    return dropped


class TableWriter:
    def __init__(self, folder: Path, table: str, attempt: int) -> None:
        self._folder, self._table, self._attempt = folder, table, attempt
        self._part = sum(earlier == attempt for earlier, _ in parts(folder, table))
        self._rows = SCHEMAS[table].empty_table()
        self._unwritten = False

    def append(self, columns: dict[str, object]) -> None:
        rows = pa.concat_tables([self._rows, build(self._table, self._attempt, columns)])
        self._rows = rows.slice(len(rows) // 2) if rows.nbytes > _MOST_UNWRITTEN_BYTES else rows
        self._unwritten = True

    def flush(self, provisional: dict[str, object] | None = None) -> None:
        """`provisional` rows stand at the table's end until the next flush."""
        self._rows = self._rows.combine_chunks()
        if self._rows.nbytes >= _PART_BYTES:
            self._write(self._rows)
            self._rows, self._part = self._rows.schema.empty_table(), self._part + 1
        if provisional:
            self._write(pa.concat_tables([self._rows, build(self._table, self._attempt, provisional)]))
        elif self._unwritten:
            self._write(self._rows)

    def _write(self, rows: pa.Table) -> None:
        files.write_bytes(path_of(self._folder, self._table, self._attempt, self._part), files.to_parquet(rows))
        self._unwritten = False
