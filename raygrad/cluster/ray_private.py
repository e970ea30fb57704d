"""The private names of Ray that an embedded start uses. tests/cluster/test_ray_private.py fails when one moves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from ray._private import node, ray_constants, services
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from raygrad.cluster.patching import replaced

# Ray's own processes, without which a node is lost.
DAEMONS = ("gcs_server", "raylet")


@contextmanager
def single_machine() -> Iterator[None]:
    """Ray reads its single-machine switch on import and its token once, and the user may have done both already."""
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        with replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
            yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def few_daemons_apart(forwards_output: bool) -> Iterator[None]:
    """Around `ray.init`. Its daemons get sessions of their own, where a signal to the program's group misses them.

    The autoscaler's monitor and the dashboard's server, which Ray starts even with no dashboard, are left out.
    """
    unused = ["start_monitor", "start_api_server", *([] if forwards_output else ["start_log_monitor"])]
    with ExitStack() as stack:
        for name in unused:
            stack.enter_context(replaced(node.Node, name, lambda *_, **__: None))
        apart = partial(services.ConsolePopen, start_new_session=True)
        stack.enter_context(replaced(services, "ConsolePopen", apart))
        yield
