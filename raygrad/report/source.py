"""What every view starts from: one reading of the run's manifest, steps and alerts."""

import functools
import time
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raygrad.report import incidents
from raygrad.stats.record import Floats
from raygrad.store import files, migrations, tables
from raygrad.store.manifest import Manifest

State = Literal["running", "finished", "stopped", "failed", "died"]


class Source:
    """`steps` has the columns of that table, one row a step. In it, a loss that was not finite is infinity."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = manifest = Manifest.read(folder)
        self.attempt = manifest.attempts[-1]
        self.state: State = manifest.state
        if manifest.state == "running" and manifest.has_ended():
            # It may have ended in good order, and exited, since the manifest was read.
            self.state = "died" if (state := Manifest.read(folder).state) == "running" else state
        self.parameters = list(manifest.shapes)
        self._rows = {name: row for row, name in enumerate(self.parameters)}
        self.alerts = tables.read_alerts(folder, manifest)
        self.incidents = incidents.gather(self.alerts)
        self.migrations = migrations.read_all(folder, manifest)

        table = tables.read(folder, "steps", manifest)
        self.dropped_steps = tables.dropped_steps(table, manifest)
        # An aggregator that died before it could answer is sent the same steps again.
        _, from_end = np.unique(files.numbers(table, "step")[::-1], return_index=True)
        self.steps = {name: files.numbers(table, name)[::-1][from_end] for name in table.column_names}
        self.steps["loss"][self._lost_losses()] = np.inf
        self.optimizers: list[int] = np.unique(self.steps["optimizer"]).astype(int).tolist()

    def _lost_losses(self) -> NDArray[np.bool_]:
        """The table has null both for a NaN and for a loss that there never was; the alerts tell them apart."""
        steps, loss = self.steps["step"], self.steps["loss"]
        nonfinite = [alert for alert in self.alerts if alert.kind == "nonfinite"]
        world_sizes = np.array([len(attempt.nodes) for attempt in self.manifest.attempts])
        whole = self.steps["ranks"] == world_sizes[self.steps["attempt"].astype(int)]
        suspect = steps >= min((alert.step for alert in nonfinite), default=np.inf)
        if not any(incident.what == "non-finite loss" for incident in self.incidents):
            suspect &= np.isin(self.steps["optimizer"], self.steps["optimizer"][np.isfinite(loss)])
        return np.isinf(loss) | (np.isnan(loss) & whole & suspect)

    @property
    def nonfinite(self) -> NDArray[np.bool_]:
        """The steps whose loss or gradient was not finite. A loss scaler's routine overflow is not one."""
        return np.isinf(self.steps["loss"]) | (np.isinf(self.steps["grad_norm"]) & ~(self.steps["loss_scale"] > 1))

    @property
    def steps_done(self) -> int | None:
        """None while a run without monitors is under way."""
        if self.attempt.end_step is None and not self.attempt.monitored:
            return None
        recorded = int(self.steps["step"].max(initial=-1)) + 1
        return max(recorded, self.attempt.first_step, self.attempt.end_step or 0)

    @property
    def idle_seconds(self) -> float:
        """Since figures were last written."""
        newest = [path.stat().st_mtime for _, path in tables.parts(self.folder, "steps")[-1:]]
        return max(0.0, time.time() - max([self.attempt.started, *newest]))

    def of_optimizer(self, column: str, optimizer: int) -> tuple[Floats, Floats]:
        """The steps that have this figure, and its values."""
        chosen = (self.steps["optimizer"] == optimizer) & ~np.isnan(self.steps[column])
        return self.steps["step"][chosen], self.steps[column][chosen]

    def at(self, steps: Floats, column: str) -> Floats:
        """NaN at a step that is not recorded."""
        rows = np.searchsorted(self.steps["step"], steps).clip(max=len(self.steps["step"]) - 1)
        return np.where(self.steps["step"][rows] == steps, self.steps[column][rows], np.nan)

    def indices(self, names: pa.ChunkedArray) -> NDArray[np.int64]:
        """Each name's place among the parameters, or -1."""
        encoded = pc.dictionary_encode(names.combine_chunks())
        places = np.array([self._rows.get(name, -1) for name in encoded.dictionary.to_pylist()], np.int64)
        return places[np.from_dlpack(encoded.indices).astype(np.int64)]

    def only_overflowed(self, firsts: Floats, lasts: Floats) -> NDArray[np.bool_]:
        """For each span of steps, whether it has a loss scaler's overflow and nothing worse."""
        overflows, faults = (
            np.searchsorted(steps, lasts, "right") > np.searchsorted(steps, firsts) for steps in self._infinite_steps
        )
        return overflows & ~faults

    @functools.cached_property
    def _infinite_steps(self) -> tuple[Floats, Floats]:
        steps, nonfinite = self.steps["step"], self.nonfinite
        return steps[np.isinf(self.steps["grad_norm"]) & ~nonfinite], steps[nonfinite]
