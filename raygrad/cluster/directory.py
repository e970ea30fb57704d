"""The driver's working directory and import path, on a worker."""

import functools
import io
import os
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import ray

from raygrad.cluster.worker import Driver
from raygrad.errors import ConfigurationError
from raygrad.store.manifest import RUNS_FOLDER

_MOST_BYTES = 500 * 2**20
_LEFT_OUT = (RUNS_FOLDER, "lightning_logs", "wandb", "__pycache__")


@dataclass(frozen=True)
class Directory:
    path: Path
    node: str  # the id of the driver's
    import_path: tuple[str, ...]

    @classmethod
    def current(cls) -> "Directory":
        here = Path.cwd()
        return cls(here, ray.get_runtime_context().get_node_id(), tuple(str(here / entry) for entry in sys.path))

    def enter(self, driver: Driver, cleanup: ExitStack) -> None:
        """A node that lacks it, or has other code in it, gets a copy."""
        path, is_home = self.path, ray.get_runtime_context().get_node_id() == self.node
        if not (is_home or (path.is_dir() and driver.call(landmarks, path) <= landmarks(path))):
            path = Path(
                cleanup.enter_context(tempfile.TemporaryDirectory(prefix="raygrad-", ignore_cleanup_errors=True))
            )
            cleanup.callback(os.chdir, path.parent)  # a traceback cannot be written from a directory that is gone
            with tarfile.open(fileobj=io.BytesIO(driver.call(pack, self.path))) as archive:
                archive.extractall(path, filter="data")
            note = f"Some nodes do not see {self.path}, and work in a temporary copy of it."
            driver.tell("note", f"{note} What they write there is deleted: save by an absolute path or a URL.")
        os.chdir(path)
        entries = [Path(entry) for entry in self.import_path]
        moved = [path / entry.relative_to(self.path) if entry.is_relative_to(self.path) else entry for entry in entries]
        sys.path[:0] = [str(entry) for entry in moved if str(entry) not in sys.path]


def landmarks(directory: Path) -> set[tuple[Path, int]]:
    """Its folders, and a checksum of each of its modules: what tells it from another machine's of the same name."""
    entries = list(filter(_is_wanted, directory.iterdir()))
    packages = [path for path in entries if path.name == "src" or os.path.exists(path / "__init__.py")]  # noqa: PTH110
    modules = [*entries, *(path for package in packages for path in package.rglob("*.py"))]
    checksums = {(path, zlib.crc32(path.read_bytes())) for path in modules if path.suffix == ".py" and path.is_file()}
    return checksums | {(path, 0) for path in entries if path.is_dir()}


@functools.cache
def pack(directory: Path) -> bytes:
    content, size = io.BytesIO(), 0
    with tarfile.open(fileobj=content, mode="w", dereference=True) as archive:
        for path in _files(directory):
            if (size := size + path.stat().st_size) > _MOST_BYTES:
                raise ConfigurationError(
                    f"Some nodes do not see {directory}, and at over {_MOST_BYTES >> 20} MiB it is too large to send. "
                    "Start from a shared directory, or from one that holds the code without the data."
                )
            archive.add(path, str(path.relative_to(directory)))
    return content.getvalue()


def _files(directory: Path) -> Iterator[Path]:
    for path in filter(_is_wanted, sorted(directory.iterdir())):
        if path.is_file():
            yield path
        elif path.is_dir():
            yield from _files(path)


def _is_wanted(path: Path) -> bool:
    return not (path.name.startswith(".") or path.name in _LEFT_OUT or os.path.exists(path / "pyvenv.cfg"))  # noqa: PTH110
