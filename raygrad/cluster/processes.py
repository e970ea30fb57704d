"""What an embedded Ray needs from the operating system, and gives back."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil


def make_scratch() -> Path:
    """A private folder. Not under TMPDIR, which is often too long for the sockets that Ray puts in it."""
    return Path(tempfile.mkdtemp(prefix="raygrad-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))


def with_descendants(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    family = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            family += [process, *process.children(recursive=True)]
    return family


def kill_families(processes: Iterable[psutil.Process]) -> None:
    """Kill these processes and all below them, and wait until they are gone."""
    family: set[psutil.Process] = set()
    found = set(processes)
    while fresh := found - family:
        for process in fresh:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()  # so that none starts another behind our back
        family |= fresh
        found = set(with_descendants(fresh))
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 5
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.01)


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
