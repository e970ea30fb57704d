"""How many workers the cluster has room for."""

import socket
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from raygrad.cluster import ray_train_private

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Survey:
    needs: Resources  # of one worker
    total: Sequence[Resources]  # of each node that answers
    free: Sequence[Resources]
    can_grow: bool | None  # None: not yet known
    silent: list[str]  # the ids of nodes that Ray has not yet given up

    @classmethod
    def take(cls, needs: Resources) -> "Survey":
        nodes, free = [node for node in ray.nodes() if node["Alive"]], ray_train_private.free_resources()
        with ThreadPoolExecutor(32) as pool:
            silent = [node["NodeID"] for node, up in zip(nodes, pool.map(_answers, nodes), strict=True) if not up]
        nodes = [node for node in nodes if node["NodeID"] not in silent]
        total, unused = [node["Resources"] for node in nodes], [free.get(node["NodeID"], {}) for node in nodes]
        return cls(needs, total, unused, ray_train_private.has_autoscaler(), silent)

    @property
    def room(self) -> int:
        """Now."""
        return self._fitting(self.free)

    @property
    def capacity(self) -> int:
        """If nothing else ran."""
        return self._fitting(self.total)

    def describe(self, workers: int) -> str:
        nodes = f"{len(self.total)} node{'s' * (len(self.total) != 1)}"
        return (
            f"Asked for {workers} worker{'s' * (workers != 1)} with {self._words(self.needs)} each. Ray has "
            f"{self._words(self._sum(self.total))} on {nodes}, of which {self._words(self._sum(self.free))} are free: "
            f"room for {self.room}."
        )

    def _fitting(self, nodes: Iterable[Resources]) -> int:
        return sum(min(int(node.get(name, 0) // need) for name, need in self.needs.items()) for node in nodes)

    def _sum(self, nodes: Sequence[Resources]) -> Resources:
        return {name: sum(node.get(name, 0) for node in nodes) for name in self.needs}

    def _words(self, amounts: Resources) -> str:
        return " and ".join(f"{amounts.get(name, 0):g} {name}" for name in self.needs)


def _answers(node: dict[str, Any]) -> bool:
    """Ray takes a quarter of a minute to give a node up, and until then would place workers on it."""
    return is_listening(node["NodeManagerAddress"], node["NodeManagerPort"], timeout=1.5)


def is_listening(host: str, port: int, timeout: float) -> bool:
    try:
        socket.create_connection((host, port), timeout).close()
    except OSError:
        return False
    return True


class Demand:
    """Shows an autoscaler that workers are wanted. `request_resources` would replace another job's request."""

    def __init__(self) -> None:
        self._groups: list[PlacementGroup] = []

    def show(self, survey: Survey, workers: int, at_a_time: int) -> bool:
        """An autoscaler adds room for `at_a_time` workers, or for none. True once some has come, and is left free."""
        if not self._groups and survey.can_grow:
            self._groups = [placement_group([dict(survey.needs)] * at_a_time) for _ in range(workers // at_a_time)]
        elif any(group.wait(0.02) for group in self._groups):
            self.withdraw()
            return True
        return False

    def withdraw(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())
