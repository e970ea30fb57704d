"""raygrad.launch."""

import os
import socket
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raygrad import arguments
from raygrad.cluster import worker
from raygrad.errors import ConfigurationError, LaunchError
from raygrad.run import Run
from raygrad.store.claim import claimed
from raygrad.store.manifest import RUNS_FOLDER, new_name
from raygrad.store.storage import Storage


@dataclass(frozen=True)
class LaunchResult:
    """
    Attributes:
        run: The run of the last fit; None if there was none.
        checkpoint: Saved at the end of that fit. On an object store it is a URL.
        value: What the function returned on rank 0.
    """

    run: Run | None
    checkpoint: Path | str | None
    value: Any


def launch(
    train: Callable[[], Any],
    *,
    num_workers: int | tuple[int, int] = 1,
    use_gpu: bool | None = False,
    cpus_per_worker: int | None = None,
    address: str | None = None,
    env: Mapping[str, str | bool | int] | None = None,
    storage_path: str | Path = RUNS_FOLDER,
    name: str | None = None,
    resume: bool = False,
    max_failures: int = 0,
    checkpoint_steps: int | None = None,
    checkpoint_minutes: float | None = 15.0,
    keep_checkpoints: int = 2,
    wait_minutes: float = 30.0,
    stop_seconds: float = 120.0,
    config: str | None = None,
) -> LaunchResult:
    """Run `train` on Ray Train's workers, and wait for them.

    Ctrl-C or SIGTERM stops all ranks at one step with a checkpoint; then KeyboardInterrupt or SystemExit is raised.

    Args:
        train: Takes no arguments. It builds a Trainer with `strategy=raygrad.ShardedStrategy()` and calls `fit`.
        num_workers: A number, or the least and the most: then as many as there is room for.
        use_gpu: Give each worker one GPU. None: if the cluster has any.
        cpus_per_worker: By default an equal share of this machine's, or 1 on a cluster.
        address: Of a Ray cluster. By default RAY_ADDRESS, or the Ray that this program has joined. With none of the
            three, a Ray is started on this machine, and ended before `launch` returns.
        env: Environment variables for the workers.
        storage_path: Holds the run's folder: a directory that every node sees, or a URL such as s3://bucket/runs.
        name: Of the run's folder. By default the date and time.
        resume: If there is a run of that name, go on from its newest checkpoint.
        max_failures: How often to start again, from the newest checkpoint, after a worker fails. -1: without end.
        checkpoint_steps: Save at every multiple of this many optimizer steps.
        checkpoint_minutes: Save when this much time has passed since the last checkpoint.
        keep_checkpoints: How many of the newest to keep.
        wait_minutes: How long to wait for room on a cluster that is busy, is scaling up or has lost a node.
        stop_seconds: How long the ranks get to stop and save, before they are killed.
        config: Text to keep with the run, as config.yaml.

    Raises:
        LaunchError: The workers could not start, or failed more than `max_failures` times.
        TrainingStopped: The ranks raised it, as SpikeGuard does. There is no restart after that.
    """
    if not callable(train):
        raise ConfigurationError(f"launch takes the training function itself, and was given {train!r}.")
    _check_is_driver()
    least, most = _workers(num_workers)
    arguments.required_count("max_failures", max_failures, least=-1)
    arguments.required_count("keep_checkpoints", keep_checkpoints)
    arguments.count("cpus_per_worker", cpus_per_worker)
    arguments.count("checkpoint_steps", checkpoint_steps)
    arguments.number("checkpoint_minutes", 1 if checkpoint_minutes is None else checkpoint_minutes, least=0.001)
    arguments.number("wait_minutes", wait_minutes)
    arguments.number("stop_seconds", stop_seconds)
    if resume and not name:
        raise ConfigurationError("resume=True needs the name of the run to go on with. Give name= too.")

    storage, launch_id = Storage.at(os.fspath(storage_path), name or new_name()), uuid.uuid4().hex
    saving = checkpoint_steps, checkpoint_minutes, keep_checkpoints
    plan = worker.Plan(launch_id, socket.gethostname(), os.getpid(), storage, *saving)
    variables = {
        key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in (env or {}).items()
    }
    with claimed(storage, launch_id, resume, config):
        from raygrad.cluster.train import Request, run_workers  # Ray takes a second to import

        limits = max_failures, wait_minutes, stop_seconds
        outcome = run_workers(train, plan, Request(least, most, use_gpu, cpus_per_worker, address, variables, *limits))
    if outcome.unsaved:
        raise LaunchError(f"Training has finished, but {outcome.unsaved}")
    runs, checkpoint = storage.runs(), outcome.checkpoint
    local = Path(checkpoint) if checkpoint and not storage.url else None
    return LaunchResult(Run(runs[-1]) if runs else None, local or checkpoint, outcome.value)


def _check_is_driver() -> None:
    if worker.current():
        raise ConfigurationError(
            "launch was called inside a worker. Put the call under `if __name__ == '__main__':`, "
            "so that importing its module does not repeat it."
        )
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ConfigurationError(
            "torchrun has started the ranks already, and each would launch workers of its own. "
            "Call the training function itself, or start this program with python."
        )


def _workers(num_workers: Any) -> tuple[int, int]:
    bounds = list(num_workers) if isinstance(num_workers, tuple | list) else [num_workers] * 2
    if len(bounds) != 2 or any(type(bound) is not int for bound in bounds) or not 1 <= bounds[0] <= bounds[1]:
        raise ConfigurationError(
            f"num_workers={num_workers!r} cannot work: give a whole number of at least 1, or the least and the most."
        )
    return bounds[0], bounds[1]
