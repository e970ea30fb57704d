"""A small process that clears an embedded Ray away if the program that started it is killed outright."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raygrad.cluster import processes


@contextmanager
def on_duty(scratch: Path) -> Iterator[None]:
    janitor = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(os.getpid()), scratch],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of a signal to the program's group
    )
    try:
        yield
    finally:
        janitor.kill()
        janitor.wait()


if __name__ == "__main__":
    while os.getppid() == int(sys.argv[1]):
        time.sleep(0.2)
    processes.sweep(Path(sys.argv[2]))
