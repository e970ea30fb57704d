"""What a rank sends to the actors and hears from them. No method here blocks unless its name says that it waits."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from raygrad.aggregation.messages import Delivery, MigrationNews, MigrationPost, News, Poll, RunKey
from raygrad.cluster.channel import Channel
from raygrad.cluster.link import Link
from raygrad.health.silence import FINISHED, Place
from raygrad.migration.order import MigrationOrder
from raygrad.migration.report import MigrationReport
from raygrad.stats.step import StepFigures

_QUEUE_BYTES = 128 * 2**20
_STEPS_A_DELIVERY = 250
# Steps are finished by the channel's thread, unless so many wait that it must be held up: each holds pinned memory.
_MOST_UNFINISHED = 64


class Unfinished(Protocol):
    """A step whose figures may still be on their way from the device."""

    def is_ready(self) -> bool: ...

    def finish(self) -> StepFigures: ...


class FigureCourier:
    def __init__(
        self,
        link: Link,
        run: RunKey,
        rank: int,
        node_size: int,
        parameters: int,
        place: Place,
        on_news: Callable[[News], None],
        on_trouble: Callable[[str], None],
    ) -> None:
        self.place = place
        self.series: bytes | None = None  # the running statistics, as last asked for
        self._link, self._run, self._rank, self._node_size, self._on_news = link, run, rank, node_size, on_news
        self._unfinished: deque[Unfinished] = deque()
        self._finishing = threading.Lock()
        self._queue: deque[StepFigures] = deque(maxlen=_QUEUE_BYTES // (2000 + 150 * parameters))  # drops the oldest
        self._in_flight: list[StepFigures] = []
        self._last_step = self._delivered_step = self._urgent_step = -1
        self._delivered_place: Place | None = None
        self._wish: Poll | None = None
        self.channel = Channel(self._exchange, 0.5, on_trouble)
        self.channel.start()

    def send(self, step: int, figures: Unfinished) -> None:
        self._unfinished.append(figures)
        self._last_step = step
        if len(self._unfinished) > _MOST_UNFINISHED:
            self._finish_ready()
        if len(self._queue) >= _STEPS_A_DELIVERY:
            self.channel.hurry()

    def wait_for_series(self, patience: float) -> bytes | None:
        """On rank 0, the running statistics with every step so far; if the actors are stuck, older ones."""
        self._urgent_step = self._last_step
        self.channel.hurry()
        if self._rank == 0 and self._last_step >= 0:
            self._wish = Poll(self._run, series_after=self._last_step)
            self.channel.wait_until(lambda: self._wish is None, patience, 2 * patience)
        return self.series

    def wait_to_close(self, patience: float) -> bool:
        """Deliver the rest. On rank 0, True means that the run folder is complete."""
        self._urgent_step = self._last_step
        last = self.place = self.place._replace(phase=FINISHED)
        try:
            if not self.channel.wait_until(lambda: self._delivered_place is last, patience, 4 * patience):
                return False
            self._wish = Poll(self._run, closing=True) if self._rank == 0 else None
            return self.channel.wait_until(lambda: self._wish is None, patience, 4 * patience)
        finally:
            self.channel.stop()

    def _finish_ready(self) -> None:
        with self._finishing:
            while self._unfinished and self._unfinished[0].is_ready():
                try:
                    self._queue.append(self._unfinished[0].finish())
                finally:
                    self._unfinished.popleft()

    def _exchange(self) -> None:
        place, wish = self.place, self._wish
        self._finish_ready()
        if not self._in_flight:
            self._in_flight = [self._queue.popleft() for _ in range(min(len(self._queue), _STEPS_A_DELIVERY))]
        more = bool(self._unfinished or self._queue)
        if place is not self._delivered_place or place.phase != FINISHED:
            # The root closes once it has heard that all have finished, so that is said last.
            self._deliver({} if more and place.phase == FINISHED else {self._rank: place})
        if self._queue:
            self.channel.hurry()
        if self._rank == 0:
            news: News = self._link.call("root", wish or Poll(self._run))
            self._on_news(news)
            if news.answered and wish is self._wish:
                self.series, self._wish = news.series or self.series, None

    def _deliver(self, places: dict[int, Place]) -> None:
        steps, self._in_flight = self._in_flight, []
        finished = any(place.phase == FINISHED for place in places.values())
        urgent = finished or self._delivered_step < self._urgent_step
        try:
            self._link.call("node", Delivery(self._run, steps, places, self._node_size, urgent))
        except ConnectionError:
            self._in_flight = steps
            raise
        self._delivered_step = steps[-1].step if steps else self._delivered_step
        self._delivered_place = places.get(self._rank)


class MigrationCourier:
    def __init__(
        self,
        link: Link,
        run: RunKey,
        rank: int,
        world_size: int,
        on_report: Callable[[MigrationReport], None],
        on_trouble: Callable[[str], None],
    ) -> None:
        self._link, self._run, self._rank, self._world_size, self._on_report = link, run, rank, world_size, on_report
        self._orders: deque[MigrationOrder] = deque()
        self._seen: set[str] = set()
        self._has_called = False
        self.unstored: dict[str, MigrationReport] = {}
        self.channel = Channel(self._exchange, 0.25, on_trouble)
        self.channel.start()

    def take_orders(self) -> list[MigrationOrder]:
        return [self._orders.popleft() for _ in range(len(self._orders))]

    def send(self, order_id: str, report: MigrationReport) -> None:
        self.unstored[order_id] = report
        self.channel.hurry()

    def wait_to_close(self, patience: float) -> None:
        self.channel.wait_until(lambda: not self.unstored, patience, 4 * patience)
        self.channel.stop()

    def _exchange(self) -> None:
        # Every rank calls once at first, so that its channel can tell a starting Ray from a stuck one.
        if self._rank != 0 and self._has_called and not self.unstored:
            return
        self._has_called = True
        post = MigrationPost(self._run, self._rank, self._world_size, self.unstored.copy())
        news: MigrationNews = self._link.call("migration", post)
        self._orders.extend(order for order in news.orders if order.id not in self._seen)
        self._seen.update(order.id for order in news.orders)
        for order_id, report in news.combined.items():
            self._on_report(report)
            del self.unstored[order_id]
