"""The driver's side of a launch: find room, run a group of workers, and run another if that one fails.

Ray Train could restart them too, but it waits for room without a word or an end, and cannot stop them at one step.
"""

import math
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from raygrad.cluster import hub
from raygrad.cluster.actors import ActorLink
from raygrad.cluster.connection import connected
from raygrad.cluster.console import Console
from raygrad.cluster.directory import Directory
from raygrad.cluster.group import Group
from raygrad.cluster.interrupts import Interrupts
from raygrad.cluster.room import Demand, Survey
from raygrad.cluster.work import Job
from raygrad.cluster.worker import Outcome, Plan
from raygrad.errors import ConfigurationError, LaunchError
from raygrad.log import logger

_CLOSING_SECONDS = 10.0
_SETTLING_SECONDS = 5.0  # Ray takes a moment to count the last group's resources as free
_REPORTING_SECONDS = 20.0  # on a cluster that has just started, until it is known to have an autoscaler or none
_GROWING_SECONDS = 60.0
_FREEING_SECONDS = 2.0  # until the room that was held for the autoscaler to see counts as free
_MOST_FALSE_STARTS = 3


@dataclass(frozen=True)
class Request:
    least_workers: int
    most_workers: int
    use_gpu: bool | None
    cpus_per_worker: int | None
    address: str | None
    env: dict[str, str]
    max_failures: int
    wait_minutes: float
    stop_seconds: float


def run_workers(train: Callable[[], Any], plan: Plan, request: Request) -> Outcome:
    try:
        function = cloudpickle.dumps(train)
    except Exception as error:
        is_annotation = isinstance(error, NameError)  # pickling evaluates them
        fix = "Put the annotation that uses it in quotes" if is_annotation else "Create that object inside the function"
        raise ConfigurationError(f"The training function cannot be sent to the workers: {error}. {fix}.") from error
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    local_share = request.cpus_per_worker or max(1, cores // request.most_workers)
    with ExitStack() as stack:
        embedded = stack.enter_context(connected(request.address, max(cores, local_share * request.most_workers)))
        scratch = embedded or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raygrad-")))
        interrupts = Interrupts(request.stop_seconds)
        use_gpu = "GPU" in ray.cluster_resources() if request.use_gpu is None else request.use_gpu
        needs = {"CPU": local_share if embedded else request.cpus_per_worker or 1} | ({"GPU": 1} if use_gpu else {})
        _check_possible(needs, request.least_workers, patience=0 if embedded else _REPORTING_SECONDS)
        job = Job(function, plan, use_gpu, request.env, Directory.current(), ActorLink(), hub.start(), Console())
        stack.callback(ray.kill, job.hub)
        stack.callback(job.link.close, _CLOSING_SECONDS)
        stack.callback((demand := Demand()).withdraw)
        return _Supervisor(job, request, needs, interrupts, demand).run(scratch, embedded is not None)


def _check_possible(needs: dict[str, int], workers: int, patience: float) -> None:
    deadline = time.monotonic() + patience
    while (survey := Survey.take(needs)).capacity < workers and not survey.can_grow:
        if survey.can_grow is False or time.monotonic() >= deadline:
            raise LaunchError(f"{survey.describe(workers)} Ask for less, or add nodes.")
        time.sleep(0.5)


@dataclass
class _Supervisor:
    job: Job
    request: Request
    needs: dict[str, int]
    interrupts: Interrupts
    demand: Demand

    def run(self, scratch: Path, embedded: bool) -> Outcome:
        failures = false_starts = 0
        while True:
            survey = self._await_room()
            size = min(survey.room, self.request.most_workers)
            if size < self.request.most_workers:
                logger.info("Starting %d of the %d workers wanted.", size, self.request.most_workers)
            group = Group(self.job, size, survey, scratch, embedded)
            self._follow(group, size)
            if self.interrupts.received:
                self._say_farewell(group)
                self.interrupts.check()
            if group.halt:
                raise group.halt
            if outcome := group.outcome:
                if outcome.stopped_at is None:  # or else it has made way for a larger group
                    return outcome
            elif group.never_started and (false_starts := false_starts + 1) <= _MOST_FALSE_STARTS:
                continue
            elif group.would_fail_again or failures == self.request.max_failures:
                raise LaunchError(group.explain())
            else:
                failures += 1
                allowed = f" of {self.request.max_failures}" * (self.request.max_failures > 0)
                logger.warning("%s\nRestart %d%s.", group.explain(), failures, allowed)

    def _await_room(self) -> Survey:
        least, most, since, said = self.request.least_workers, self.request.most_workers, time.monotonic(), ""
        while True:
            survey, waited = Survey.take(self.needs), time.monotonic() - since
            self.interrupts.check()
            if survey.room >= (least if waited > _SETTLING_SECONDS else max(least, min(most, survey.capacity))):
                self.demand.withdraw()
                return survey
            if waited > _SETTLING_SECONDS or survey.capacity < least:
                if waited > 60 * self.request.wait_minutes:
                    raise LaunchError(f"{survey.describe(least)} No more came within wait_minutes.")
                if said != (state := survey.describe(least)):
                    awaited = "the autoscaler" if survey.can_grow else "nodes to join or to come free"
                    logger.info("%s Waiting for %s, %g minutes at most.", state, awaited, self.request.wait_minutes)
                    said = state
                if self.demand.show(survey, least, at_a_time=least):
                    time.sleep(_FREEING_SECONDS)
            time.sleep(min(2.0, 0.1 + waited / 10))

    def _follow(self, group: Group, size: int) -> None:
        """Until it ends by itself, on a signal, or to make way for a larger one."""
        interrupts, missing = self.interrupts, self.request.most_workers - size
        stopping = growing = False
        next_look, halted_at = time.monotonic() + _GROWING_SECONDS, math.inf
        try:
            while group.follow(wants_stop=stopping or growing):
                if interrupts.received and (not group.is_training or time.monotonic() > interrupts.deadline):
                    return
                halted_at = min(halted_at, time.monotonic()) if group.halt else math.inf
                if time.monotonic() > halted_at + interrupts.seconds:
                    return  # only some ranks raised it, and the others wait for them
                if interrupts.received and not stopping:
                    stopping = True
                    self.job.console.end_line()
                    logger.info("Stopping with a checkpoint, within %g s. Ctrl-C stops at once.", interrupts.seconds)
                if missing and group.is_training and not growing and time.monotonic() > next_look:
                    survey, next_look = Survey.take(self.needs), time.monotonic() + _GROWING_SECONDS
                    if growing := survey.room > 0:
                        self.job.console.end_line()
                        logger.info("There is room for more workers: saving a checkpoint, to go on with them.")
                    elif self.demand.show(survey, missing, at_a_time=1):
                        next_look = time.monotonic() + _FREEING_SECONDS
        finally:
            self.demand.withdraw()  # or it would take the room that this group leaves
            group.abort()

    def _say_farewell(self, group: Group) -> None:
        outcome = group.outcome
        if outcome and outcome.stopped_at is not None and not outcome.unsaved:
            logger.info("Stopped at step %d, and saved %s", outcome.stopped_at, outcome.checkpoint)
        elif outcome and outcome.unsaved:
            logger.warning("Stopped, but %s", outcome.unsaved)
        elif not outcome:
            logger.warning("Stopped without a new checkpoint.")
        logger.info("To go on, start again with resume=True and name=%r.", self.job.plan.storage.folder.name)
