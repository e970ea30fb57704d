"""Ctrl-C and SIGTERM on the driver."""

import math
import signal
import threading
import time
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """The first signal asks for a stop within `seconds`, the second for one at once, and the third waits for nothing.

    `connected` puts the program's own handlers back.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds, self.deadline = seconds, math.inf
        self.received: list[int] = []
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    signal.signal(number, self._receive)

    def check(self) -> None:
        """End the program as the signal would have."""
        if self.received:
            raise KeyboardInterrupt if self.received[0] == signal.SIGINT else SystemExit(128 + self.received[0])

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number != signal.SIGINT and self.received:
            return  # a scheduler and a wrapper script may each send one
        self.received.append(number)
        self.deadline = time.monotonic() + (self.seconds if len(self.received) == 1 else 0)
        if len(self.received) > 2:
            self.check()
