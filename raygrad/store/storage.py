"""Where a launch keeps its run and its checkpoints: a folder, or an object store with a local folder beside it."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from os import fstat, fsync
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from raygrad.errors import ConfigurationError
from raygrad.log import logger
from raygrad.store import files
from raygrad.store.manifest import FILE_NAME, RUNS_FOLDER, Manifest

_CHECKPOINTS = "checkpoints"
_CHECKPOINT = re.compile(r"step-(\d+)\.ckpt")
_OWNER = ".owner"
_UPLOADED = ".uploaded.json"


@dataclass(frozen=True)
class Storage:
    """With an object store, `folder` is on the driver's machine alone, and the checkpoints are only in the store."""

    folder: Path
    url: str | None = None  # of the storage path
    prefix: str = ""  # of the run, below the url

    @classmethod
    def at(cls, storage_path: str, name: str) -> "Storage":
        if "://" not in (path := storage_path.removeprefix("file://")):
            return cls(Path(path, name).expanduser().resolve())
        if urlsplit(path).password:
            raise ConfigurationError(
                "The storage path holds a password, which would be shown and saved with the run. "
                "Give it to every node in the environment instead, as in AWS_SECRET_ACCESS_KEY."
            )
        return cls(Path(RUNS_FOLDER, name).resolve(), path, name)

    def __str__(self) -> str:
        return f"{self.url.partition('?')[0].rstrip('/')}/{self.prefix}" if self.url else str(self.folder)

    def of_fit(self, number: int) -> "Storage":
        """The launch's own place for its first fit, and one inside it for each further one."""
        return self if number == 1 else Storage(self.folder / f"fit-{number}", self.url, f"{self.prefix}/fit-{number}")

    def runs(self) -> list[Path]:
        """The folders of the fits that began training, in order."""
        further = sorted(self.folder.glob("fit-*"), key=lambda path: (len(path.name), path.name))
        return [folder for folder in (self.folder, *further) if (folder / FILE_NAME).exists()]

    def is_taken(self) -> bool:
        system, root = self._open()
        names = (info.base_name for info in _list(system, root, recursive=True))
        return bool(self.runs()) or any(name == FILE_NAME or _CHECKPOINT.fullmatch(name) for name in names)

    def checkpoint(self, step: int) -> str:
        return f"{self}/{_name(step)}"

    def newest_checkpoint(self) -> int | None:
        """The step of the newest that is whole."""
        system, root = self._open()
        for step in reversed(steps := _steps(system, root)):
            if _is_whole(system, f"{root}/{_name(step)}"):
                return step
            logger.warning("%s is cut short, and is passed over.", self.checkpoint(step))
        if steps:
            raise ConfigurationError(f"No checkpoint in {self} is whole. Remove them to start again from step 0.")
        return None

    def claim(self, launch_id: str) -> None:
        """An object store has no locks, so the last launch to start owns the run."""
        if self.url:
            system, root = self._open()
            with system.open_output_stream(f"{root}/{_OWNER}") as stream:
                stream.write(launch_id.encode())

    def is_owned_by(self, launch_id: str) -> bool:
        if not self.url:
            return True
        system, root = self._open()
        with system.open_input_stream(f"{root}/{_OWNER}") as stream:
            return bool(stream.read() == launch_id.encode())

    def write_checkpoint(self, step: int, write: Callable[[BinaryIO], None], keep: int) -> None:
        """It gets its name only when it is whole, and only then are older ones removed."""
        system, root = self._open()
        if self.url:
            with tempfile.TemporaryFile() as file:
                write(file)  # type: ignore[arg-type]
                file.seek(0)
                with system.open_output_stream(f"{root}/{_name(step)}") as stream:
                    shutil.copyfileobj(file, stream, 2**24)
        else:
            partial = self.folder / _CHECKPOINTS / ".partial"  # one name, so that kills leave one at most
            partial.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    write(file)
                    file.flush()
                    fsync(file.fileno())
                partial.replace(self.folder / _name(step))
            finally:
                partial.unlink(missing_ok=True)
        for path in [f"{root}/{_name(each)}" for each in reversed(_steps(system, root)) if each <= step]:
            if keep and _is_whole(system, path):
                keep -= 1
            else:
                system.delete_file(path)

    def download_checkpoint(self, step: int, target: Path) -> None:
        system, root = self._open()
        fs.copy_files(f"{root}/{_name(step)}", str(target), source_filesystem=system)

    def upload(self) -> None:
        """Bring the object store's copy of the run folder up to date."""
        if not self.url:
            return
        system, root = self._open()
        before, now = self._uploaded(), {}
        # Manifests go last, so that the copy never claims an attempt of which it has nothing.
        for path in sorted(self.folder.rglob("[!.]*"), key=lambda path: path.name == FILE_NAME):
            name = path.relative_to(self.folder).as_posix()
            with contextlib.suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
                now[name] = _version(file)
                if before.get(name) != now[name]:
                    with system.open_output_stream(f"{root}/{name}") as stream:
                        stream.write(file.read())
        for name in before.keys() - now.keys():
            with contextlib.suppress(FileNotFoundError):
                system.delete_file(f"{root}/{name}")
        files.write_json(self.folder / _UPLOADED, {"to": str(self), "files": now})

    def download(self) -> None:
        """Fetch the run folder from the object store, unless this machine's is as far along."""
        if not self.url:
            return
        if self.runs() and not self._uploaded():
            raise ConfigurationError(
                f"{self.folder} holds another run than {self}. Move it away, or start from another directory."
            )
        system, root = self._open()
        paths = [PurePosixPath(info.path).relative_to(root) for info in _list(system, root, recursive=True)]
        with tempfile.TemporaryDirectory() as scratch:
            for path in (path for path in paths if _CHECKPOINTS not in path.parts and path.name != _OWNER):
                with system.open_input_stream(f"{root}/{path}") as stream:
                    files.write_bytes(Path(scratch, path), stream.read())
            if _last_start(Storage(Path(scratch))) > _last_start(self):
                shutil.rmtree(self.folder / "requests", ignore_errors=True)
                shutil.copytree(scratch, self.folder, dirs_exist_ok=True)

    def _uploaded(self) -> dict[str, list[int]]:
        record = files.read_json(self.folder / _UPLOADED) if (self.folder / _UPLOADED).exists() else {}
        return record["files"] if record.get("to") == str(self) else {}

    def _open(self) -> tuple[fs.FileSystem, str]:
        if not self.url:
            return fs.LocalFileSystem(), str(self.folder)
        try:
            system, root = fs.FileSystem.from_uri(self.url)
        except pa.ArrowException as error:
            raise ConfigurationError(f"pyarrow cannot open {self}: {error}") from error
        return system, f"{root.rstrip('/')}/{self.prefix}"


def _name(step: int) -> str:
    return f"{_CHECKPOINTS}/step-{step:08}.ckpt"


def _list(system: fs.FileSystem, folder: str, recursive: bool = False) -> list[fs.FileInfo]:
    infos = system.get_file_info(fs.FileSelector(folder, allow_not_found=True, recursive=recursive))
    return [info for info in infos if info.is_file]


def _steps(system: fs.FileSystem, root: str) -> list[int]:
    names = (info.base_name for info in _list(system, f"{root}/{_CHECKPOINTS}"))
    return sorted(int(match[1]) for name in names if (match := _CHECKPOINT.fullmatch(name)))


def _is_whole(system: fs.FileSystem, path: str) -> bool:
    """torch writes a zip, which ends in a record of 22 bytes. `is_zipfile` would take a failed read for a no."""
    with system.open_input_file(path) as file:
        return file.size() >= 22 and file.read_at(4, file.size() - 22) == b"PK\x05\x06"


def _version(file: BinaryIO) -> list[int]:
    status = fstat(file.fileno())
    return [status.st_ino, status.st_mtime_ns, status.st_size]


def _last_start(storage: Storage) -> float:
    return max((Manifest.read(run).attempts[-1].started for run in storage.runs()), default=0.0)
