"""Rank 0's output, shown on the driver as it was written: Ray's own forwarding garbles a progress bar."""

import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

STREAMS = ("stdout", "stderr")
_TERMINAL_VARIABLES = ("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR")
_SHOW_CURSOR = "\x1b[?25h"


class _Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name: str, is_terminal: bool, tell: Callable[[str, str], None]) -> None:
        self._name, self._is_terminal, self._tell = name, is_terminal, tell
        self._owner, self._original = os.getpid(), getattr(sys, name)

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if os.getpid() == self._owner:
            self._tell(self._name, text)
        else:  # a loader's forked worker, which lacks the thread that sends
            print(text, end="", file=self._original, flush=True)
        return len(text)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._is_terminal

    def fileno(self) -> int:
        return 1 + STREAMS.index(self._name)


class Console:
    """Made on the driver, and sent to the workers."""

    def __init__(self) -> None:
        self._is_terminal = {name: getattr(sys, name).isatty() for name in STREAMS}
        self._variables = {name: os.environ[name] for name in _TERMINAL_VARIABLES if name in os.environ}
        self._variables["COLUMNS"], self._variables["LINES"] = map(str, shutil.get_terminal_size())
        self._mid_line = False

    @contextmanager
    def capturing(self, tell: Callable[[str, str], None]) -> Iterator[None]:
        """On rank 0."""
        os.environ.update(self._variables)
        out, err = (_Stream(name, self._is_terminal[name], tell) for name in STREAMS)
        with redirect_stdout(out), redirect_stderr(err):  # type: ignore[type-var]
            yield

    def show(self, name: str, text: str) -> None:
        """On the driver."""
        self._mid_line = not text.endswith("\n") if text else self._mid_line
        stream = getattr(sys, name)
        encoding = stream.encoding or "utf-8"
        with suppress(OSError):  # Ctrl-C also ends a `| tee`, and the ranks have yet to save
            print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)

    def end_line(self) -> None:
        """Before the driver speaks: a progress bar leaves its line open, and the cursor hidden."""
        if self._mid_line:
            self.show("stdout", _SHOW_CURSOR * self._is_terminal["stdout"] + "\n")
