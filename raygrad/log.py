"""The logger for everything that raygrad says to a person."""

import logging
import sys


class _UnlessConfigured(logging.Handler):
    """Prints to the current stderr, which a progress bar may have replaced, unless the program's logging does so."""

    def emit(self, record: logging.LogRecord) -> None:
        if not any(type(handler) is logging.StreamHandler for handler in logging.getLogger().handlers):
            print(self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("raygrad")
logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
