"""Run: reads a run folder, and asks a live run to migrate."""

import difflib
import os
import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from raygrad.errors import ConfigurationError, MigrationError, NotRecordedError
from raygrad.health.alert import Alert
from raygrad.migration.kinds import OptimizerKind
from raygrad.migration.order import MigrationOrder
from raygrad.migration.report import MigrationReport, MigrationStatus
from raygrad.report.source import Source
from raygrad.report.status import Status, summarize
from raygrad.stats import bins, record
from raygrad.stats.gradient_statistics import GradientStatistics
from raygrad.stats.names import WHOLE_MODEL, Groups, belongs_to
from raygrad.stats.weight_stats import WeightStats
from raygrad.store import flights, latest, migrations, tables
from raygrad.store.manifest import Manifest, find_run

if TYPE_CHECKING:
    import pandas as pd

_TABLES = {"step": "steps", "rank": "ranks", "parameter": "parameters"}
_POLL_SECONDS = 0.05


class Run:
    """A run, live or finished, from any process. Each call reads the folder anew; a live run is a few seconds behind.

    Wherever a method takes a `name`, that is a parameter, a module such as "blocks.3", or None for the whole model.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def open(cls, folder: str | os.PathLike[str] = ".") -> "Run":
        """Open a run's folder, or the newest run below a folder."""
        found = find_run(Path(folder).expanduser().resolve())
        Manifest.read(found)
        return cls(found)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _repr_html_(self) -> str:
        return self.status()._repr_html_()

    @property
    def _manifest(self) -> Manifest:
        return Manifest.read(self.folder)

    @property
    def parameters(self) -> list[str]:
        """The parameters' names."""
        return list(self._manifest.shapes)

    @property
    def world_size(self) -> int:
        return len(self._manifest.attempts[-1].nodes)

    @property
    def dropped_steps(self) -> int:
        """Monitored steps that lack the figures of some or all ranks, because Ray or the disk failed."""
        manifest = self._manifest
        return tables.dropped_steps(tables.read(self.folder, "steps", manifest, ["ranks", "attempt"]), manifest)

    def status(self) -> Status:
        """The verdict, the latest figures, and the layers and ranks with the worst first."""
        return summarize(Source(self.folder))

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the run as one HTML file that works offline, by default report.html in its folder. Returns the path."""
        from raygrad.report import page  # here, since nothing else needs plotly

        return page.write(Source(self.folder), self.folder / "report.html" if path is None else Path(path).expanduser())

    def gradients(
        self, name: str | None = None, *, rank: int | None = None, optimizer: int | None = None
    ) -> GradientStatistics:
        """Statistics of the averaged gradient's norm or, with `rank`, of that rank's own before averaging.

        `optimizer` is an index. By default it is the first optimizer that has any figures under this name.
        """
        name, path = self._look_up("gradients", name, rank)
        if path.exists() and (statistics := latest.read_gradient_statistics(path, name, rank, optimizer)):
            return statistics
        raise self._nothing("gradient", name, rank, optimizer, "GradientMonitor, and a parameter that gets a gradient")

    def weights(self, name: str | None = None, *, rank: int | None = None, optimizer: int | None = None) -> WeightStats:
        """The weights after the latest step. With `rank`, the copy or shard that this rank holds."""
        name, path = self._look_up("weights", name, rank)
        records = latest.read_weights(path, rank, optimizer) if path.exists() else {}
        if chosen := [row for parameter, row in records.items() if belongs_to(parameter, name)]:
            return WeightStats.from_records(record.merge(np.array(chosen)[:, None]))[0]
        raise self._nothing("weight", name, rank, optimizer, "WeightMonitor")

    def history(self, by: Literal["step", "rank", "parameter"] = "step") -> "pd.DataFrame":
        """A row for each step; or for each step and rank; or for each parameter and step (later, window of steps)."""
        if by not in _TABLES:
            raise ConfigurationError(f"history(by={by!r}) cannot work: give one of {', '.join(map(repr, _TABLES))}.")
        frame: pd.DataFrame = tables.read(self.folder, _TABLES[by], self._manifest).to_pandas()
        # An aggregator that died before it could answer is sent the same steps again.
        return frame.drop_duplicates(list({"step", by}), keep="last", ignore_index=True)

    def histogram(
        self, name: str | None = None, *, of: Literal["weights", "gradients"] = "weights", step: int | None = None
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Counts and bin edges, as from `numpy.histogram`: the newest, or the last taken at or before `step`."""
        name, _ = self._look_up(of, name, None)
        wanted = {one for one in self.parameters if belongs_to(one, name)}
        if not (counts := tables.newest_histograms(self.folder, self._manifest, of, wanted, step)):
            raise self._nothing(f"histogram of {of}", name, None, None, "a monitor with a histogram_interval")
        return bins.trim(np.sum(counts, axis=0))

    def alerts(self) -> list[Alert]:
        return tables.read_alerts(self.folder, self._manifest)

    def flight_record(self, alert: Alert) -> "pd.DataFrame":
        """Each rank's gradient norm for each parameter, over the 100 steps up to an alert. No rank: the average."""
        if path := flights.find(self.folder, self._manifest, alert.step):
            frame: pd.DataFrame = flights.read(path).to_pandas()
            return frame.sort_values("step", kind="stable", ignore_index=True)
        raise NotRecordedError(
            f"There is no flight record for step {alert.step}. An attempt keeps 100, and none for a repeated alert."
        )

    def migrations(self) -> list[MigrationReport]:
        return migrations.read_all(self.folder, self._manifest)

    def migrate(
        self,
        to: OptimizerKind | str,
        *,
        step: int | None = None,
        optimizer: int = 0,
        dry_run: bool = False,
        timeout: float = 600.0,
        **options: Any,
    ) -> MigrationReport:
        """Change the optimizer of the live run on all ranks, and wait for the report.

        Call it from another process or thread: the training thread has to be free to carry it out.

        Args:
            to: The new kind.
            step: Wait until this many optimizer steps are done. By default, as soon as possible.
            optimizer: Which optimizer, by index.
            dry_run: Only report what would happen.
            timeout: Seconds to wait.
            options: As for `raygrad.migrate`: `lr`, `transfer_momentum`, the target's own arguments and so on.

        Raises:
            MigrationError: The run has ended, took too long, or refused; `error.report` then says why.
        """
        # Ids sort by time, and so requests are carried out in the order in which they were made.
        order = MigrationOrder(f"{time.time_ns()}-{uuid.uuid4().hex[:6]}", to, options, optimizer, dry_run, step)
        manifest = self._manifest
        if manifest.has_ended():
            raise MigrationError(f"The run in {self.folder} has ended. `raygrad convert` migrates a checkpoint.")
        if not manifest.attempts[-1].takes_orders:
            raise MigrationError("This run cannot migrate: its Trainer has no raygrad.OptimizerMigration() callback.")
        try:
            migrations.ask(self.folder, order)
        except TypeError as error:
            raise ConfigurationError(f"The options {options} cannot be sent to a run: {error}.") from error
        try:
            report = self._await_report(order.id, time.monotonic() + timeout)
        finally:
            migrations.withdraw(self.folder, order.id)
        if report.status == MigrationStatus.ABORTED:
            raise MigrationError(f"The migration was aborted, and training goes on as before: {report.reason}", report)
        return report

    def _await_report(self, order_id: str, deadline: float) -> MigrationReport:
        while True:
            ended = self._manifest.has_ended()  # read first: a report may come just before the end
            if report := migrations.read_answer(self.folder, order_id):
                return report
            if ended or time.monotonic() > deadline:
                what = "The run ended before it reported" if ended else "The run did not report in time"
                if migrations.withdraw(self.folder, order_id):
                    raise MigrationError(f"{what}. The request is withdrawn, and nothing was changed.")
                raise MigrationError(f"{what}. The order had gone to the ranks; `Run.migrations()` has any outcome.")
            time.sleep(_POLL_SECONDS)

    def _look_up(self, subject: str, name: str | None, rank: int | None) -> tuple[str, Path]:
        manifest = self._manifest
        name = name or WHOLE_MODEL
        if not any(belongs_to(parameter, name) for parameter in manifest.shapes):
            names = Groups(list(manifest.shapes)).names
            nearest = difflib.get_close_matches(name, names, cutoff=0.3) or names[:3]
            raise NotRecordedError(f"The model has no parameter or module {name!r}. It has {nearest}, for example.")
        world_size = len(manifest.attempts[-1].nodes)
        if rank is not None and rank not in range(world_size):
            raise NotRecordedError(f"The run has no rank {rank!r}: its ranks are 0 to {world_size - 1}.")
        return name, latest.path_of(self.folder, subject, manifest.attempt)

    def _nothing(self, what: str, name: str, rank: int | None, optimizer: int | None, needs: str) -> NotRecordedError:
        where = "" if rank is None else f" on rank {rank}"
        where += "" if optimizer is None else f" under optimizer {optimizer}"
        late = "" if self._manifest.has_ended() else " A live run is also a few seconds behind."
        return NotRecordedError(f"No {what} is recorded for {name or 'the model'}{where}. That takes {needs}.{late}")
