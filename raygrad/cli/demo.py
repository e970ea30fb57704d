"""raygrad demo."""

from pathlib import Path

from rich.console import Console

from raygrad.cli.status_view import render
from raygrad.demo import job
from raygrad.errors import ConfigurationError
from raygrad.store.manifest import RUNS_FOLDER

_LEAST_STEPS = 40


def demo(steps: int = 400, storage_path: Path = Path(RUNS_FOLDER)) -> None:
    """Train a small GPT on two workers, survive a fault on one, and change from Adam to Lion halfway.

    Args:
        steps: Optimizer steps in all.
        storage_path: Where the run's folder is made.
    """
    if steps < _LEAST_STEPS:
        raise ConfigurationError(f"--steps={steps} leaves no time to migrate: give at least {_LEAST_STEPS}.")
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(f"Starting Ray and {job.WORKERS} workers, to train a small GPT on Python's standard library.")
    console.print(
        f"A fault is planted: at step {job.fault_step(steps)}, rank {job.FAULTY_RANK} gets a NaN in the backward pass "
        f"of {job.FAULTY_LAYER}. raygrad is not told."
    )
    run = job.run(steps, storage_path)

    loss, window = run.history()["loss"], steps // 20
    console.print(f"\nLoss: {loss[0]:.2f} at the start", end="")
    for report in run.migrations():
        before = loss[: report.step].tail(window).mean()
        console.print(f", {before:.2f} before the change to {report.to_kind}", end="")
    console.print(f", {loss.tail(window).mean():.2f} at the end.\n")
    console.print(render(run.status()), soft_wrap=False)
    console.print(f"\nRun folder: {run.folder}\nReport: {run.report()}")
