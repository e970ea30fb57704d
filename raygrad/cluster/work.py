"""What runs on each of Ray Train's workers."""

import contextlib
import logging
import multiprocessing
import os
import socket
import sys
import time
import traceback
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import ray
import ray.train
from ray import cloudpickle

from raygrad.cluster import backend, processes, ray_train_private, worker
from raygrad.cluster.actors import ActorLink
from raygrad.cluster.console import Console
from raygrad.cluster.directory import Directory
from raygrad.cluster.hub import Line
from raygrad.cluster.worker import Outcome, Plan, Stopped, Worker
from raygrad.errors import ConfigurationError, TrainingStopped
from raygrad.store.claim import marker

_SIGHTING_SECONDS = 10.0  # a network file system may be slow to show a new file


@dataclass(frozen=True)
class Job:
    function: bytes  # unpickled late, so that the imports it sets off find rank 0's output already captured
    plan: Plan
    use_gpu: bool
    env: dict[str, str]
    directory: Directory
    link: ActorLink
    hub: Any
    console: Console
    argv: list[str] = field(default_factory=lambda: list(sys.argv))  # the driver's, as under torchrun
    shown_alerts: set[Hashable] = field(default_factory=set)  # the driver adds to it


@dataclass(frozen=True)
class Failure:
    rank: int
    traceback: str
    would_recur: bool


def work(job: Job, meeting_file: str | None) -> bytes:
    rank = ray.train.get_context().get_world_rank()
    ray_train_private.label_output(f"rank {rank}")
    line = Line(job.hub, listens=rank == 0)
    line.tell("placed", (rank, socket.gethostname(), ray.get_runtime_context().get_node_id()))
    try:
        with contextlib.ExitStack() as stack:
            if rank == 0:
                stack.enter_context(job.console.capturing(line.tell))
            job.directory.enter(line, stack)
            return cloudpickle.dumps(_run(job, meeting_file, line))
    except BaseException as error:
        # The driver has this before the others fail for want of this rank, and so knows which came first.
        line.tell("failure", Failure(rank, _own_traceback(error), isinstance(error, ConfigurationError)))
        logging.disable()  # or Ray prints every rank's traceback
        raise
    finally:
        line.close()


def _run(job: Job, meeting_file: str | None, line: Line) -> Outcome:
    os.environ.update(job.env)
    sys.argv[:] = job.argv
    if sys.platform == "linux":  # only a forked loader worker has the classes that the driver's script defines
        multiprocessing.set_start_method("fork", force=True)
    job.link.join_node()
    _check_storage(job.plan)
    with processes.importing():
        device_index, context = backend.join_group(job.use_gpu, meeting_file), ray.train.get_context()
    me = Worker(
        context.get_world_rank(),
        context.get_local_rank(),
        context.get_node_rank(),
        context.get_world_size(),
        context.get_local_world_size(),
        device_index,
        job.plan,
        job.link,
        line,
        frozenset(job.shown_alerts),
    )
    worker.become(me)
    try:
        with processes.importing():
            function = cloudpickle.loads(job.function)
        value = function()
        me.outcome.value = value if me.rank == 0 else None
        if me.rank == 0 and me.outcome.fits and me.next_fit_has_begun():
            raise ConfigurationError(
                f"The function called fit {me.outcome.fits} times, and more often before the restart. Fits are matched "
                "to checkpoints by their order: call each one again, and a finished one will return at once."
            )
    except Stopped:
        pass
    except TrainingStopped as error:
        # Not a failure, at which Ray would kill the ranks that are still handing in their last figures.
        line.tell("halted", TrainingStopped(str(error), error.checkpoint))
    except SystemExit as exit:
        if exit.code:
            raise
    return me.outcome


def _check_storage(plan: Plan) -> None:
    deadline = time.monotonic() + _SIGHTING_SECONDS
    while not (plan.storage.url or marker(plan.storage, plan.id).exists()):
        if time.monotonic() > deadline:
            raise ConfigurationError(
                f"{socket.gethostname()} does not see the driver's {plan.storage}, so checkpoints would be lost with "
                "a node. Give a storage_path that all nodes share, or an object store such as s3://bucket/runs."
            )
        time.sleep(0.2)


def _own_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
