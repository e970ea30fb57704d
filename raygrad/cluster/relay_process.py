"""The relay: a process beside rank 0 that holds the connection to Ray, and passes the ranks' messages to the actors.

Ranks stay out of Ray because a dying Ray ends every process joined to it, and `ray.init` takes over SIGTERM.
"""

import contextlib
import logging
import os
import pickle
import socket
import sys
import threading
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge

import psutil
import ray

from raygrad.cluster import processes, ray_private
from raygrad.cluster.actors import ActorLink
from raygrad.cluster.embedded import embedded_ray
from raygrad.cluster.relay import RelayConfig, as_connection

_LEAST_OBJECT_STORE = 80 * 2**20


def main() -> None:
    config: RelayConfig = pickle.load(sys.stdin.buffer)
    daemons: list[psutil.Process] = []
    threading.Thread(target=_end_with_owner, args=(config, daemons), daemon=True).start()
    with contextlib.ExitStack() as stack:
        if config.cluster:
            ray.init(config.cluster, logging_level=logging.ERROR, log_to_driver=False)
        else:
            options = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": _LEAST_OBJECT_STORE, "log_to_driver": False}
            stack.enter_context(embedded_ray(config.scratch, **options))
            daemons += [process for process in psutil.Process().children() if process.name() in ray_private.DAEMONS]
        link = ActorLink()
        link.join_node()
        listener = socket.socket(fileno=config.listener)
        while True:
            threading.Thread(target=_serve, args=(listener.accept()[0], config.key, link), daemon=True).start()


def _serve(peer: socket.socket, key: bytes, link: ActorLink) -> None:
    with as_connection(peer) as connection, contextlib.suppress(EOFError, OSError, AuthenticationError):
        deliver_challenge(connection, key)
        answer_challenge(connection, key)
        while True:
            target, message = connection.recv()
            try:
                connection.send((link.send(target, message), None))
            except ray.exceptions.RayError as error:
                connection.send((None, str(error)))


def _end_with_owner(config: RelayConfig, daemons: list[psutil.Process]) -> None:
    """Exit, leaving nothing behind, when rank 0 or Ray dies."""
    while os.getppid() == config.owner and all(map(processes.is_alive, daemons)):
        time.sleep(0.2)
    processes.sweep(config.scratch)
    os._exit(1)


if __name__ == "__main__":
    main()
