"""Beginning a stretch of training in a run folder."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raygrad.errors import RunFolderError
from raygrad.store import detectors, files, tables
from raygrad.store.manifest import FILE_NAME, Attempt, Manifest


@dataclass(frozen=True)
class Lineage:
    """Where training stood: what a checkpoint keeps of its run."""

    folder: Path
    attempt: int
    series: bytes | None  # detectors.pack


def begin(folder: Path, shapes: dict[str, list[int]], attempt: Attempt, lineage: Lineage | None) -> Manifest:
    """Add an attempt to the run in `folder`, or start one there that takes over the history of `lineage`."""
    earlier = []
    if (folder / FILE_NAME).exists():
        earlier = Manifest.read(folder).attempts
    elif lineage:
        earlier = _inherit(lineage, folder)
    manifest = Manifest(shapes, [*earlier, attempt])
    outdated = list((folder / "latest").glob("[!.]*"))
    if lineage and lineage.series:
        detectors.write(folder, manifest.attempt, lineage.series)
    manifest.write(folder)
    for path in outdated:
        path.unlink(missing_ok=True)
    return manifest


def end(folder: Path, attempt: int, state: Any, end_step: int) -> None:
    manifest = Manifest.read(folder)
    if manifest.attempt == attempt:
        manifest.state, manifest.attempts[-1].end_step = state, end_step
        manifest.write(folder)


def _inherit(lineage: Lineage, folder: Path) -> list[Attempt]:
    """A copy, so that the earlier run stays as it was however often its checkpoints are resumed."""
    try:
        attempts = Manifest.read(lineage.folder).attempts[: lineage.attempt + 1]
    except (RunFolderError, OSError):
        return []  # the checkpoint has moved away from its run
    paths = [
        path
        for table in tables.SCHEMAS
        for made_in, path in tables.parts(lineage.folder, table)
        if made_in < len(attempts)
    ]
    for path in lineage.folder.glob("migrations/*.json"):
        with contextlib.suppress(RunFolderError):  # a damaged report must not cost the new run its figures
            paths += [path] if files.read_json(path)["attempt"] < len(attempts) else []
    for path in paths:
        files.share(path, folder / path.parent.name / path.name)
    return attempts
