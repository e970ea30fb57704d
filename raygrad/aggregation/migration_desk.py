"""What the migration actor does: turn requests into orders, and the ranks' reports into one."""

from pathlib import Path

from raygrad.aggregation.messages import MigrationNews, MigrationPost, RunKey
from raygrad.errors import RaygradError
from raygrad.migration.order import MigrationOrder
from raygrad.migration.report import MigrationReport, MigrationStatus
from raygrad.store import files, migrations


class MigrationDesk:
    """A restart loses nothing: open orders are in the run folder, and ranks repeat a report until it is stored."""

    def __init__(self) -> None:
        self._reports: dict[tuple[RunKey, str], dict[int, MigrationReport]] = {}
        self._combined: dict[tuple[RunKey, str], MigrationReport] = {}

    def post(self, post: MigrationPost) -> MigrationNews:
        for order_id, report in post.reports.items():
            key = post.run, order_id
            if key in self._combined:
                continue
            reports = self._reports.setdefault(key, {})
            reports[post.rank] = report
            if combined := self._stored(*key) or (len(reports) == post.world_size and self._store(*key, reports)):
                self._combined[key] = combined
                del self._reports[key]
        requests = migrations.take_requests(post.run.folder) if post.rank == 0 else []
        return MigrationNews(
            [order for path in requests if (order := self._order(post.run, path))],
            {
                order_id: self._combined[key]
                for order_id in post.reports
                if (key := (post.run, order_id)) in self._combined
            },
        )

    def _stored(self, run: RunKey, order_id: str) -> MigrationReport | None:
        return migrations.read_answer(run.folder, order_id, run.attempt)

    def _store(self, run: RunKey, order_id: str, reports: dict[int, MigrationReport]) -> MigrationReport:
        combined = MigrationReport.combine(reports[rank] for rank in sorted(reports))
        migrations.answer(run.folder, order_id, run.attempt, combined)
        return combined

    def _order(self, run: RunKey, request: Path) -> MigrationOrder | None:
        try:
            return MigrationOrder.from_dict(files.read_json(request) | {"id": request.stem})
        except (RaygradError, TypeError) as error:
            refusal = MigrationReport(status=MigrationStatus.ABORTED, reason=f"the request is not valid: {error}")
            migrations.answer(run.folder, request.stem, run.attempt, refusal)
            return None
