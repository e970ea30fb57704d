"""raygrad report."""

from pathlib import Path

from raygrad.run import Run
from raygrad.values import printable


def report(run: Path, *, output: Path | None = None) -> None:
    """Write a run's charts, incidents and migrations as one HTML file that works offline.

    Args:
        output: The file. By default report.html in the run's folder.
    """
    print(printable(str(Run.open(run).report(output))))
