"""Several hosts on one machine: namespaces on a bridge of their own, with no route out."""

import os
import subprocess
import tempfile
from contextlib import ExitStack

import psutil

from tests.programs import REPOSITORY, Program, wait_for


def _hold(*namespaces):
    """A process that keeps namespaces alive. Killing it ends everything in them."""
    keeper = psutil.Popen(["unshare", *namespaces, "--pid", "--fork", "--kill-child", "--mount-proc", "sleep", "900"])
    [first] = wait_for(lambda: [child for child in keeper.children() if child.name() == "sleep"])
    return keeper, first.pid


class Host:
    def __init__(self, network, name, address):
        self.name, self.address, self._network = name, address, network
        self._keeper, self.pid = _hold("--net", "--uts")
        home = network.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        self.env = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "GLOO_SOCKET_IFNAME": "eth0",
            "PYTHONPATH": str(REPOSITORY),
        }

    def enter(self, cwd="/"):
        return ["nsenter", "--target", str(self.pid), "--net", "--uts", "--pid", "--mount", f"--wdns={cwd}"]

    def start(self, *command, cwd):
        return self._network.enter_context(Program(*self.enter(cwd), *command, cwd=cwd, env=self.env))

    def kill(self):
        if self._keeper.poll() is None:
            self._keeper.kill()
            self._keeper.wait()


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self._count = 0
        keeper, self._switch = _hold("--net")
        self.callback(keeper.wait)
        self.callback(keeper.kill)
        self._at_switch("ip link add switch type bridge; ip link set switch up")

    def add_host(self):
        self._count += 1
        name = f"host-{self._count}"
        host = Host(self, name, f"192.0.2.{self._count}")
        self.callback(host.kill)
        self._at_switch(
            f"ip link add {name} type veth peer name eth0 netns {host.pid}; ip link set {name} master switch up"
        )
        setup = f"""hostname {name}; mount -t tmpfs shm /dev/shm
            ip link set lo up; ip addr add {host.address}/24 dev eth0; ip link set eth0 up"""
        subprocess.run([*host.enter(), "sh", "-ec", setup], check=True)
        return host

    def _at_switch(self, script):
        subprocess.run(["nsenter", "--target", str(self._switch), "--net", "sh", "-ec", script], check=True)
