"""What a process knows about itself when `raygrad.launch` started it. Importing this does not import Ray."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raygrad.cluster.link import Link


@dataclass
class Outcome:
    """What a worker hands back to the driver."""

    folders: list[Path] = field(default_factory=list)  # one a Trainer
    checkpoint: Path | None = None
    value: Any = None


@dataclass(frozen=True)
class Worker:
    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    device_index: int | None  # of its GPU; None on CPU
    folder: Path
    link: "Link"
    local_world_size: int = 1
    outcome: Outcome = field(default_factory=Outcome)

    def next_folder(self) -> Path:
        """The launch's folder for its first run, and one inside it for each further Trainer."""
        folders = self.outcome.folders
        folders.append(self.folder / f"fit-{len(folders) + 1}" if folders else self.folder)
        return folders[-1]


_current: Worker | None = None


def current() -> Worker | None:
    """This process's place in the launch, or None outside one."""
    return _current


def become(worker: Worker) -> None:
    global _current
    _current = worker
