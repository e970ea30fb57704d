"""Migration requests and their reports. They pass through the run folder, so its permissions say who may ask.

A request is `requests/ID.asked` until the migration actor renames it to `ID.ordered`. Its report is
`migrations/ID.json`, and the request is then kept as `ID.answered`, for a restart that goes back before it.
"""

import contextlib
import time
from pathlib import Path

from raygrad.errors import RaygradError
from raygrad.migration.order import MigrationOrder
from raygrad.migration.report import MigrationReport, MigrationStatus
from raygrad.store import files
from raygrad.store.manifest import Manifest


def _request(folder: Path, order_id: str, stage: str) -> Path:
    return folder / "requests" / f"{order_id}.{stage}"


def _report(folder: Path, order_id: str) -> Path:
    return folder / "migrations" / f"{order_id}.json"


def ask(folder: Path, order: MigrationOrder) -> None:
    files.write_json(_request(folder, order.id, "asked"), order.to_dict())


def withdraw(folder: Path, order_id: str) -> bool:
    """False if it is too late: the ranks have their order."""
    try:
        _request(folder, order_id, "asked").unlink()
    except FileNotFoundError:
        return False
    return True


def take_requests(folder: Path) -> list[Path]:
    """The requests that have no report yet, oldest first. From here on they cannot be withdrawn."""
    for path in (folder / "requests").glob("*.asked"):
        try:
            path.replace(path.with_suffix(".ordered"))
        except FileNotFoundError:
            continue  # withdrawn just now
    return sorted((folder / "requests").glob("*.ordered"))


def answer(folder: Path, order_id: str, attempt: int, report: MigrationReport) -> None:
    files.write_json(_report(folder, order_id), {"attempt": attempt, "time": time.time(), "report": report.to_dict()})
    with contextlib.suppress(FileNotFoundError):
        _request(folder, order_id, "ordered").replace(_request(folder, order_id, "answered"))


def standing_orders(folder: Path, first_step: int) -> list[MigrationOrder]:
    """For an attempt from `first_step`: what was committed since, each at its step, and what is still open."""
    orders = []
    for path in sorted([*folder.glob("requests/*.answered"), *folder.glob("requests/*.ordered")]):
        report = read_answer(folder, path.stem)
        if report and (report.status != MigrationStatus.COMMITTED or (report.step or 0) < first_step):
            continue
        with contextlib.suppress(RaygradError, TypeError):  # the migration actor refuses what is not valid
            step = {"step": report.step} if report else {}
            orders.append(MigrationOrder.from_dict(files.read_json(path) | {"id": path.stem} | step))
    return orders


def read_answer(folder: Path, order_id: str, since_attempt: int = 0) -> MigrationReport | None:
    if not _report(folder, order_id).exists():
        return None
    entry = files.read_json(_report(folder, order_id))
    return MigrationReport.from_dict(entry["report"]) if entry["attempt"] >= since_attempt else None


def read_all(folder: Path, manifest: Manifest) -> list[MigrationReport]:
    """Oldest first, less those that a later attempt went back before."""
    entries = sorted(map(files.read_json, (folder / "migrations").glob("*.json")), key=lambda entry: entry["time"])
    return [
        MigrationReport.from_dict(entry["report"])
        for entry in entries
        if (entry["report"]["step"] or 0) <= manifest.horizon(entry["attempt"])
    ]
