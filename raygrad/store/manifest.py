"""The manifest, which makes a folder a run. Only rank 0 writes it, or under `launch` the driver's node."""

import dataclasses
import os
import socket
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psutil

from raygrad.errors import RunFolderError
from raygrad.store import files

FORMAT = 1
FILE_NAME = "raygrad.json"
RUNS_FOLDER = "raygrad_runs"
LAUNCH_MARKER = ".launch-"  # followed by the id of the launch
_SEARCH_DEPTH = 4
_CLOCK_SLACK_SECONDS = 600  # setting the clock, or suspending the machine, shifts a process's apparent start
_TELLTALES = ("steps", "ranks", "parameters", "latest")


@dataclass
class Attempt:
    """One stretch of training. A resume or a restart begins another, whose steps replace those from its first on."""

    first_step: int
    nodes: list[str]  # the host of each rank
    end_step: int | None = None
    monitored: bool = False
    takes_orders: bool = False
    alike_hardware: bool = True
    unreplicated: list[str] = field(default_factory=list)  # parameters that may differ between ranks
    explosion_threshold: float | None = None
    vanishing_threshold: float = 1e-7
    silence_timeout: float = 120.0
    log_layers: bool = False
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    started: float = field(default_factory=time.time)

    def is_local(self) -> bool:
        return self.host == socket.gethostname()


@dataclass
class Manifest:
    shapes: dict[str, list[int]]  # by parameter name
    attempts: list[Attempt]
    state: Literal["running", "finished", "stopped", "failed"] = "running"

    @property
    def attempt(self) -> int:
        return len(self.attempts) - 1

    def horizon(self, attempt: int) -> float:
        """The first of this attempt's steps that a later attempt replaced."""
        return min((later.first_step for later in self.attempts[attempt + 1 :]), default=float("inf"))

    def has_ended(self) -> bool:
        """A killed run says that it is running, which only its own host can see through."""
        latest = self.attempts[-1]
        return self.state != "running" or (latest.is_local() and _is_dead(latest.pid, latest.started))

    def write(self, folder: Path) -> None:
        files.write_json(folder / FILE_NAME, {"format": FORMAT, **dataclasses.asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / FILE_NAME
        try:
            content = files.read_json(path)
            if content["format"] > FORMAT:
                raise RunFolderError(
                    f"{folder} has format {content['format']}, and this raygrad reads up to {FORMAT}. Upgrade raygrad."
                )
            first, *later = (Attempt(**attempt) for attempt in content["attempts"])
            return cls(dict(content["shapes"]), [first, *later], content["state"])
        except FileNotFoundError:
            raise RunFolderError(f"{folder} holds no run: it has no {FILE_NAME}.") from None
        except (KeyError, TypeError, ValueError) as error:
            raise RunFolderError(f"{path} is not a raygrad manifest: {error!r}") from error


def _is_dead(pid: int, alive_at: float) -> bool:
    """A process that is younger than the attempt has only been given the same id."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE or process.create_time() > alive_at + _CLOCK_SLACK_SECONDS
    except psutil.NoSuchProcess:
        return True


def is_launched(run: Path) -> bool:
    """Whether a `launch` holds the run, or did when it was killed. Its further fits lie one folder below its marker."""
    return any(any(folder.glob(f"{LAUNCH_MARKER}*")) for folder in (run, run.parent))


def new_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:6]}"


def find_run(folder: Path) -> Path:
    """The folder itself if it is a run, or else the run below it that started last."""
    try:
        names = {path.name for path in folder.iterdir()}
    except FileNotFoundError:
        raise RunFolderError(f"{folder} does not exist. Give a run's folder, or one above it.") from None
    except NotADirectoryError:
        raise RunFolderError(f"{folder} is not a folder. Give a run's folder, or one above it.") from None
    except OSError as error:
        raise RunFolderError(f"{folder} cannot be read: {error.strerror}.") from error
    if FILE_NAME in names:
        return folder
    if runs := [path.parent for depth in range(1, _SEARCH_DEPTH + 1) for path in folder.glob("*/" * depth + FILE_NAME)]:
        return max(runs, key=_started)
    if any(any((folder / name).glob("*.parquet")) for name in _TELLTALES):
        raise RunFolderError(f"{folder} has a run's tables but not its {FILE_NAME}. If it is a copy, copy it again.")
    where = f"nor up to {_SEARCH_DEPTH} folders below it" if names else "which is empty"
    raise RunFolderError(
        f"There is no run in {folder}, {where}. A run appears under the Trainer's default_root_dir when training "
        "starts with one of raygrad's callbacks."
    )


def _started(run: Path) -> float:
    try:
        return Manifest.read(run).attempts[-1].started
    except RunFolderError:  # reported if it is the one chosen, and no obstacle otherwise
        return (run / FILE_NAME).stat().st_mtime
