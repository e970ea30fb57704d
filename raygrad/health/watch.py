"""All detectors of one run, and the rule that one incident is one alert."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raygrad.health import nonfinite
from raygrad.health.alert import Alert, Finding
from raygrad.health.drift import Drift
from raygrad.health.explosion import find_explosion
from raygrad.health.noise import NoiseScale
from raygrad.health.outliers import Outliers
from raygrad.health.series import NormSeries, Thresholds
from raygrad.health.stragglers import Stragglers
from raygrad.health.vanishing import Vanishing
from raygrad.stats import record, step
from raygrad.stats.names import Groups
from raygrad.stats.record import Floats
from raygrad.stats.step import StepFigures

# A finding that recurs within this many steps belongs to the same incident.
_QUIET_STEPS = 10


@dataclass(frozen=True)
class Reading:
    """What one step came to."""

    norms: Floats  # [1 + ranks, Groups.names]: the averaged gradient, then each rank's own
    noise_scale: float
    alerts: list[Alert]


@dataclass
class _PerOptimizer:
    REMEMBERS = ("usual_samples",)

    series: NormSeries
    vanishing: Vanishing
    outliers: Outliers
    noise: NoiseScale
    noise_scale: float = np.nan
    usual_samples: float = 0.0

    def shortfall(self, figures: StepFigures) -> float:
        """How many times smaller than usual the smallest batch is, as an epoch's last may be."""
        samples = figures.per_rank[:, step.SAMPLES].min()
        if not samples > 0:
            return 1.0
        usual = self.usual_samples or samples
        self.usual_samples = usual + 0.1 * (samples - usual)
        return max(1.0, usual / samples)


class Watch:
    REMEMBERS = ("_nonfinite_weights",)

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        nodes: Sequence[str],
        thresholds: Thresholds,
        alike_hardware: bool,
        unreplicated: Sequence[str] = (),
    ) -> None:
        self.groups = Groups(list(shapes))
        self._is_matrix = np.array([len(shape) > 1 for shape in shapes.values()])
        self._nodes = nodes
        self._thresholds = thresholds
        self._optimizers: dict[int, _PerOptimizer] = {}
        self._drift = Drift(alike_hardware, ~np.isin(list(shapes), unreplicated))
        self._stragglers = Stragglers(len(nodes))
        self._nonfinite_weights: Floats | None = None
        self._incidents: dict[tuple[str, int | None], int] = {}  # (kind, rank) -> the last step it was found

    @property
    def series(self) -> dict[int, NormSeries]:
        return {optimizer: detectors.series for optimizer, detectors in self._optimizers.items()}

    def series_of(self, optimizer: int) -> NormSeries:
        if optimizer not in self._optimizers:
            shape = (1 + len(self._nodes), len(self.groups.names))
            self._optimizers[optimizer] = _PerOptimizer(
                NormSeries(shape, self._thresholds),
                Vanishing(shape, self._is_matrix),
                Outliers(len(self._nodes), len(self._is_matrix)),
                NoiseScale(),
            )
        return self._optimizers[optimizer].series

    def memory(self) -> dict[str, Any]:
        """All that the detectors have learnt beside `series`, as arrays and scalars.

        Drift has nothing to keep: a resumed run loads the same weights on every rank.
        """
        learnt = {key: getattr(detector, name) for key, detector, name in self._remembered()}
        incidents = json.dumps([[*incident, last] for incident, last in self._incidents.items()], default=int)
        setting = {"names": self.groups.names, "nodes": self._nodes, "incidents": incidents}
        return setting | {key: value for key, value in learnt.items() if value is not None}

    def recall(self, memory: Mapping[str, Any]) -> None:
        """After `series` is filled in. What was learnt of another model or number of ranks does not hold."""
        if list(memory["names"]) != list(self.groups.names) or len(memory["nodes"]) != len(self._nodes):
            return
        self._incidents = {(kind, rank): last for kind, rank, last in json.loads(str(memory["incidents"]))}
        moved = list(memory["nodes"]) != list(self._nodes)
        for key, detector, name in self._remembered():
            if key in memory and not (moved and detector is self._stragglers):
                setattr(detector, name, memory[key] if memory[key].ndim else memory[key].item())

    def _remembered(self) -> Iterator[tuple[str, object, str]]:
        groups: dict[object, tuple[Any, ...]] = {"all": (self, self._stragglers)}
        groups |= {index: (its, its.vanishing, its.outliers, its.noise) for index, its in self._optimizers.items()}
        for group, detectors in groups.items():
            for detector in detectors:
                yield from (
                    (f"{group}.{type(detector).__name__}.{name}", detector, name) for name in detector.REMEMBERS
                )

    def add(self, figures: StepFigures) -> Reading:
        parameters = len(self._is_matrix)
        norms = np.full((1 + len(self._nodes), parameters), np.nan)
        if figures.gradient is not None:
            norms[0] = step.gradient_norms(figures.gradient)
        if figures.own_norms is not None:
            norms[1 + figures.ranks] = figures.own_norms
        norms = self.groups.norms(norms)

        findings = [self._find_nonfinite(figures, norms[0, :parameters]), *self._judge_norms(figures, norms)]
        if len(figures.per_rank) == len(self._nodes) > 1:
            findings.append(self._drift.check(figures.weights))
            findings.append(self._stragglers.check(*figures.per_rank[:, [step.DATA, step.COMPUTE, step.UPDATE]].T))
        alerts = [
            self._alert_at(finding, figures) for finding in findings if finding and self._is_new(finding, figures)
        ]
        causes = {each.rank: each.parameter for each in findings[:2] if each}  # not finite, or exploding
        alerts += [
            self._alert_at(
                Finding(action.kind, action.what, action.rank, causes.get(action.rank), action.detail), figures
            )
            for action in figures.actions
        ]
        return Reading(norms, self._optimizers[figures.optimizer].noise_scale, alerts)

    def _judge_norms(self, figures: StepFigures, norms: Floats) -> list[Finding | None]:
        series = self.series_of(figures.optimizer)
        detectors = self._optimizers[figures.optimizer]
        detectors.noise_scale = np.nan
        verdict = series.add(norms, nonfinite.is_overflow(figures), detectors.shortfall(figures))
        if np.isinf(norms[:, -1]).any():
            return []
        findings = [find_explosion(figures, verdict), detectors.vanishing.check(figures, verdict, series)]
        if len(figures.per_rank) == len(self._nodes) > 1:
            own = np.hstack([norms[1:, : len(self._is_matrix)], norms[1:, -1:]])
            findings.append(detectors.outliers.check(own, figures.per_rank[:, step.LOSS]))
            if not verdict.exploded[:, -1].any():
                samples = figures.per_rank[:, step.SAMPLES]
                detectors.noise_scale = detectors.noise.add(norms[1:, -1], norms[0, -1], samples)
        return findings

    def _find_nonfinite(self, figures: StepFigures, averaged_norms: Floats) -> Finding | None:
        finding = nonfinite.in_gradients(figures, averaged_norms)
        if figures.weights:
            counts = np.array([copy.records[:, record.NONFINITE] for copy in figures.weights]).max(axis=0)
            known = figures.sums.get(step.NONFINITE_BEFORE, self._nonfinite_weights)
            self._nonfinite_weights = counts
            if finding is None and known is not None:
                return nonfinite.in_weights(figures, known)
        return finding

    def _is_new(self, finding: Finding, figures: StepFigures) -> bool:
        recent = {
            rank
            for (kind, rank), last in self._incidents.items()
            if kind == finding.kind and figures.step - last <= _QUIET_STEPS
        }
        self._incidents[finding.kind, finding.rank] = figures.step
        # What shows on all ranks just after it showed on one is the aftermath, and so is the reverse.
        return not (recent and (finding.rank is None or recent & {finding.rank, None}))

    def _alert_at(self, finding: Finding, figures: StepFigures) -> Alert:
        row = int(np.argmax(figures.ranks == finding.rank))
        clue = None if finding.rank is None else figures.clues.get(finding.rank)
        batch_idx = int(figures.per_rank[row, step.BATCH])
        return self.alert(finding, figures.step, figures.epoch, batch_idx, clue.sample_ids if clue else None)

    def alert(self, finding: Finding, step: int, epoch: int, batch_idx: int, sample_ids: list | None = None) -> Alert:
        node = None if finding.rank is None else self._nodes[finding.rank]
        parameter = None if finding.parameter is None else self.groups.names[finding.parameter]
        message = f"step {step}: {finding.what}"
        if finding.rank is not None:
            message += f" on rank {finding.rank} (node {node})"
        message += f", batch {batch_idx}" + (f" of epoch {epoch}" if epoch else "")
        message += f", in {parameter}. {finding.detail}" if parameter else f". {finding.detail}"
        if sample_ids:
            message += f" Samples: {', '.join(map(repr, sample_ids[:8]))}{', ...' * (len(sample_ids) > 8)}."
        return Alert(finding.kind, step, finding.rank, node, parameter, epoch, batch_idx, message, sample_ids)
