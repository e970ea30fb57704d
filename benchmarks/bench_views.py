"""Time, memory and size of `raygrad status`, `raygrad report` and `Run`, as whole programs on a long, wide run."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.synthetic_run import SyntheticRun

# What a person with no views would do first, before computing or drawing anything.
_PANDAS = (
    "import pandas, sys; [pandas.read_parquet(f'{sys.argv[1]}/{name}') for name in ('steps', 'ranks', 'parameters')]"
)
_RUN = "import raygrad, sys; raygrad.Run.open(sys.argv[1])"
_RESUME = (
    "import pathlib, sys, tempfile; from raygrad.store import attempts, manifest; old = pathlib.Path(sys.argv[1]); "
    "new, was = tempfile.TemporaryDirectory(dir=old.parent), manifest.Manifest.read(old); "
    "attempts.begin(pathlib.Path(new.name), was.shapes, was.attempts[0], attempts.Lineage(old, 0, None))"
)


def measured(command):
    """Wall seconds, CPU seconds and peak MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def compare(folder, rounds):
    commands = {
        "raygrad status": ["-m", "raygrad", "status", folder],
        "raygrad status --json": ["-m", "raygrad", "status", folder, "--json"],
        "raygrad report": ["-m", "raygrad", "report", folder],
        "Run.history()": ["-c", f"{_RUN}.history()", folder],
        "Run.history('rank')": ["-c", f"{_RUN}.history('rank')", folder],
        "Run.gradients(rank=3)": ["-c", f"{_RUN}.gradients(rank=3)", folder],
        "taking over its history on a resume": ["-c", _RESUME, folder],
        "pandas, only reading the three histories": ["-c", _PANDAS, folder],
    }
    turns = [[measured(command) for command in commands.values()] for _ in range(1 + rounds)][1:]
    return [
        [name, *map(statistics.median, zip(*samples, strict=True))]
        for name, samples in zip(commands, zip(*turns, strict=True), strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 100_000, "tensors": 600, "ranks": 64, "incidents": 100, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--folder", type=Path, help="keep the run here, or use the one that is here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch) / "run"
        if not folder.exists():
            run = SyntheticRun(options.steps, options.tensors, options.ranks, options.incidents)
            with ProcessPoolExecutor(1) as pool:
                pool.submit(run.write, folder).result()
        rows = compare(folder, options.rounds)
        size = (folder / "report.html").stat().st_size

    # Only now, and the writing in a process of its own: a child's peak memory counts its parent's.
    from benchmarks.common import hardware, print_table

    print(hardware())
    title = f"{options.steps:,} steps, {options.tensors} tensors, {options.ranks} ranks, {options.incidents} incidents"
    print_table(title, ["command", "seconds", "CPU seconds", "peak MB"], rows)
    print(f"\nThe report has {size / 1e6:.2f} MB.")


if __name__ == "__main__":
    main()
