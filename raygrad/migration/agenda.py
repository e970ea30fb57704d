"""The migrations that a run has been asked for: which are due, which wait, and which are done."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from raygrad.errors import ConfigurationError
from raygrad.migration.order import MigrationOrder
from raygrad.migration.report import MigrationReport
from raygrad.migration.target import Target

Request = str | Mapping[str, Any]
"""A kind, or a dict with "to" and options."""

_TIME = re.compile(r"(?:(step|epoch)[ :=_-]*)?(\d+)")


def make_order(order_id: str, request: Request, step: int | None = None) -> MigrationOrder:
    options: dict[str, Any] = dict(request) if isinstance(request, Mapping) else {"to": request}
    if "to" not in options:
        raise ConfigurationError(f"{request!r} names no kind. Write it as in {{'to': 'lion', 'lr': 1e-4}}.")
    own = {name: options.pop(name) for name in ("to", "optimizer", "dry_run") if name in options}
    return MigrationOrder(order_id, options=options, step=step, **own)


def is_live(order: MigrationOrder) -> bool:
    """Whether it came from outside the run, through the migration actor."""
    return not order.id.startswith(("schedule-", "rule-"))


def check_probation(steps: Any) -> int:
    if isinstance(steps, bool) or not isinstance(steps, int) or steps < 0:
        raise ConfigurationError(f"probation={steps!r} cannot work. Give a whole number of steps, or 0 for none.")
    return steps


def parse_order(order: MigrationOrder, probation: int = 0) -> tuple[Target, int]:
    """What the order asks for, and its steps of probation."""
    options = dict(order.options)
    probation = check_probation(options.pop("probation", probation))
    return Target.parse(order.to, options), probation


@dataclasses.dataclass(frozen=True)
class Entry:
    unit: str  # "step" or "epoch"
    count: int
    order: MigrationOrder

    def time_left(self, steps: int, epochs: int) -> int:
        """In its own unit, when so many are done."""
        return self.count - (steps if self.unit == "step" else epochs)


def parse_schedule(schedule: Mapping[int | str, Any]) -> list[Entry]:
    if not isinstance(schedule, Mapping):
        raise ConfigurationError(f"schedule={schedule!r} cannot work. Give a dict, such as {{2000: 'muon'}}.")
    entries: dict[str, Entry] = {}
    for time, requests in schedule.items():
        if not (match := _TIME.fullmatch(str(time).strip().lower())):
            raise ConfigurationError(f"{time!r} is no time in a schedule. Give steps done, 2000, or epochs, 'epoch 3'.")
        unit, count = match[1] or "step", int(match[2])
        for request in requests if isinstance(requests, list | tuple) else [requests]:
            order = make_order("", request)
            order = dataclasses.replace(order, id=f"schedule-{order.optimizer}-{unit}-{count}")
            parse_order(order)
            if order.id in entries:
                raise ConfigurationError(f"The schedule has two entries for one optimizer at {unit} {count}. Keep one.")
            entries[order.id] = Entry(unit, count, order)
    return sorted(entries.values(), key=lambda entry: entry.count)


class Agenda:
    """The same on every rank, as long as every rank makes the same calls."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = list(entries)
        self.waiting: list[MigrationOrder] = []
        self.done: dict[str, MigrationReport] = {}
        self.was_restored = False

    def knows(self, order_id: str) -> bool:
        return order_id in self.done or any(order.id == order_id for order in self.waiting)

    def add(self, order: MigrationOrder) -> None:
        if not self.knows(order.id):
            self.waiting.append(order)

    def drop_past(self, steps: int, epochs: int) -> list[Entry]:
        """For a resumed run. Returns the entries that are past and were never carried out."""
        past = [entry for entry in self._entries if entry.time_left(steps, epochs) < 0]
        self._entries = [entry for entry in self._entries if entry not in past]
        return [entry for entry in past if not self.knows(entry.order.id)]

    def due(self, steps: int, epochs: int) -> list[MigrationOrder]:
        """The orders whose time has come, now that so many steps and epochs are done, oldest first."""
        for entry in [each for each in self._entries if each.time_left(steps, epochs) <= 0]:
            self._entries.remove(entry)
            self.add(entry.order)
        return [order for order in self.waiting if (order.step or 0) <= steps]

    def finish(self, order: MigrationOrder, report: MigrationReport) -> None:
        self.waiting = [each for each in self.waiting if each.id != order.id]
        self.done[order.id] = report

    def state_dict(self, on_their_way: Iterable[MigrationOrder] = ()) -> dict[str, Any]:
        """A live order that waits is left out: its caller may be told of an abort after this is saved."""
        waiting = [*self.waiting, *(order for order in on_their_way if not self.knows(order.id))]
        return {
            "waiting": [order.to_dict() for order in waiting if not is_live(order)],
            "done": {order_id: report.to_dict() for order_id, report in self.done.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.was_restored = True
        self.waiting = [MigrationOrder.from_dict(order) for order in state["waiting"]]
        self.done = {order_id: MigrationReport.from_dict(report) for order_id, report in state["done"].items()}
