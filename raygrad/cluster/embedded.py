"""A Ray of our own, which listens on loopback and contacts nothing outside the machine."""

import logging
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from raygrad.cluster import processes, ray_private

_QUIET = {
    # Otherwise Ray listens on a routable address, which it finds by way of a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Spare workers would go unused, and take seconds of CPU from the start of training.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@contextmanager
def embedded_ray(scratch: Path, **options: Any) -> Iterator[None]:
    """Start Ray with its files in `scratch`. On the way out, its processes and that folder are removed."""
    (scratch / "token").write_text(secrets.token_hex(32))
    # Without this file in their home, Ray's daemons ask three cloud metadata addresses which cloud they are on.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    for_daemons = {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase(), **processes.marks(scratch)}
    with processes.environment(**_QUIET, RAY_AUTH_TOKEN_PATH=str(scratch / "token")), ray_private.single_machine():
        try:
            forwards_output = options.get("log_to_driver", True)
            with processes.environment(**for_daemons), ray_private.few_daemons_apart(forwards_output):
                ray.init(
                    "local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=str(scratch), **options
                )
            yield
        finally:
            try:
                ray.shutdown()
            finally:
                processes.sweep(scratch)
