"""The driver's Ray, for the length of one launch."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from raygrad.cluster import janitor, processes
from raygrad.cluster.embedded import embedded_ray

# A worker's directory, print and logging stay as they are in any Python program.
_TRAIN_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
}


@contextmanager
def connected(address: str | None, cpus: int) -> Iterator[Path | None]:
    """Use the program's Ray, or join the one at `address`, or else start one and yield its private folder."""
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        stack.enter_context(processes.environment(**_TRAIN_SETTINGS))
        if threading.current_thread() is threading.main_thread():
            # Ray takes both over, and never gives them back.
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.getsignal(number))
        scratch = None
        if ray.is_initialized():
            pass
        elif address and address != "local":
            ray.init(address, logging_level=logging.ERROR)
            stack.callback(ray.shutdown)
        else:
            scratch = processes.make_scratch()
            stack.enter_context(janitor.on_duty(scratch))
            stack.enter_context(processes.environment(RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0"))
            home = {"env_vars": {"HOME": str(Path.home())}}  # the daemons get a private one
            stack.enter_context(embedded_ray(scratch, num_cpus=cpus, runtime_env=home))
        yield scratch
