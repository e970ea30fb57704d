"""Flight records: each rank's gradient norm for each parameter, over the steps up to an alert."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygrad.stats.record import Floats
from raygrad.store import files, tables
from raygrad.store.manifest import Manifest

_LEAST_GROUP_ROWS = 2**14


def write(folder: Path, attempt: int, alert_step: int, parameters: pa.Array, flight: list[tuple[int, Floats]]) -> None:
    """`flight` has [1 + ranks, parameters] for each step. Rows go rank by rank, so that one rank can be read alone."""
    steps, norms = zip(*flight, strict=True)
    by_rank = np.stack(norms, axis=1)
    rows, times, columns = np.nonzero(~np.isnan(by_rank))
    content = {
        "step": np.array(steps)[times],
        "rank": pa.array(rows - 1, mask=rows == 0),
        "parameter": parameters.take(columns),
        "grad_norm": by_rank[rows, times, columns],
    }
    table = tables.build("incidents", attempt, content)
    parquet = files.to_parquet(table, row_group_size=max(by_rank[0].size, _LEAST_GROUP_ROWS))
    files.write_bytes(tables.path_of(folder, "incidents", attempt, alert_step), parquet)


def find(folder: Path, manifest: Manifest, step: int) -> Path | None:
    """That of the attempt whose figures count at this step."""
    attempts = [attempt for attempt in range(len(manifest.attempts)) if step < manifest.horizon(attempt)]
    paths = (tables.path_of(folder, "incidents", attempt, step) for attempt in reversed(attempts))
    return next((path for path in paths if path.exists()), None)


def read(path: Path, ranks: Collection[int | None] | None = None) -> pa.Table:
    """All rows, or at least those of some ranks. None among them is the averaged gradient."""
    with files.open_parquet(path) as file:
        column = file.schema_arrow.get_field_index("rank")
        groups = [
            group
            for group in range(file.num_row_groups)
            if ranks is None or any(_holds(file.metadata.row_group(group).column(column), rank) for rank in ranks)
        ]
        return file.read_row_groups(groups)


def _holds(column: pq.ColumnChunkMetaData, rank: int | None) -> bool:
    if not (statistics := column.statistics):
        return False  # it has no rows
    if rank is None:
        return bool(statistics.null_count)
    return bool(statistics.has_min_max and statistics.min <= rank <= statistics.max)
