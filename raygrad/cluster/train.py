"""Running a function on Ray Train's workers."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray import cloudpickle
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from raygrad.cluster import worker
from raygrad.cluster.actors import ActorLink
from raygrad.cluster.backend import LocalTorchConfig
from raygrad.cluster.connection import connected
from raygrad.cluster.console import Console
from raygrad.cluster.ray_train_private import SoleTrainer
from raygrad.cluster.worker import Outcome, Worker
from raygrad.errors import ConfigurationError, LaunchError

_CLOSING_SECONDS = 10.0


@dataclass(frozen=True)
class Request:
    folder: Path
    num_workers: int
    use_gpu: bool
    cpus_per_worker: int | None
    address: str | None


@dataclass(frozen=True)
class _Job:
    function: bytes  # unpickled late, so that the imports it sets off find rank 0's output already captured
    folder: Path
    directory: Path
    import_path: list[str]
    link: ActorLink
    console: Console


def run_workers(train: Callable[[], Any], request: Request) -> Outcome:
    try:
        function = cloudpickle.dumps(train)
    except Exception as error:
        raise ConfigurationError(
            f"The training function cannot be sent to the workers: {error}. Create that object inside the function."
        ) from error
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    local_share = request.cpus_per_worker or max(1, cores // request.num_workers)
    with connected(request.address, max(cores, local_share * request.num_workers)) as scratch:
        cpus = local_share if scratch else request.cpus_per_worker or 1
        needs = {"CPU": cpus, "GPU": int(request.use_gpu)}
        _check_resources(needs, request.num_workers)
        backend = "nccl" if request.use_gpu else "gloo"
        job = _Job(function, request.folder, Path.cwd(), list(sys.path), ActorLink(), Console())
        trainer = (SoleTrainer if scratch else TorchTrainer)(
            partial(_work, job),
            torch_config=LocalTorchConfig(backend, scratch=str(scratch)) if scratch else TorchConfig(backend),
            scaling_config=ray.train.ScalingConfig(
                num_workers=request.num_workers, use_gpu=request.use_gpu, resources_per_worker=needs
            ),
            run_config=ray.train.RunConfig(
                name=".ray", storage_path=str(request.folder), logging_config=ray.train.LoggingConfig("ERROR")
            ),
        )
        try:
            with job.console.showing():
                return cloudpickle.loads(trainer.fit().return_value)
        except ray.train.TrainingFailedError as error:
            raise LaunchError(str(error)) from None
        except SystemExit as exit:
            if exit.code == 0:  # Ray Train's answer to Ctrl-C, which would look like success
                raise KeyboardInterrupt from None
            raise
        finally:
            job.link.close(_CLOSING_SECONDS)


def _check_resources(needs: dict[str, int], workers: int) -> None:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(min(int(node.get(name, 0) // need) for name, need in needs.items() if need) for node in nodes)
    if room < workers:
        asked = " and ".join(f"{need} {name}" for name, need in needs.items() if need)
        there = " and ".join(f"{sum(node.get(name, 0) for node in nodes):g} {name}" for name in needs)
        raise LaunchError(f"{workers} workers with {asked} each were asked for, but Ray has {there}: room for {room}.")


def _work(job: _Job) -> bytes:
    context, device = ray.train.get_context(), get_device()
    sys.path[:0] = [entry for entry in job.import_path if entry not in sys.path]
    if job.directory.is_dir():
        os.chdir(job.directory)
    if device.type == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or the Trainer would take GPUs that Ray has not given it
    job.link.join_node()
    me = Worker(
        context.get_world_rank(),
        context.get_local_rank(),
        context.get_node_rank(),
        context.get_world_size(),
        device.index,
        job.folder,
        job.link,
        context.get_local_world_size(),
    )
    worker.become(me)
    with job.console.capturing() if me.rank == 0 else contextlib.nullcontext():
        value = cloudpickle.loads(job.function)()
    me.outcome.value = value if me.rank == 0 else None
    return cloudpickle.dumps(me.outcome)
