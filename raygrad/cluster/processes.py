"""What an embedded Ray needs from the operating system, and gives back."""

import contextlib
import gc
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_MARK = "RAYGRAD_EMBEDDED_RAY"


def make_scratch() -> Path:
    """A private folder. Not under TMPDIR, which is often too long for the sockets that Ray puts in it."""
    return Path(tempfile.mkdtemp(prefix="raygrad-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))


def marks(scratch: Path) -> dict[str, str]:
    """Variables by which `sweep` knows the processes that inherit them, whoever their parent is by then."""
    return {_MARK: str(scratch), "SPT_NOENV": "1"}  # or Ray's workers overwrite their environment with their title


def sweep(scratch: Path) -> None:
    """End every process of the Ray that lives in `scratch`, and remove the folder."""
    deadline = time.monotonic() + 10
    while (marked := _marked(scratch)) and time.monotonic() < deadline:
        for process in marked:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        while any(map(is_alive, marked)) and time.monotonic() < deadline:
            time.sleep(0.01)
    shutil.rmtree(scratch, ignore_errors=True)


def _marked(scratch: Path) -> list[psutil.Process]:
    marked = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(_MARK) == str(scratch):
                marked.append(process)
    return marked


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For a process of raygrad's own. Over a quarter of the time to import Lightning goes on looking for garbage."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # not `disable`, which a user's module may call and mean
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # all is now in the oldest generation, without having been looked through
        if not gc.get_threshold()[0]:
            gc.set_threshold(*thresholds)
