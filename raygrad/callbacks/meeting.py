"""The start of a run: the ranks meet once, to learn of each other, the run folder and the way to the actors."""

import dataclasses
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from raygrad.aggregation.messages import RunKey
from raygrad.cluster import worker
from raygrad.cluster.link import Link
from raygrad.cluster.relay import Relay, RelayLink
from raygrad.errors import RunFolderError
from raygrad.log import logger
from raygrad.migration.order import MigrationOrder
from raygrad.stats.backends import backend_for
from raygrad.store import attempts, migrations
from raygrad.store.attempts import Lineage
from raygrad.store.manifest import RUNS_FOLDER, Attempt, new_name


@dataclass(frozen=True)
class Meeting:
    run: RunKey
    node_size: int  # how many ranks share this rank's node actor
    connect: Callable[[], Link]  # a link for one thread
    relay: Relay | None  # on rank 0, outside `launch`
    earlier_orders: list[MigrationOrder]


def choose_folder(trainer: Trainer) -> Path:
    if launched := worker.current():
        return launched.storage.folder
    root = trainer.default_root_dir
    return Path("." if "://" in root else root, RUNS_FOLDER, new_name()).resolve()


def meet(
    trainer: Trainer, folder: Path, shapes: dict[str, list[int]], attempt: Attempt, lineage: Lineage | None
) -> Meeting | None:
    """Every rank calls this; rank 0's arguments count. None if there can be no run, and training goes on without."""
    mine = socket.gethostname(), _hardware(trainer.strategy.root_device) if attempt.monitored else None
    everyone = [mine] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(everyone, mine)
    hosts, hardware = zip(*everyone, strict=True)
    attempt = dataclasses.replace(attempt, nodes=list(hosts), alike_hardware=len(set(hardware)) == 1)
    launched = worker.current()
    other_hosts = trainer.num_nodes > 1 or len(set(hosts)) > 1

    run = relay = None
    orders: list[MigrationOrder] = []
    if trainer.is_global_zero:
        try:
            run = RunKey(folder, worker.beside_run_folder(attempts.begin, folder, shapes, attempt, lineage).attempt)
            if launched:
                orders = launched.driver.call(migrations.standing_orders, folder, attempt.first_step)
            relay = None if launched else Relay.acquire(other_hosts)
        except (OSError, RunFolderError) as error:
            if launched and isinstance(error, RunFolderError):  # the migrations that it has to replay would be lost
                raise
            run = None
            logger.warning("raygrad records nothing, because it cannot start a run in %s: %s", folder, error)
    run, orders, port, key = trainer.strategy.broadcast(
        (run, orders, relay.port if relay else 0, relay.key if relay else b"")
    )
    if run is None:
        return None
    if launched:
        return Meeting(run, launched.local_world_size, lambda: launched.link, None, orders)
    on_main_host = trainer.is_global_zero or not other_hosts
    host = "127.0.0.1" if on_main_host else trainer.strategy.cluster_environment.main_address  # type: ignore[attr-defined]
    return Meeting(run, trainer.world_size, lambda: RelayLink(host, port, key), relay, orders)


def _hardware(device: torch.device) -> object:
    """Where this is equal, equal tensors give bit-equal records."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), backend_for(device).__name__  # Triton may fail on one node
    return socket.gethostname(), torch.get_num_threads()
