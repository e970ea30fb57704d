"""Files that a reader, or a crash, finds either whole or absent."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygrad.errors import RunFolderError
from raygrad.stats.record import Floats


def write_bytes(path: Path, content: bytes | memoryview | pa.Buffer) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")  # pandas passes over names that start with a dot
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def share(source: Path, path: Path) -> None:
    """A copy that takes no time or room. No file is ever changed in place, so the two stay independent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.hardlink_to(source)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, path)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json.dumps(content).encode())


def read_json(path: Path) -> Any:
    with _reading(path):
        content = path.read_bytes()
        try:
            return json.loads(content)
        except ValueError as error:
            raise _damaged(path, error) from error


def to_parquet(table: pa.Table, **options: Any) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    strings = [field.name for field in table.schema if pa.types.is_string(field.type)]
    pq.write_table(table, sink, **{"compression": "zstd", "use_dictionary": strings, **options})
    return sink.getvalue()


@contextlib.contextmanager
def open_parquet(path: Path, **options: Any) -> Iterator[pq.ParquetFile]:
    """It goes on reading the same file even if a writer replaces it meanwhile."""
    with _reading(path), pq.ParquetFile(path, **options) as file:
        yield file


def numbers(table: pa.Table, column: str) -> Floats:
    """A column, with NaN for null. Arrow's own `to_numpy` imports pandas, which takes longer than a whole status."""
    batches = table.select([column]).to_batches()
    pieces = [batch.to_tensor(null_to_nan=True).to_numpy()[:, 0] for batch in batches if len(batch)]
    return np.concatenate([np.empty(0), *pieces])


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (OSError, pa.ArrowInvalid) as error:
        if number := getattr(error, "errno", None):  # Arrow's complaints about a file's content have none
            raise RunFolderError(f"{path} cannot be read: {os.strerror(number)}.") from error
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> RunFolderError:
    cause = f"is damaged ({str(error).strip()})" if path.stat().st_size else "is damaged: it is empty"
    return RunFolderError(
        f"{path} {cause}. raygrad writes each file whole, so an unfinished copy or a crash of the machine is the "
        "likely cause. Copy the folder again, or delete that file if it is a part of a table."
    )
