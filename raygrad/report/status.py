"""Status: a run at a glance. It reads only the newest parts of the large tables."""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raygrad.health.alert import Alert
from raygrad.migration.report import MigrationReport
from raygrad.report import thinning
from raygrad.report.source import Source, State
from raygrad.report.verdict import Verdict, judge
from raygrad.report.wording import count, duration
from raygrad.stats.gradient_statistics import HISTORY_LENGTH, GradientStatistics
from raygrad.stats.weight_stats import WeightStats
from raygrad.store import latest, tables
from raygrad.values import Value

FIGURES = {
    "loss": "loss",
    "grad_norm": "gradient norm",
    "lr": "learning rate",
    "weight_norm": "weight norm",
    "update_ratio": "update ratio",
    "noise_scale": "noise scale",
    "loss_scale": "loss scale",
}
TIMES = ("data_seconds", "compute_seconds", "wait_seconds", "update_seconds")
_TREND_POINTS = 32
_RECENT_POINTS = 20


@dataclass(frozen=True)
class Figure(Value):
    """A column of `Run.history()`. Each point of `trend` (the run) and `recent` (100 steps) is the peak of a span."""

    name: str
    optimizer: int
    latest: float
    trend: list[float]
    recent: list[float]


@dataclass(frozen=True)
class Layer(Value):
    """One parameter. The norms are of its averaged gradient: the mean of the last 100, and the run's largest."""

    name: str
    incidents: int
    grad_norm: float
    max_grad_norm: float
    explosions: int
    vanishings: int
    nonfinite: int
    recent: list[float]
    weights: WeightStats | None


@dataclass(frozen=True)
class Rank(Value):
    """Means of the finite figures, and the largest norm, over the last 100 steps. Incidents are of the whole run."""

    rank: int
    node: str
    incidents: int
    loss: float
    grad_norm: float
    max_grad_norm: float
    data_seconds: float
    compute_seconds: float
    wait_seconds: float
    update_seconds: float


@dataclass(frozen=True)
class Status(Value):
    """A run at a glance.

    Attributes:
        state: `running`, `finished`, `stopped`, `failed`, or `died` if its process is gone without a word.
        steps: Optimizer steps done; None while a run without monitors is under way.
        idle_seconds: Since the last figures were written.
        layers: Every parameter, the worst first.
        ranks: Every rank, the worst first.
    """

    verdict: Verdict
    folder: Path
    state: State
    steps: int | None
    world_size: int
    attempts: int
    dropped_steps: int
    idle_seconds: float
    figures: list[Figure]
    layers: list[Layer]
    ranks: list[Rank]
    alerts: list[Alert]
    migrations: list[MigrationReport]

    @property
    def facts(self) -> list[str]:
        """As in "finished", "400 steps", "2 ranks"."""
        facts = [
            self.state,
            *([] if self.steps is None else [count(self.steps, "step")]),
            count(self.world_size, "rank"),
        ]
        if self.attempts > 1:
            facts.append(count(self.attempts, "attempt"))
        if self.state == "running" and self.figures:
            facts.append(f"updated {duration(self.idle_seconds)} ago")
        return facts

    def label(self, figure: Figure) -> str:
        several = len({one.optimizer for one in self.figures}) > 1
        return FIGURES[figure.name] + f", optimizer {figure.optimizer}" * several

    def __str__(self) -> str:
        return f"{self.verdict}\n{', '.join(self.facts)}"

    def _repr_html_(self) -> str:
        from raygrad.report import rendering  # here, since it imports this module, and the terminal needs no Jinja

        return rendering.render("notebook.html", status=self)


def summarize(source: Source) -> Status:
    return Status(
        verdict=judge(source),
        folder=source.folder,
        state=source.state,
        steps=source.steps_done,
        world_size=len(source.attempt.nodes),
        attempts=len(source.manifest.attempts),
        dropped_steps=source.dropped_steps,
        idle_seconds=source.idle_seconds,
        figures=_figures(source),
        layers=_layers(source),
        ranks=_ranks(source),
        alerts=source.alerts,
        migrations=source.migrations,
    )


def _figures(source: Source) -> list[Figure]:
    figures = []
    for name in FIGURES:
        for optimizer in source.optimizers:
            steps, values = source.of_optimizer(name, optimizer)
            if len(values):
                trend = thinning.peaks(values, _TREND_POINTS)
                recent = thinning.peaks(values[steps > source.steps["step"][-1] - HISTORY_LENGTH], _RECENT_POINTS)
                figures.append(Figure(name, optimizer, float(values[-1]), trend.tolist(), recent.tolist()))
    return figures


def _layers(source: Source) -> list[Layer]:
    gradients: dict[str, GradientStatistics] = {}
    weights: dict[str, WeightStats] = {}
    folder, attempt = source.folder, source.manifest.attempt
    with contextlib.suppress(FileNotFoundError):
        gradients = latest.read_averaged_statistics(latest.path_of(folder, "gradients", attempt))
    with contextlib.suppress(FileNotFoundError):
        records = latest.read_weights(latest.path_of(folder, "weights", attempt), None, None)
        weights = dict(zip(records, WeightStats.from_records(np.array(list(records.values()))), strict=True))
    named = Counter(incident.first.parameter for incident in source.incidents)
    layers = [
        _layer(name, named[name], gradients.get(name), weights.get(name))
        for name in source.parameters
        if name in gradients or name in weights
    ]
    return sorted(layers, key=_trouble, reverse=True)


def _layer(name: str, incidents: int, gradient: GradientStatistics | None, weights: WeightStats | None) -> Layer:
    if gradient is None:
        return Layer(name, incidents, math.nan, math.nan, 0, 0, 0, [], weights)
    recent = thinning.peaks(np.array(gradient.norm_history), _RECENT_POINTS).tolist()
    counts = gradient.explosion_count, gradient.vanishing_count, gradient.nonfinite_count
    return Layer(name, incidents, gradient.average_norm, gradient.max_norm, *counts, recent, weights)


def _trouble(layer: Layer) -> tuple[float, ...]:
    """Named in incidents; then holding NaN; then by bad steps; then by how far its recent norms peak."""
    weights = layer.weights
    peak = max(layer.recent) / layer.grad_norm if layer.grad_norm > 0 else 0
    reach = max(-weights.min, weights.max) if weights and weights.count else 0
    return layer.incidents, bool(weights and weights.nonfinite), layer.explosions + layer.vanishings, peak, reach


def _ranks(source: Source) -> list[Rank]:
    columns = ("loss", "grad_norm", *TIMES)
    rows = tables.tail(source.folder, "ranks", source.manifest, ["rank", *columns], HISTORY_LENGTH)
    if not len(rows["rank"]):
        return []
    nodes, index = source.attempt.nodes, rows["rank"].astype(int)
    size = max(len(nodes), index.max() + 1)  # an earlier attempt may have had more
    means = {}
    for name in columns:
        finite = np.isfinite(rows[name])
        totals, counts = np.bincount(index[finite], rows[name][finite], size), np.bincount(index[finite], None, size)
        means[name] = (totals / np.where(counts, counts, np.nan)).tolist()
    largest = np.full(size, np.nan)
    np.fmax.at(largest, index, rows["grad_norm"])
    named = Counter(incident.first.rank for incident in source.incidents)
    ranks = [
        Rank(
            rank, node, named[rank], max_grad_norm=float(largest[rank]), **{name: means[name][rank] for name in columns}
        )
        for rank, node in enumerate(nodes)
    ]
    # The others wait for whoever works longest.
    work = np.nansum([means[name] for name in TIMES if name != "wait_seconds"], axis=0)
    return sorted(ranks, key=lambda one: (-one.incidents, -work[one.rank]))
