"""A background thread that talks to an actor, so that the training thread never has to."""

import threading
import time
from collections.abc import Callable

# How long Ray may take to give its first answer, and then any other, before it counts as trouble.
_START_SECONDS = 120.0
_STALL_SECONDS = 15.0


class Channel:
    def __init__(self, exchange: Callable[[], None], interval: float, on_trouble: Callable[[str], None]) -> None:
        self._exchange, self._interval, self._on_trouble = exchange, interval, on_trouble
        self._wake = threading.Event()
        self._stopped = False
        self._answered_once = False
        self._unanswered_since: float | None = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="raygrad-channel", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def hurry(self) -> None:
        self._wake.set()

    def check(self) -> None:
        if self._is_overdue(_STALL_SECONDS):
            self._on_trouble("its Ray actors do not answer")

    def wait_until(self, done: Callable[[], bool], patience: float, limit: float) -> bool:
        """Exchange without pause until done, for at most `limit` seconds, or `patience` seconds of silence.

        Silence from before the call counts, so that actors which are stuck cost one wait, not one at each checkpoint.
        """
        deadline = time.monotonic() + limit
        while not done():
            if not self._answered_once:
                deadline = time.monotonic() + limit
            if self._stopped or self._is_overdue(patience) or time.monotonic() > deadline:
                return False
            self._wake.set()
            time.sleep(0.005)
        return True

    def _is_overdue(self, patience: float) -> bool:
        since = self._unanswered_since
        return since is not None and time.monotonic() - since > (patience if self._answered_once else _START_SECONDS)

    def _run(self) -> None:
        while not self._stopped:
            self._wake.clear()
            self._unanswered_since = self._unanswered_since or time.monotonic()
            try:
                self._exchange()
                self._unanswered_since = None
            except Exception as error:
                if not self._stopped:
                    self._on_trouble(str(error) or repr(error))
                self._stopped |= isinstance(error, ConnectionRefusedError)  # nobody will listen again
                time.sleep(self._interval)
            self._answered_once = True
            self._wake.wait(self._interval)
