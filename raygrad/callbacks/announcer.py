"""Passing on what the actors say: to the log, to Lightning's loggers and to the user's functions."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from lightning.pytorch.loggers import Logger

from raygrad.aggregation.messages import News
from raygrad.cluster import worker
from raygrad.health.alert import Alert
from raygrad.log import logger
from raygrad.migration.report import MigrationReport


class Announcer:
    def __init__(self) -> None:
        self.speaks = False  # on rank 0
        self.warned = False
        # Called at once on a thread of their own, so that they hear of a hung training thread and cannot slow it.
        self.handlers: list[Callable[[Alert], object]] = []
        self.listeners: list[Callable[[Alert], None]] = []  # called on the training thread
        self._executor: ThreadPoolExecutor | None = None
        self._unheard: deque[News] = deque()
        self._notes: set[str] = set()

    def hear(self, news: News) -> None:
        if news.trouble:
            self.warn(news.trouble)
        launched = worker.current()
        for alert in filter(launched.is_news, news.alerts) if launched else news.alerts:
            logger.warning("%s", alert)
            for handler in self.handlers:
                self._executor = self._executor or ThreadPoolExecutor(1, "raygrad-alerts")
                self._executor.submit(_call, handler, alert)
        if news.alerts or news.scalars:
            self._unheard.append(news)

    def report(self, report: MigrationReport) -> None:
        if self.speaks:
            logger.info("%s", report)

    def warn(self, trouble: str) -> None:
        if self.speaks and not self.warned:
            self.warned = True
            logger.warning("raygrad may lose figures, because %s. Training goes on.", trouble)

    def note(self, message: str) -> None:
        """Say this once."""
        if self.speaks and message not in self._notes:
            self._notes.add(message)
            logger.info("%s", message)

    def hand_over(self, loggers: Sequence[Logger]) -> None:
        """For the training thread, since loggers expect no other."""
        while self._unheard:
            news = self._unheard.popleft()
            for step, scalars in news.scalars:
                for target in loggers if scalars else ():
                    target.log_metrics(scalars, step)
            for alert in news.alerts:
                for listener in self.listeners:
                    listener(alert)

    def close(self, loggers: Sequence[Logger]) -> None:
        self.listeners = []
        self.hand_over(loggers)
        if self._executor:
            self._executor.shutdown()


def _call(handler: Callable[[Alert], object], alert: Alert) -> None:
    try:
        handler(alert)
    except Exception:
        logger.exception("The on_alert function failed. Training goes on.")
