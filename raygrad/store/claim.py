"""A launch's hold on its run folder, from before Ray starts until after it has ended."""

import contextlib
import fcntl
import itertools
from collections.abc import Iterator
from pathlib import Path

from raygrad.errors import ConfigurationError, LaunchError
from raygrad.store import files
from raygrad.store.manifest import LAUNCH_MARKER, Manifest
from raygrad.store.storage import Storage


def marker(storage: Storage, launch_id: str) -> Path:
    """A file by which a worker knows that it sees the driver's folder, and not just one of that name."""
    return storage.folder / f"{LAUNCH_MARKER}{launch_id}"


@contextlib.contextmanager
def claimed(storage: Storage, launch_id: str, resume: bool, config: str | None) -> Iterator[None]:
    """A run that is still marked as running on the way out is marked as stopped or failed."""
    with contextlib.ExitStack() as stack:
        try:
            storage.folder.mkdir(parents=True, exist_ok=True)
            _lock(stack.enter_context((storage.folder / ".lock").open("w")).fileno(), storage)
            if resume:
                storage.download()
            elif storage.is_taken():
                raise ConfigurationError(
                    f"{storage.folder if storage.runs() else storage} holds a run, and launch never overwrites one. "
                    "Give resume=True to go on with it, or another name."
                )
            if config is not None:
                _keep_config(storage.folder, config)
            storage.claim(launch_id)
            storage.upload()
            marker(storage, launch_id).touch()
        except OSError as error:
            raise LaunchError(f"The run cannot be kept in {storage}: {error}") from error
        stack.callback(marker(storage, launch_id).unlink, missing_ok=True)
        stack.callback(lambda: storage.upload() if storage.is_owned_by(launch_id) else None)
        try:
            yield
        except BaseException as error:
            for run in storage.runs():
                if (manifest := Manifest.read(run)).state == "running":
                    manifest.state = "failed" if isinstance(error, Exception) else "stopped"
                    manifest.write(run)
            raise


def _lock(descriptor: int, storage: Storage) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigurationError(f"Another launch is running in {storage}. Stop it, or give another name.") from None
    except OSError:
        pass  # some cluster file systems have no locks


def _keep_config(folder: Path, config: str) -> None:
    """Beside those of earlier launches, if it differs."""
    for number in itertools.count(1):
        path = folder / ("config.yaml" if number == 1 else f"config-{number}.yaml")
        if not path.exists():
            files.write_bytes(path, config.encode())
        if path.read_bytes() == config.encode():
            return
