"""What a process knows about itself when `raygrad.launch` started it. Importing this does not import Ray."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from raygrad.cluster.link import Link
    from raygrad.health.alert import Alert
    from raygrad.store.storage import Storage


class Stopped(BaseException):
    """Ends `fit` and the training function on every rank, once the checkpoint of an ordered stop is saved."""


@dataclass(frozen=True)
class Plan:
    """What the driver has decided for the whole launch."""

    id: str
    host: str
    pid: int
    storage: "Storage"
    checkpoint_steps: int | None
    checkpoint_minutes: float | None
    keep_checkpoints: int


class Driver(Protocol):
    """A worker's line to the program that called `launch`."""

    wants_stop: bool  # kept up to date on rank 0

    def tell(self, kind: str, content: Any) -> None:
        """Does not wait."""

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        """Run it on the driver's machine, which has the run folder. Raises ConnectionError if that is out of reach."""


@dataclass
class Outcome:
    """What rank 0 hands back to the driver."""

    fits: int = 0
    checkpoint: str | None = None
    unsaved: str | None = None  # why the checkpoint at a stop, or at the end of a fit, could not be saved
    stopped_at: int | None = None
    value: Any = None


@dataclass(frozen=True)
class Worker:
    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    local_world_size: int
    device_index: int | None  # of its GPU; None on CPU
    plan: Plan
    link: "Link"
    driver: Driver
    shown_alerts: frozenset[Hashable] = frozenset()  # by the workers before a restart
    outcome: Outcome = field(default_factory=Outcome)

    @property
    def storage(self) -> "Storage":
        """Of the current fit."""
        return self.plan.storage.of_fit(self.outcome.fits)

    def next_fit_has_begun(self) -> bool:
        """Before a restart."""
        return self.driver.call(self.plan.storage.of_fit(self.outcome.fits + 1).is_taken)

    def is_news(self, alert: "Alert") -> bool:
        """False if a replayed step raised it again. A rank that falls silent twice does so for two reasons."""
        key = self.outcome.fits, alert.kind, alert.step, alert.rank, alert.parameter
        self.driver.tell("alert", key)
        return key not in self.shown_alerts or alert.kind == "silent_rank"


_current: Worker | None = None


def current() -> Worker | None:
    """This process's place in the launch, or None outside one."""
    return _current


def become(worker: Worker | None) -> None:
    global _current
    _current = worker


def beside_run_folder[T](function: Callable[..., T], *args: Any) -> T:
    """Call it where the run folder is: here, or under `launch` on the driver's machine."""
    return _current.driver.call(function, *args) if _current else function(*args)
