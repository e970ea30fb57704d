"""Several hosts on one machine: namespaces on a bridge of their own, with no route out."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.programs import REPOSITORY, SITE, Program, wait_for

# Ray finds a node's address by way of a public DNS server's.
_OWN_ADDRESS = """import ray._private.services as services
services.node_ip_address_from_perspective = lambda address=None: {!r}
"""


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
            "PYTHONPATH": os.environ.get("PYTHONPATH", str(REPOSITORY)),
        }

    def enter(self, cwd="/"):
        return ["nsenter", "--target", str(self.pid), "--net", "--uts", "--pid", "--mount", f"--wdns={cwd}"]

    def start(self, *command, cwd):
        return self._network.enter_context(Program(*self.enter(cwd), *command, cwd=cwd, env=self.env))

    def start_ray(self, head, cwd):
        """A node with one CPU, in `head`'s cluster. Nothing of it looks for an address outside this network."""
        home = Path(self.env["HOME"])
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        (home / "token").write_text("0" * 64)
        (home / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"192.0.2.{n} host-{n}\n" for n in range(1, 9)))
        (home / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        # Python runs only the first sitecustomize on its path. The benchmark goes without the tests' own.
        hidden = (SITE / "sitecustomize.py").read_text() if str(SITE) in self.env["PYTHONPATH"] else ""
        (home / "sitecustomize.py").write_text(hidden + _OWN_ADDRESS.format(self.address))
        self.shell(f"for name in hosts nsswitch.conf; do mount --bind {home}/$name /etc/$name; done")
        del self.env["GLOO_SOCKET_IFNAME"]  # launch has to find it
        self.env |= {
            "PYTHONPATH": f"{home}:{self.env['PYTHONPATH']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(home / "token"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_enable_worker_prestart": "0",
        }
        role = ["--head", "--include-dashboard=false"] if head is self else [f"--address={head.address}:6379"]
        sizes = ["--num-cpus=1", "--object-store-memory=100000000", f"--node-ip-address={self.address}"]
        ray = self.start(sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block", *role, *sizes, cwd=cwd)
        ray.until(lambda: "Ray runtime started" in ray.output)

    def shell(self, script):
        subprocess.run([*self.enter(), "sh", "-ec", script], check=True)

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
        host.shell(setup)
        return host

    def _at_switch(self, script):
        subprocess.run(["nsenter", "--target", str(self._switch), "--net", "sh", "-ec", script], check=True)
