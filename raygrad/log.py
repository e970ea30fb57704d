"""The logger for everything that raygrad says to a person."""

import contextlib
import logging
import sys


class _UnlessConfigured(logging.Handler):
    """Prints to the current stderr, which a progress bar may have replaced, unless the program's logging does so."""

    def emit(self, record: logging.LogRecord) -> None:
        if not (logger.propagate and any(map(_prints, logging.getLogger().handlers))):
            with contextlib.suppress(OSError):  # a closed pipe must not end what was being reported
                print(self.format(record), file=sys.stderr, flush=True)


def _prints(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler)


logger = logging.getLogger("raygrad")
logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
