"""The ranks' side of the relay (see relay_process.py). Importing this does not import Ray."""

import contextlib
import multiprocessing.util
import os
import pickle
import secrets
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import ClassVar

from raygrad.cluster import processes
from raygrad.cluster.link import Link, Target
from raygrad.errors import RaygradError

_MOST_STARTS = 5
# Ray takes seconds to start, so it is kept this long for the next fit.
_IDLE_SECONDS = 60.0


@dataclass(frozen=True)
class RelayConfig:
    owner: int  # rank 0's process id
    listener: int  # a file descriptor
    key: bytes
    scratch: Path
    cluster: str | None  # the address of a Ray to join


def as_connection(peer: socket.socket) -> Connection:
    peer.setblocking(True)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(peer.detach())


class RelayLink(Link):
    """For one thread."""

    def __init__(self, host: str, port: int, key: bytes) -> None:
        self._address, self._key = (host, port), key
        self._connection: Connection | None = None

    def send(self, target: Target, message: bytes) -> bytes:
        try:
            if self._connection is None:
                self._connection = as_connection(socket.create_connection(self._address))
                answer_challenge(self._connection, self._key)
                deliver_challenge(self._connection, self._key)
            self._connection.send((target, message))
            answer, failure = self._connection.recv()
        except ConnectionRefusedError:
            raise ConnectionRefusedError("Ray is not running") from None
        except (EOFError, OSError) as error:
            self._connection = None
            raise ConnectionError("the connection to Ray was lost") from error
        if failure:
            raise RaygradError(failure)
        return answer


class Relay:
    """Rank 0 owns the listening socket, so that ranks can connect before the relay is up, and while it restarts."""

    _idle: ClassVar[dict[tuple[int, bool], "Relay"]] = {}  # by process id, which tells a fork from its parent

    def __init__(self, other_hosts: bool) -> None:
        if not other_hosts:
            self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        else:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            self._listener = socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)
        self.port: int = self._listener.getsockname()[1]
        self.key = secrets.token_bytes(32)
        self.failure: str | None = None  # the last words of a relay that would not stay up
        self._kind = os.getpid(), other_hosts
        self._lock = threading.Lock()
        self._stopped = False
        self._process: subprocess.Popen[bytes] | None = None
        self._expiry: threading.Timer | None = None
        self._keeper = threading.Thread(target=self._keep_running, name="raygrad-relay", daemon=True)
        self._keeper.start()
        # Unlike atexit, this also runs at the end of a spawned rank, and does not run in a forked data loader.
        self.stop = multiprocessing.util.Finalize(None, self._stop, exitpriority=0)

    @classmethod
    def acquire(cls, other_hosts: bool) -> "Relay":
        relay = cls._idle.pop((os.getpid(), other_hosts), None)
        if relay and relay._expiry:
            relay._expiry.cancel()
        return relay if relay and not relay._stopped else cls(other_hosts)

    def release(self) -> None:
        if self._idle.setdefault(self._kind, self) is not self:
            self.stop()
            return
        self._expiry = threading.Timer(_IDLE_SECONDS, self._expire)
        self._expiry.daemon = True
        self._expiry.start()

    def _expire(self) -> None:
        if relay := self._idle.pop(self._kind, None):
            relay.stop()

    def _keep_running(self) -> None:
        try:
            for _ in range(_MOST_STARTS):
                last_words = self._run_once()
                if self._stopped:
                    return
            self.failure = last_words
        except OSError as error:
            self.failure = str(error)
        finally:
            self._stopped = True
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)  # refuses the waiting ranks, whoever else holds the socket
            self._listener.close()

    def _run_once(self) -> str:
        scratch = processes.make_scratch()
        try:
            with (scratch / "relay.log").open("w+", errors="replace") as log:
                with self._lock:
                    if self._stopped:
                        return ""
                    self._process = process = self._spawn(scratch, log.fileno())
                process.wait()
                log.seek(0)
                return log.read().strip().rpartition("\n")[2] or f"exit code {process.returncode}"
        finally:
            processes.sweep(scratch)

    def _spawn(self, scratch: Path, log: int) -> "subprocess.Popen[bytes]":
        cluster = _joined_cluster()
        kept = ("RAY_AUTH", "RAY_USE_TLS", "RAY_TLS") if cluster else ()
        variables = {name: value for name, value in os.environ.items() if name[:4] != "RAY_" or name.startswith(kept)}
        variables |= {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
            "RAY_memory_monitor_refresh_ms": "0",  # or Ray kills the actors when training fills the machine's memory
        }
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "raygrad.cluster.relay_process"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=variables,
            pass_fds=[self._listener.fileno()],
            start_new_session=True,  # Ctrl-C is for the Trainer, which then has figures left to send
        )
        assert process.stdin
        config = RelayConfig(os.getpid(), self._listener.fileno(), self.key, scratch, cluster)
        with process.stdin, contextlib.suppress(BrokenPipeError):  # if it has died already, its log says why
            process.stdin.write(pickle.dumps(config))
        return process

    def _stop(self) -> None:
        with self._lock:
            self._stopped = True
        if self._process:
            self._process.kill()
        self._keeper.join()


def _joined_cluster() -> str | None:
    """In a worker of the user's own Ray job, the actors belong on that cluster."""
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else None
