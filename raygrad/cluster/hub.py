"""The actor on the driver's node through which the driver and its workers talk."""

import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from raygrad.cluster.actors import here

Event = tuple[str, Any]

_ASKING_SECONDS = 0.25


class HubActor:
    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._wants_stop = False

    def post(self, events: list[Event]) -> bool:
        self._events.extend(events)
        return self._wants_stop

    def collect(self, wants_stop: bool) -> list[Event]:
        self._wants_stop = wants_stop
        return [self._events.popleft() for _ in range(len(self._events))]

    def call(self, request: bytes) -> bytes:
        function, args = pickle.loads(request)
        try:
            return pickle.dumps((function(*args), None))
        except Exception as error:
            return pickle.dumps((None, error))


def start() -> Any:
    # With threads, so that a long upload holds up neither the output nor a stop.
    return ray.remote(HubActor).options(max_restarts=-1, max_task_retries=-1, max_concurrency=4, **here()).remote()


class Line:
    """A worker's end. Only one that `listens` keeps asking whether to stop."""

    def __init__(self, hub: Any, listens: bool) -> None:
        self.wants_stop = False
        self._hub, self._listens = hub, listens
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="raygrad-line", daemon=True)
        self._thread.start()

    def tell(self, kind: str, content: Any) -> None:
        self._events.put((kind, content))

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        try:
            result, failure = pickle.loads(ray.get(self._hub.call.remote(pickle.dumps((function, args)))))
        except RayError as error:
            raise ConnectionError("the driver's node does not answer") from error
        if failure:
            raise failure
        return result

    def close(self) -> None:
        """Wait until all that was told has arrived."""
        self._events.put(None)
        self._thread.join(10)

    def _run(self) -> None:
        events: list[Event | None] = []
        while None not in events:
            events = []
            with suppress(queue.Empty):
                events.append(self._events.get(timeout=_ASKING_SECONDS if self._listens else None))
            events += [self._events.get() for _ in range(self._events.qsize())]
            with suppress(RayError):
                self.wants_stop = ray.get(self._hub.post.remote([event for event in events if event]))
