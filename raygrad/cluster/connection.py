"""The driver's Ray, for the length of one launch."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from raygrad.cluster import janitor, processes, ray_train_private
from raygrad.cluster.embedded import embedded_ray
from raygrad.cluster.interrupts import SIGNALS
from raygrad.cluster.room import is_listening
from raygrad.errors import ConfigurationError, LaunchError

_TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # how soon an end or a failure is noticed
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # an actor that only Ray Train's own restarts have a use for
    # A worker's directory, print and logging stay as they are in any Python program.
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
        stack.enter_context(ray_train_private.uncoloured_output())
        if threading.current_thread() is threading.main_thread():
            # Ray and the launch take them over, and never give them back.
            for number in SIGNALS:
                stack.callback(signal.signal, number, signal.getsignal(number))
        scratch = None
        if ray.is_initialized():
            pass
        elif address and address != "local":
            _join(address)
            stack.callback(ray.shutdown)
        else:
            scratch = processes.make_scratch()
            stack.enter_context(janitor.on_duty(scratch))
            home = {"env_vars": {"HOME": str(Path.home())}}  # the daemons get a private one
            stack.enter_context(embedded_ray(scratch, num_cpus=cpus, runtime_env=home))
        yield scratch


def _join(address: str) -> None:
    if "://" in address:
        raise ConfigurationError(
            f"The driver has to run on a node of the cluster, so it cannot use {address}. "
            "Start it there with the head's HOST:PORT, or send it with `ray job submit`."
        )
    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and port.isdigit() and int(port) < 2**16):
        raise ConfigurationError(f"{address!r} is no address of a Ray. Give the head's HOST:PORT, or 'auto'.")
    if host and not is_listening(host.strip("[]"), int(port), timeout=10):  # Ray itself would try for minutes
        raise LaunchError(f"No Ray answers at {address}. Start one there, or give neither address nor RAY_ADDRESS.")
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise LaunchError(f"The Ray at {address} could not be joined: {error}") from error
