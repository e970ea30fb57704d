"""What the detectors remember beside the running statistics, and the one piece in which a checkpoint holds both."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raygrad.store import files, latest

_LENGTH_BYTES = 8


def path_of(folder: Path, attempt: int) -> Path:
    return folder / "latest" / f"detectors-{attempt:03}.npz"


def pack(series: memoryview, memory: Mapping[str, Any]) -> bytes:
    """Of `latest.encode_series` and `Watch.memory`."""
    np.savez(arrays := io.BytesIO(), **memory)
    return b"".join([len(series).to_bytes(_LENGTH_BYTES), series, arrays.getbuffer()])


def write(folder: Path, attempt: int, packed: bytes) -> None:
    end = _LENGTH_BYTES + int.from_bytes(packed[:_LENGTH_BYTES])
    view = memoryview(packed)  # on a thousand ranks, a slice would copy 200 MB
    files.write_bytes(path_of(folder, attempt), view[end:])
    files.write_bytes(latest.path_of(folder, "gradients", attempt), view[_LENGTH_BYTES:end])


def read(folder: Path, attempt: int) -> dict[str, Any]:
    with np.load(path_of(folder, attempt)) as arrays:
        return dict(arrays)
