"""One group of Ray Train workers, as the driver sees it, from its start to its end."""

import threading
import time
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray import cloudpickle

from raygrad.cluster import ray_train_private
from raygrad.cluster.console import STREAMS
from raygrad.cluster.room import Survey
from raygrad.cluster.work import Failure, Job, work
from raygrad.cluster.worker import Outcome
from raygrad.errors import TrainingStopped
from raygrad.log import logger

_POLL_SECONDS = 0.1
_ABORTING_SECONDS = 30.0


class Group:
    def __init__(self, job: Job, size: int, survey: Survey, scratch: Path, embedded: bool) -> None:
        self.outcome: Outcome | None = None
        self.is_training = False
        self.halt: TrainingStopped | None = None
        self._job, self._needs = job, survey.needs
        self._controller: str | None = None
        self._places: dict[int, tuple[str, str]] = {}  # by rank: its host's name, and its node's id
        self._failures: list[Failure] = []
        self._notes: set[str] = set()
        self._verdict, self._failed_ranks = "", dict[int, str]()
        name = uuid.uuid4().hex  # under a name that it has seen, Ray Train would look for checkpoints of its own
        trainer = ray_train_private.OneGroupTrainer(
            partial(work, job, str(scratch / f"ranks-{name}") if embedded else None),
            job.hub,
            scaling_config=ray.train.ScalingConfig(
                num_workers=size,
                use_gpu=job.use_gpu,
                resources_per_worker=dict(survey.needs),
                label_selector={"ray.io/node-id": f"!in({','.join(survey.silent)})"} if survey.silent else None,
            ),
            run_config=ray.train.RunConfig(
                name=name,
                storage_path=str(scratch),
                failure_config=ray.train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
                logging_config=ray.train.LoggingConfig("CRITICAL"),
            ),
        )
        # Off the main thread Ray Train leaves Ctrl-C alone, to which its answer is to kill the workers.
        self._thread = threading.Thread(target=self._fit, args=(trainer,), name="raygrad-group", daemon=True)
        self._thread.start()

    @property
    def never_started(self) -> bool:
        """Another job took the room first, or a node went while the workers were starting."""
        return not self._places and "worker group" in self._verdict.lower()

    @property
    def would_fail_again(self) -> bool:
        return bool(self._failures) and self._failures[0].would_recur

    def follow(self, wants_stop: bool) -> bool:
        """Show what the workers have said since the last call. False once they have ended."""
        self._thread.join(_POLL_SECONDS)
        running = self._thread.is_alive()
        for kind, content in ray.get(self._job.hub.collect.remote(wants_stop)):
            self._hear(kind, content)
        if not running:
            self._controller = None
            self._job.console.end_line()
        return running

    def abort(self) -> None:
        deadline, asked = time.monotonic() + _ABORTING_SECONDS, False
        while self.follow(wants_stop=False) and time.monotonic() < deadline:
            if self._controller and not asked:
                ray_train_private.abort(self._controller)
                asked = True

    def explain(self) -> str:
        """The cause. When one rank goes, the others fail too, with errors that say nothing."""
        silent = Survey.take(self._needs).silent
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}.difference(silent)
        if lost := [rank for rank, (_, node) in sorted(self._places.items()) if node not in alive]:
            return f"{self._name(lost)} went down with the node."
        told = {failure.rank for failure in self._failures}
        if died := sorted(self._failed_ranks.keys() - told):
            return f"{self._name(died)} died without a traceback. Ray says: {self._failed_ranks[died[0]]}"
        if self._failures:
            return f"{self._name([self._failures[0].rank])} failed:\n{self._failures[0].traceback}"
        return self._verdict

    def _name(self, ranks: list[int]) -> str:
        hosts = dict.fromkeys(self._places[rank][0] for rank in ranks if rank in self._places)
        return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" + f" on {', '.join(hosts)}" * bool(hosts)

    def _hear(self, kind: str, content: Any) -> None:
        if kind in STREAMS:
            self._job.console.show(kind, content)
        elif kind == "controller":
            self._controller = content
        elif kind == "placed":
            self._places[content[0]] = content[1:]
        elif kind == "training":
            self.is_training = content
        elif kind == "alert":
            self._job.shown_alerts.add(content)
        elif kind == "halted":
            self.halt = self.halt or content
        elif kind == "failure":
            self._failures.append(content)
        elif content not in self._notes:
            self._notes.add(content)
            logger.info("%s", content)

    def _fit(self, trainer: Any) -> None:
        try:
            self.outcome = cloudpickle.loads(trainer.fit().return_value)
        except Exception as error:
            failures: Mapping[int, Exception] = getattr(error, "worker_failures", {})
            self._failed_ranks = {rank: _last_words(failure) for rank, failure in failures.items()}
            self._verdict = str(error)


def _last_words(failure: Exception) -> str:
    text = str(failure)
    return text.partition("Worker exit detail: ")[2].strip() or text.strip()
