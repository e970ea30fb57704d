"""The Ray actors. Each is a shell around a class of `raygrad.aggregation`."""

import pickle
import uuid
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raygrad.aggregation.messages import Delivery
from raygrad.aggregation.migration_desk import MigrationDesk
from raygrad.aggregation.node import NodeAggregator
from raygrad.aggregation.root import RootAggregator
from raygrad.cluster.link import Link, Target


class RootActor:
    def __init__(self) -> None:
        self._aggregator = RootAggregator()

    def add(self, delivery: bytes) -> None:
        self._aggregator.add(pickle.loads(delivery))

    def receive(self, poll: bytes) -> bytes:
        return pickle.dumps(self._aggregator.poll(pickle.loads(poll)))

    def close(self) -> None:
        self._aggregator.close()


class NodeActor:
    def __init__(self, root: str) -> None:
        self._aggregator = NodeAggregator()
        self._root = ray.get_actor(root)

    def receive(self, delivery: bytes) -> bytes:
        merged: Delivery | None = self._aggregator.add(pickle.loads(delivery))
        if merged:
            # Waiting is the back-pressure that Ray lacks: each sender has one call in flight.
            ray.get(self._root.add.remote(pickle.dumps(merged)))
        return pickle.dumps(None)


class MigrationActor:
    def __init__(self) -> None:
        self._desk = MigrationDesk()

    def receive(self, post: bytes) -> bytes:
        return pickle.dumps(self._desk.post(pickle.loads(post)))


def here() -> dict[str, Any]:
    """Options for an actor on this node that takes no CPU from the workers."""
    node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": node}


def _start(actor: type, *args: Any, **options: Any) -> Any:
    return ray.remote(actor).options(max_restarts=-1, max_task_retries=-1, **here(), **options).remote(*args)


class ActorLink(Link):
    """Starts the root and the migration actor on this node. A copy in another process uses its own node's actor."""

    def __init__(self) -> None:
        self._name = f"raygrad-{uuid.uuid4().hex}"
        self._actors: dict[Target, Any] = {
            "root": _start(RootActor, name=self._name),
            "migration": _start(MigrationActor),
        }

    def join_node(self) -> None:
        name = f"{self._name}-{ray.get_runtime_context().get_node_id()}"
        self._actors["node"] = _start(NodeActor, self._name, name=name, get_if_exists=True)

    def send(self, target: Target, message: bytes) -> bytes:
        try:
            answer: bytes = ray.get(self._actors[target].receive.remote(message))
        except ray.exceptions.RayActorError as error:
            if target == "node":
                self.join_node()  # it died for good, with the worker that had started it
            raise ConnectionError(f"the {target} actor died") from error
        return answer

    def close(self, timeout: float) -> None:
        """Have the root write what it holds, and end the actors."""
        ray.wait([self._actors["root"].close.remote()], timeout=timeout)
        for actor in self._actors.values():
            ray.kill(actor)
