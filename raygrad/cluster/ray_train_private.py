"""Every private name of Ray that only `launch` uses. Any test of a launch fails when one moves."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import ray_constants, ray_logging, state, worker
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental import internal_kv
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raygrad.cluster import processes
from raygrad.cluster.patching import replaced


def free_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    return dict(state.available_resources_per_node())


def has_autoscaler() -> bool | None:
    """None until Ray's monitor has reported. How far the cluster may grow, Ray does not say."""
    if is_autoscaler_v2(fetch_from_server=True):
        return True
    status = json.loads(internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    # The monitor of a cluster that cannot grow makes up a type for each node.
    types = status.get("autoscaler_report", {}).get("active_nodes")
    return any(not re.fullmatch("node_[0-9a-f]+", name) for name in types) if types else None


def label_output(label: str) -> None:
    """On a worker. Ray's log monitor puts this, and not the actor's class, before each line that it forwards."""
    for stream in sys.stdout, sys.stderr:
        print(f"{ray_constants.LOG_PREFIX_ACTOR_NAME}{label}", file=stream, flush=True)


@contextmanager
def uncoloured_output() -> Iterator[None]:
    """On the driver. Ray colours those labels, and its count of repeated lines, even in a pipe."""
    with processes.environment(RAY_COLOR_PREFIX="0"), replaced(ray_logging, "_color", str):
        yield


class _GpuSharing(Backend):
    share_cuda_visible_devices = True  # NCCL needs a node's workers to see each other's GPUs


class _Config(BackendConfig):
    @property
    def backend_cls(self) -> type:
        return _GpuSharing


class _Policy(FixedScalingPolicy):
    """The driver has found the room, so Ray's autoscaling coordinator, an actor that stays for good, is not started."""

    def __init__(self, scaling_config: Any, hub: Any) -> None:
        super().__init__(scaling_config)
        self._hub = hub

    def after_controller_start(self, train_run_context: Any) -> None:
        # Not its handle, to unpack which the hub would have to import Ray Train.
        self._hub.post.remote([("controller", ray.get_runtime_context().get_actor_id())])

    def _maybe_send_resource_request(self) -> None:
        pass


class OneGroupTrainer(DataParallelTrainer):
    """Runs one group of workers, and posts the id of its controller to the hub."""

    def __init__(self, function: Any, hub: Any, **configs: Any) -> None:
        super().__init__(function, backend_config=_Config(), **configs)
        self._hub = hub

    def _create_default_callbacks(self) -> list[Any]:
        # Without a dashboard the cleaner complains every second, and the placement group ends with the job anyway.
        # The other starts an actor for Ray Data, of which a launch has none.
        unused = PlacementGroupCleanerCallback | DatasetsCallback
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unused)]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        policy = _Policy(self.scaling_config, self._hub)
        return super()._initialize_and_run_controller(**arguments | {"scaling_policy": policy})


def abort(controller: str) -> None:
    """End its workers and itself. Does not wait."""
    core = worker.global_worker.core_worker  # type: ignore[attr-defined]
    core.get_actor_handle(ray.ActorID.from_hex(controller)).abort.remote()
