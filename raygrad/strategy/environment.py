"""Tells Lightning where a worker of `raygrad.launch` stands."""

import os
from typing import override

from lightning.pytorch.plugins.environments import ClusterEnvironment

from raygrad.cluster import worker


class WorkerEnvironment(ClusterEnvironment):
    """The launch has started the processes and their group, so the Trainer's `devices` and `num_nodes` mean nothing."""

    def __init__(self, place: worker.Worker) -> None:
        self._rank, self._local_rank = place.rank, place.local_rank
        self._node_rank, self._world_size = place.node_rank, place.world_size

    @property
    @override
    def creates_processes_externally(self) -> bool:
        return True

    @property
    @override
    def main_address(self) -> str:
        return os.environ["MASTER_ADDR"]

    @property
    @override
    def main_port(self) -> int:
        return int(os.environ["MASTER_PORT"])

    @staticmethod
    @override
    def detect() -> bool:
        return worker.current() is not None

    @override
    def world_size(self) -> int:
        return self._world_size

    @override
    def global_rank(self) -> int:
        return self._rank

    @override
    def local_rank(self) -> int:
        return self._local_rank

    @override
    def node_rank(self) -> int:
        return self._node_rank

    @override
    def set_world_size(self, size: int) -> None:
        pass

    @override
    def set_global_rank(self, rank: int) -> None:
        pass
