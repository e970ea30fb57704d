"""What a process knows about itself when `raygrad.launch` started it. Importing this does not import Ray."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raygrad.cluster.link import Link


@dataclass(frozen=True)
class Worker:
    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    device_index: int | None  # of its GPU; None on CPU
    folder: Path
    link: "Link"


_current: Worker | None = None


def current() -> Worker | None:
    """This process's place in the launch, or None outside one."""
    return _current


def become(worker: Worker) -> None:
    global _current
    _current = worker
