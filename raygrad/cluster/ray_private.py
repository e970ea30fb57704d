"""Every private name of Ray that raygrad uses. tests/cluster/test_ray_private.py fails when one moves."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

# Ray's own processes, without which a node is lost.
DAEMONS = ("gcs_server", "raylet")


@contextmanager
def single_machine() -> Iterator[None]:
    """Ray reads its single-machine switch on import and its token once, and the user may have done both already."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
        AuthenticationTokenLoader.instance().reset_cache()
