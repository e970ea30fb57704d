import subprocess
import sys
from pathlib import Path

import ray

from raygrad.cluster import ray_private


def test_ray_keeps_to_loopback_even_if_it_was_imported_for_a_cluster():
    code = """
from ray._private import services
from raygrad.cluster import ray_private
services.node_ip_address_from_perspective = lambda address: "routable"
with ray_private.single_machine():
    assert services.get_node_ip_address() == "127.0.0.1"
assert services.get_node_ip_address() == "routable"
"""
    subprocess.run(["env", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1", sys.executable, "-c", code], check=True)


def test_the_daemons_have_these_names():
    assert set(ray_private.DAEMONS) <= {path.name for path in Path(ray.__file__).parent.glob("core/src/ray/*/*")}
