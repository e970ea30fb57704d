"""Running whole programs as a user would, and watching what they leave behind and connect to."""

import contextlib
import ipaddress
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from raygrad.cluster.processes import is_alive

REPOSITORY = Path(__file__).parent.parent
SITE = REPOSITORY / "tests/site"
PYTHONPATH = f"{SITE}{os.pathsep}{REPOSITORY}"


def _can_isolate():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip", "strace")))
    return tools and os.geteuid() == 0 and subprocess.run(["unshare", "--net", "true"]).returncode == 0


CAN_ISOLATE = _can_isolate()
needs_namespaces = pytest.mark.skipif(not CAN_ISOLATE, reason="network namespaces need root, iproute2 and strace")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


class Program:
    """Use as a context manager, which ends whatever is still running."""

    def __init__(self, *command, cwd, env=None):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self._process = psutil.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid, self._family = self._process.pid, {psutil.Process(self._process.pid)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._note_family()
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        print(self.output)
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def until(self, condition, seconds=240):
        def check():
            ended = self._process.poll() is not None
            self._note_family()
            result = condition()
            assert result or not ended, "the program ended first"
            time.sleep(0 if result else 0.2)
            return result

        return wait_for(check, seconds)

    def _note_family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family.update(self._process.children(recursive=True))

    def wait(self):
        self.until(lambda: self._process.poll() is not None)
        return self._process.returncode

    def survivors(self):
        """Of all the processes that it was ever seen to have."""
        return list(filter(is_alive, self._family))


def run(*command, **options):
    """Its output. It must succeed, and leave no process."""
    with Program(*command, **options) as program:
        assert program.wait() == 0
        wait_for(lambda: not program.survivors(), 5)
        return program.output


def run_traced(*command, cwd, **variables):
    """As `run`, with none of Ray's settings and a fresh home, on a network with no way out.

    Returns the output, and what was bound or contacted that is not loopback.
    """
    home, trace = cwd / "home", cwd / "trace"
    home.mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "NCCL_", "PYTHONPATH"))}
    network = """ip link set lo up; ip link add eth0 type veth; ip addr add 192.0.2.1/24 dev eth0; ip link set eth0 up
        exec "$@\""""
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto,sendmmsg", "-s0", "-o", trace]
    isolated = ["unshare", "--net", "sh", "-ec", network, "sh", *strace]
    output = run(*isolated, *command, cwd=cwd, env=env | {"HOME": str(home)} | variables)
    assert not {".ray", "ray_bootstrap_config.yaml"} & {path.name for path in home.iterdir()}

    calls = re.findall(r'(\w+)\(.*?port=htons\((\d+)\).*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert calls
    return output, {(call, host, int(port)) for call, port, host in calls if port == "53" or not _is_loopback(host)}


def _is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
