"""raygrad.launch."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raygrad.errors import ConfigurationError
from raygrad.run import Run
from raygrad.store.manifest import RUNS_FOLDER, new_name


@dataclass(frozen=True)
class LaunchResult:
    """
    Attributes:
        run: The run of the last Trainer that fitted; None if none did.
        checkpoint: The last checkpoint that its ModelCheckpoint saved, if any.
        value: What the function returned on rank 0.
    """

    run: Run | None
    checkpoint: Path | None
    value: Any


def launch(
    train: Callable[[], Any],
    *,
    num_workers: int = 1,
    use_gpu: bool = False,
    cpus_per_worker: int | None = None,
    storage_path: str | os.PathLike[str] = RUNS_FOLDER,
    name: str | None = None,
    address: str | None = None,
) -> LaunchResult:
    """Run `train` on every one of `num_workers` Ray Train workers, and wait for them.

    Args:
        train: Takes no arguments. It builds a Trainer with `strategy=raygrad.ShardedStrategy()` and calls `fit`.
        use_gpu: Give each worker one GPU.
        cpus_per_worker: By default an equal share of this machine's, or 1 on a cluster.
        storage_path: The run's folder is made in it. On a cluster, every node must see it.
        name: Of the run's folder. By default the date and time.
        address: Of a Ray cluster. By default RAY_ADDRESS, or the Ray that this program has joined. With none of the
            three, a Ray is started on this machine, and ended before `launch` returns.
    """
    if not callable(train):
        raise ConfigurationError(f"launch takes the training function itself, and was given {train!r}.")
    for argument, value in (("num_workers", num_workers), ("cpus_per_worker", cpus_per_worker)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ConfigurationError(f"{argument}={value!r} cannot work: give a whole number of at least 1.")
    folder = Path(storage_path, name or new_name()).expanduser().resolve()
    if folder.exists() and any(folder.iterdir()):
        raise ConfigurationError(f"{folder} is taken, and launch never overwrites a run. Give another name.")

    from raygrad.cluster.train import Request, run_workers  # imports Ray and torch, which takes seconds

    outcome = run_workers(train, Request(folder, num_workers, use_gpu, cpus_per_worker, address))
    return LaunchResult(Run(outcome.folders[-1]) if outcome.folders else None, outcome.checkpoint, outcome.value)
