"""raygrad status."""

from collections.abc import Iterator
from pathlib import Path
from time import sleep

from rich.console import Console
from rich.live import Live

from raygrad.cli.status_view import render, render_to_fit
from raygrad.errors import ConfigurationError
from raygrad.report.status import Status
from raygrad.run import Run
from raygrad.store.manifest import is_launched
from raygrad.values import printable


def status(run: Path, *, json: bool = False, watch: bool = False, interval: float = 2.0) -> None:
    """Say whether a run is healthy, or what went wrong, where and when.

    Args:
        json: Print one JSON object, with every layer, rank and alert. With --watch, one a line at each change.
        watch: Keep the view current until the run ends.
        interval: Seconds between readings, with --watch.
    """
    if not 0 < interval < float("inf"):
        raise ConfigurationError(f"--interval={interval} cannot work: give a positive number of seconds.")
    opened, console = Run.open(run), Console()
    readings = _readings(opened, interval) if watch else iter([opened.status()])
    if json:
        for reading in _changes(readings):
            print(reading.to_json(), flush=True)
    elif watch and console.is_interactive:
        _show_live(readings, console)
    else:
        for reading in _changes(readings):
            if watch:
                line = f"{', '.join(reading.facts[:2])}. {reading.verdict.level.upper()}: {reading.verdict.headline}"
                print(printable(line), flush=True)
        console.print(render(reading))


def _readings(run: Run, interval: float) -> Iterator[Status]:
    while True:
        yield (reading := run.status())
        if reading.state != "running" and not (reading.state == "died" and is_launched(run.folder)):
            return
        sleep(interval)


def _changes(readings: Iterator[Status]) -> Iterator[Status]:
    seen = None
    for reading in readings:
        mark = reading.state, reading.steps, reading.verdict.headline, len(reading.alerts), len(reading.migrations)
        if mark != seen:
            seen = mark
            yield reading


def _show_live(readings: Iterator[Status], console: Console) -> None:
    reading = None
    try:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for reading in readings:
                live.update(render_to_fit(reading, console), refresh=True)
    finally:
        if reading:  # also after Ctrl-C, since the live screen leaves nothing behind
            console.print(render(reading))
