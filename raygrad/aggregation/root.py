"""The top of the tree: whole steps in; alerts, the run folder and scalars for the loggers out."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from raygrad.aggregation.assembly import Assembly
from raygrad.aggregation.history import History, whole_model_row
from raygrad.aggregation.messages import Delivery, News, Poll, RunKey
from raygrad.health.alert import Alert
from raygrad.health.series import Thresholds
from raygrad.health.silence import Silence
from raygrad.health.watch import Reading, Watch
from raygrad.stats import record
from raygrad.stats.record import Floats
from raygrad.stats.step import StepFigures, WeightCopy, whole_weights
from raygrad.store import detectors, files, latest
from raygrad.store.manifest import Manifest

_FLUSH_SECONDS = 2.0
# The running statistics of a very large job are written less often, so that writing takes this share of the time.
_WRITING_SHARE = 0.05
_CLOSING_SECONDS = 5.0  # how long the end waits for ranks that have not said goodbye
_LONGEST_TICK_SECONDS = 2.0
_LOGGED = ("grad_norm", "clipped_grad_norm", "noise_scale", "weight_norm", "update_ratio")


class RunAggregator:
    """One attempt of one run."""

    def __init__(self, run: RunKey, clock: Callable[[], float] = time.monotonic) -> None:
        manifest = Manifest.read(run.folder)
        self._run, self._attempt = run, manifest.attempts[run.attempt]
        self._parameters = list(manifest.shapes)
        attempt, world_size = self._attempt, len(self._attempt.nodes)
        thresholds = Thresholds(attempt.explosion_threshold, attempt.vanishing_threshold)
        self._watch = Watch(manifest.shapes, attempt.nodes, thresholds, attempt.alike_hardware, attempt.unreplicated)
        if (saved := latest.path_of(run.folder, "gradients", run.attempt)).exists():
            latest.decode_series(saved.read_bytes(), self._watch.groups.names, self._watch.series_of)
            self._watch.recall(detectors.read(run.folder, run.attempt))
        self._assembly = Assembly(world_size, attempt.first_step)
        self._expected_step = attempt.first_step
        self._silence = Silence(world_size, attempt.silence_timeout)
        self._history = History(run.folder, run.attempt, self._parameters)
        self._weights: tuple[Floats, list[WeightCopy]] | None = None
        self._members: dict[int, NDArray[np.bool_]] = {}
        self._unlogged_ratio: dict[int, float] = {}
        self._news = News()
        self._clock, self._last_tick, self._now = clock, clock(), 0.0
        self._flush_at = self._latest_at = 0.0
        self._latest_is_stale = False
        self._closing_since: float | None = None
        self.closed = False

    def add(self, delivery: Delivery) -> None:
        self._tick()
        self._silence.hear(delivery.places, self._now)
        for part in delivery.steps:
            self._assembly.add(part, self._now)
            self._closing_since = None  # a rank that is still delivering is worth waiting for
        self._advance(self._now)

    def poll(self, poll: Poll) -> News:
        self._tick()
        self._advance(self._now)
        if poll.closing:
            self._closing_since = self._closing_since or self._now
            if self._silence.all_finished() or self._now - self._closing_since > _CLOSING_SECONDS:
                self.close()
        if self.closed or (poll.series_after is not None and self._assembly.next_step > poll.series_after):
            self._news.series, self._news.answered = self._series(), True
            # So that a run resumed from this checkpoint inherits every step before it.
            self._history.close_window()
            self._flush()
        news, self._news = self._news, News()
        return news

    def close(self) -> None:
        self._advance(np.inf)
        self._history.close_window()
        self._latest_at = 0.0
        self._flush()
        self.closed = True

    def _tick(self) -> None:
        # Time in which this actor did not run is not counted, or its own pause would look like the ranks' silence.
        last, self._last_tick = self._last_tick, self._clock()
        self._now += min(self._last_tick - last, _LONGEST_TICK_SECONDS)

    def _advance(self, now: float) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            for figures in self._assembly.ready(now):
                self._add_step(figures)
        if silent := self._silence.check(self._now):
            finding, place = silent
            self._announce(self._watch.alert(finding, place.step, place.epoch, place.batch_idx))
        if self._now >= self._flush_at:
            self._flush()

    def _add_step(self, figures: StepFigures) -> None:
        if figures.step > self._expected_step or len(figures.per_rank) < len(self._attempt.nodes):
            self._news.trouble = "some did not reach the aggregator"
        self._expected_step = figures.step + 1
        reading = self._watch.add(figures)
        weights = whole_weights(figures.weights) if figures.weights else None
        if weights is not None:
            self._weights = weights, figures.weights
        self._members[figures.optimizer] = figures.members
        self._latest_is_stale = True
        row = whole_model_row(figures, reading, weights)
        self._history.add(figures, reading, weights, row)
        for alert in reading.alerts:
            self._announce(alert)
        # The ratio's interval need not meet the loggers', so they get the newest that they have not had.
        if not np.isnan(row["update_ratio"]):
            self._unlogged_ratio[figures.optimizer] = row["update_ratio"]
        if figures.log_step is not None:
            row["update_ratio"] = self._unlogged_ratio.pop(figures.optimizer, np.nan)
            self._news.scalars.append((figures.log_step, self._scalars(figures, reading, weights, row)))

    def _scalars(
        self, figures: StepFigures, reading: Reading, weights: Floats | None, row: dict[str, float]
    ) -> dict[str, float]:
        scalars = {name: row[name] for name in _LOGGED}
        if len(reading.norms) > 2:
            scalars["max_rank_grad_norm"] = np.fmax.reduce(reading.norms[1:, -1])
        if self._attempt.log_layers:
            layers = {"grad_norm": reading.norms[0]}
            if weights is not None:
                layers["weight_norm"] = np.sqrt(record.squared_norm(weights))
            for figure, values in layers.items():
                scalars |= {f"{figure}/{name}": value for name, value in zip(self._parameters, values, strict=False)}
        prefix = f"raygrad/optimizer_{figures.optimizer}/" if figures.optimizer else "raygrad/"
        return {prefix + name: float(value) for name, value in scalars.items() if not np.isnan(value)}

    def _announce(self, alert: Alert) -> None:
        self._history.add_alert(alert)
        self._news.alerts.append(alert)
        self._flush_at = 0.0

    def _series(self) -> bytes | None:
        if not (watch := self._watch).series:
            return None
        return detectors.pack(latest.encode_series(watch.series, watch.groups.names), watch.memory())

    def _flush(self) -> None:
        self._flush_at = self._now + _FLUSH_SECONDS
        try:
            self._history.flush()
            if self._latest_is_stale and self._now >= self._latest_at:
                started = time.thread_time()
                self._write_latest()
                self._latest_at = self._now + (time.thread_time() - started) / _WRITING_SHARE
        except OSError as error:
            self._news.trouble = f"the run folder cannot be written ({error})"

    def _write_latest(self) -> None:
        folder, attempt = self._run.folder, self._run.attempt
        if series := self._series():
            detectors.write(folder, attempt, series)
        if self._weights:
            content = latest.encode_weights(self._parameters, *self._weights, self._members)
            files.write_bytes(latest.path_of(folder, "weights", attempt), content)
        self._latest_is_stale = False


class RootAggregator:
    """Serves the runs of one launch, or of one training process, one after another or side by side."""

    def __init__(self) -> None:
        self._runs: dict[RunKey, RunAggregator] = {}
        self._closed: set[RunKey] = set()

    def add(self, delivery: Delivery) -> None:
        if aggregator := self._open(delivery.run):
            aggregator.add(delivery)

    def poll(self, poll: Poll) -> News:
        if not (aggregator := self._open(poll.run)):
            return News(answered=True)
        news = aggregator.poll(poll)
        if aggregator.closed:
            self._forget(poll.run)
        return news

    def close(self, runs: list[RunKey] | None = None) -> None:
        """Write out what is held of runs whose ranks are gone; by default of all."""
        for run in list(self._runs) if runs is None else runs:
            self._runs[run].close()
            self._forget(run)

    def _open(self, run: RunKey) -> RunAggregator | None:
        if run not in self._runs and run not in self._closed:
            self.close([other for other in self._runs if other.folder == run.folder and other.attempt < run.attempt])
            self._runs[run] = RunAggregator(run)
        return self._runs.get(run)

    def _forget(self, run: RunKey) -> None:
        del self._runs[run]
        self._closed.add(run)
