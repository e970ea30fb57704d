"""A run folder of any size, with made-up figures and planted faults, written by the store's own writers."""

import dataclasses

import numpy as np
import pyarrow as pa

from raygrad.aggregation.history import DETAILED_STEPS, FLIGHT_STEPS, WINDOW
from raygrad.health.alert import Alert
from raygrad.health.series import NormSeries, Thresholds
from raygrad.migration.report import MigrationReport
from raygrad.stats import bins
from raygrad.stats.names import Groups
from raygrad.stats.step import WeightCopy
from raygrad.store import attempts, files, flights, latest, migrations
from raygrad.store.manifest import Attempt
from raygrad.store.tables import SCHEMAS, TableWriter

SPIKE = 1000.0  # how many times its usual norm a planted spike is
_PARTS = [f"{module}.{kind}" for module in ("ln_1", "qkv", "out", "ln_2", "up", "down") for kind in ("weight", "bias")]
_FLUSH_STEPS, _HISTOGRAM_STEPS = 100, 500


class SyntheticRun:
    """`spikes` has the rank and the parameter's index for each step at which one gradient explodes."""

    def __init__(self, steps, tensors, ranks, incidents):
        self.steps, self.ranks = steps, ranks
        self.names = [f"blocks.{index // len(_PARTS)}.{_PARTS[index % len(_PARTS)]}" for index in range(tensors)]
        self._random = random = np.random.default_rng(0)
        self._levels = random.lognormal(-3, 1, tensors)
        self._stds = random.lognormal(-4, 0.5, tensors)
        self.spikes = {
            int(step): (int(random.integers(ranks)), int(random.integers(tensors)))
            for step in np.linspace(0, steps, incidents + 2)[1:-1] + 7
        }

    def write(self, folder):
        nodes = [f"node-{rank // 8}" for rank in range(self.ranks)]
        attempts.begin(folder, dict.fromkeys(self.names, (1024, 1024)), Attempt(0, nodes, monitored=True), None)
        writers = {name: TableWriter(folder, name, 0) for name in SCHEMAS if name != "incidents"}
        for first in range(0, self.steps, _FLUSH_STEPS):
            steps = np.arange(first, min(first + _FLUSH_STEPS, self.steps))
            spikes = {step: self.spikes[step] for step in steps.tolist() if step in self.spikes}
            writers["steps"].append(self._step_rows(steps, spikes))
            writers["ranks"].append(self._rank_rows(steps, spikes))
            writers["parameters"].append(self._parameter_rows(steps, spikes))
            if first % _HISTOGRAM_STEPS == 0:
                writers["histograms"].append(self._histogram_rows(first))
            for step, (rank, index) in spikes.items():
                alert = dataclasses.asdict(self._alert(step, rank, nodes[rank], self.names[index]))
                writers["alerts"].append({name: [value] for name, value in alert.items()})
                self._write_flight(folder, step, rank, index)
            if first % (5 * _FLUSH_STEPS) == 0 or steps[-1] == self.steps - 1:
                for writer in writers.values():
                    writer.flush()
        self._write_latest(folder)
        count, rates = len(self.names), {"lr_before": [3e-4], "lr_after": [1e-4], "lr_choice": "given"}
        report = MigrationReport(count, count, 0, count, 0, "adamw", "lion", step=self.steps // 2, **rates)
        migrations.answer(folder, "1", 0, report)
        attempts.end(folder, 0, "finished", self.steps)

    def _noise(self, *shape, spread=0.1):
        return self._random.lognormal(0, spread, shape)

    def _decay(self, steps):
        return 0.3 + 1 / np.sqrt(1 + steps / 200)

    def _whole_norm(self, steps):
        return np.linalg.norm(self._levels) * self._decay(steps)

    def _step_rows(self, steps, spikes):
        size, norms = len(steps), self._whole_norm(steps) * self._noise(len(steps))
        norms[np.isin(steps, list(spikes))] *= SPIKE / self.ranks
        return {
            "step": steps,
            **dict.fromkeys(("epoch", "optimizer"), np.zeros(size)),
            "ranks": np.full(size, self.ranks),
            "loss": 8 * self._decay(steps) * self._noise(size, spread=0.02),
            "lr": np.where(steps < self.steps // 2, 3e-4, 1e-4) * np.minimum(1, (steps + 1) / 2000),
            "grad_norm": norms,
            "clipped_grad_norm": np.minimum(norms, 1),
            "noise_scale": 500 / self._decay(steps) * self._noise(size, spread=0.01),
            "loss_scale": np.full(size, np.nan),
            "weight_norm": 900 + np.sqrt(steps),
            "update_ratio": np.where(steps % 50, np.nan, 1e-3 * self._decay(steps) * self._noise(size)),
        }

    def _rank_rows(self, steps, spikes):
        shape = len(steps), self.ranks
        norms = 4 * self._whole_norm(steps)[:, None] * self._noise(*shape)
        for step, (rank, _) in spikes.items():
            norms[step - steps[0], rank] *= SPIKE
        seconds = {"data_seconds": 0.004, "compute_seconds": 0.4, "wait_seconds": 0.03, "update_seconds": 0.02}
        columns = {
            **dict.fromkeys(("step", "batch_idx"), steps[:, None]),
            "rank": np.arange(self.ranks),
            "loss": 8 * self._decay(steps)[:, None] * self._noise(*shape),
            "samples": 16,
            "grad_norm": norms,
            **{name: mean * self._noise(*shape) for name, mean in seconds.items()},
        }
        return {name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()}

    def _parameter_rows(self, steps, spikes):
        ends, width = (steps, 1) if steps[0] < DETAILED_STEPS else (steps[-1:], min(WINDOW, len(steps)))
        shape = len(ends), len(self.names)
        norms = self._levels * self._decay(ends)[:, None] * self._noise(*shape)
        peaks = norms * (1 if width == 1 else 1.2)
        for step, (_, index) in spikes.items():
            peaks[np.searchsorted(ends, step), index] *= SPIKE
        stds = self._stds * (1 + ends[:, None] / self.steps) * self._noise(*shape, spread=0.001)
        columns = {
            "step": ends[:, None],
            "steps": width,
            **dict.fromkeys(("grad_norm", "grad_norm_min"), norms),
            "grad_norm_max": peaks,
            **{f"weight_{name}": factor * stds for name, factor in {"mean": 0.01, "std": 1, "norm": 1024}.items()},
            **{"weight_min": -5 * stds, "weight_max": 5 * stds, "weight_sparsity": 1e-6, "weight_nonfinite": 0},
            "update_ratio": np.where((width > 1) | (ends[:, None] % 50 == 0), norms / 50, np.nan),
        }
        columns = {name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()}
        return columns | {"parameter": self.names * len(ends)}

    def _histogram_rows(self, step):
        edges = bins.edges()
        stds = np.r_[self._stds * (1 + step / self.steps), self._levels * self._decay(step) / 1024][:, None]
        counts = np.diff(np.tanh(0.85 * edges / stds)) * 2**19  # nearly a normal distribution's
        of = ["weights"] * len(self.names) + ["gradients"] * len(self.names)
        return {"step": [step] * len(of), "of": of, "parameter": self.names * 2, "counts": list(counts.astype(int))}

    def _alert(self, step, rank, node, name):
        message = f"step {step}: exploding gradient on rank {rank} (node {node}), batch {step}, in {name}."
        return Alert("explosion", step, rank, node, name, 0, step, message)

    def _write_flight(self, folder, step, rank, index):
        steps = np.arange(max(0, step + 1 - FLIGHT_STEPS), step + 1)
        norms = self._levels * self._decay(step) * self._noise(len(steps), 1 + self.ranks, len(self.names))
        norms[-1, [0, 1 + rank], index] *= SPIKE
        flights.write(folder, 0, step, pa.array(self.names), list(zip(steps.tolist(), norms, strict=True)))

    def _write_latest(self, folder):
        groups, count = Groups(self.names), len(self.names)
        series = NormSeries((1 + self.ranks, len(groups.names)), Thresholds())
        for _ in range(min(self.steps, 100)):
            series.add(groups.norms(self._levels * self._decay(self.steps) * self._noise(1 + self.ranks, count)))
        files.write_bytes(latest.path_of(folder, "gradients", 0), latest.encode_series({0: series}, groups.names))
        records = np.array([[2**20, 0, 2**20 * std**2, -5 * std, 5 * std, 1, 0] for std in 2 * self._stds])
        copy = WeightCopy(list(range(self.ranks)), records, np.zeros(count, np.int64))
        content = latest.encode_weights(self.names, records, [copy], {0: np.ones(count, bool)})
        files.write_bytes(latest.path_of(folder, "weights", 0), content)
