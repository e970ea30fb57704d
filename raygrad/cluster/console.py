"""Rank 0's output, shown on the driver as it was written: Ray's own forwarding garbles a progress bar."""

import io
import os
import queue
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

from ray.exceptions import RayError
from ray.util.queue import Queue

from raygrad.cluster.actors import here

_STREAMS = ("stdout", "stderr")
_TERMINAL_VARIABLES = ("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR")


class _Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name: str, is_terminal: bool, written: "queue.SimpleQueue[tuple[str, str] | None]") -> None:
        self._name, self._is_terminal, self._written = name, is_terminal, written

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._written.put((self._name, text))
        return len(text)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._is_terminal

    def fileno(self) -> int:
        return 1 + _STREAMS.index(self._name)


class Console:
    """Made on the driver, and sent to the workers."""

    def __init__(self) -> None:
        self._queue = Queue(actor_options=here())
        self._is_terminal = {name: getattr(sys, name).isatty() for name in _STREAMS}
        self._variables = {name: os.environ[name] for name in _TERMINAL_VARIABLES if name in os.environ}
        self._variables["COLUMNS"], self._variables["LINES"] = map(str, shutil.get_terminal_size())

    @contextmanager
    def showing(self) -> Iterator[None]:
        """On the driver."""
        thread = threading.Thread(target=self._show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            with suppress(RayError):
                self._queue.put(None)
            thread.join(5)
            self._queue.shutdown(force=True)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """On rank 0."""
        os.environ.update(self._variables)
        written: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
        thread = threading.Thread(target=self._send, args=(written,), daemon=True)
        thread.start()
        out, err = (_Stream(name, self._is_terminal[name], written) for name in _STREAMS)
        try:
            with redirect_stdout(out), redirect_stderr(err):  # type: ignore[type-var]
                yield
        finally:
            written.put(None)
            thread.join(5)

    def _show(self) -> None:
        with suppress(RayError):
            while pieces := self._queue.get():
                for name, text in pieces:
                    print(text, end="", file=getattr(sys, name), flush=True)

    def _send(self, written: "queue.SimpleQueue[tuple[str, str] | None]") -> None:
        while True:
            pieces = [written.get(), *(written.get() for _ in range(written.qsize()))]
            if any(pieces):
                self._queue.put([piece for piece in pieces if piece])
            if None in pieces:
                return
