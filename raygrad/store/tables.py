"""The tables that grow with a run: a folder of Parquet files each, named ATTEMPT-PART.parquet."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from raygrad.store import files
from raygrad.store.manifest import Manifest

# The newest part is written again at each flush until it is this large in memory, so a long run has few files.
_PART_BYTES = 2**21
# While the disk refuses writes, the oldest rows beyond this are given up.
_MOST_UNWRITTEN_BYTES = 2**26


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
    return [(int(path.name.partition("-")[0]), path) for path in sorted((folder / table).glob("[0-9]*.parquet"))]


def build(table: str, attempt: int, columns: dict[str, object]) -> pa.Table:
    schema = SCHEMAS[table]
    # from_pandas makes NaN null, which pandas reads back as NaN.
    arrays = [pa.array(columns[name], from_pandas=True).cast(schema.field(name).type) for name in schema.names[:-1]]
    return pa.Table.from_arrays([*arrays, pa.repeat(pa.scalar(attempt, pa.int32()), len(arrays[0]))], schema=schema)


def read(folder: Path, table: str, manifest: Manifest) -> pa.Table:
    """All rows, less those that a later attempt replaced."""
    pieces = [SCHEMAS[table].empty_table()]
    for attempt, path in parts(folder, table):
        rows = files.open_parquet(path).read()
        if attempt < manifest.attempt:
            rows = rows.filter(pc.less(rows["step"], manifest.horizon(attempt)))
        pieces.append(rows.cast(SCHEMAS[table]))
    return pa.concat_tables(pieces)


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
