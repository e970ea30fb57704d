"""What ranks and actors send each other."""

from dataclasses import dataclass, field
from pathlib import Path

from raygrad.health.alert import Alert
from raygrad.health.silence import Place
from raygrad.migration.order import MigrationOrder
from raygrad.migration.report import MigrationReport
from raygrad.stats.step import StepFigures


@dataclass(frozen=True)
class RunKey:
    """All that an actor needs to pick up a run, also after its own restart: the rest is in the folder."""

    folder: Path
    attempt: int


@dataclass
class Delivery:
    """From a rank to its node's actor, and from there to the root."""

    run: RunKey
    steps: list[StepFigures]
    places: dict[int, Place]
    node_size: int  # how many ranks deliver to the same node actor
    urgent: bool = False  # somebody waits for these figures


@dataclass(frozen=True)
class Poll:
    """From rank 0 to the root."""

    run: RunKey
    series_after: int | None = None  # send the running statistics once this step is in them
    closing: bool = False


@dataclass
class News:
    """The root's answer to a poll."""

    alerts: list[Alert] = field(default_factory=list)
    scalars: list[tuple[int, dict[str, float]]] = field(default_factory=list)  # for Lightning's loggers, by their step
    trouble: str | None = None
    series: bytes | None = None
    answered: bool = False  # what the poll waited for has happened


@dataclass(frozen=True)
class MigrationPost:
    """From a rank to the migration actor. A rank sends each report again until it hears that it is stored."""

    run: RunKey
    rank: int
    world_size: int
    reports: dict[str, MigrationReport]  # by order id


@dataclass(frozen=True)
class MigrationNews:
    orders: list[MigrationOrder]  # all that await a report
    combined: dict[str, MigrationReport]  # of those posted, the ones now stored
