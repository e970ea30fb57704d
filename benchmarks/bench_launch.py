"""Seconds from the command to the first step, beside bare Ray Train, and from a kill to the next step.

    python -m benchmarks.bench_launch [--rounds 2] [--only start|host]

The lost host needs root, for network namespaces.
"""

import argparse
import contextlib
import os
import signal
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import lightning as L

import raygrad
from benchmarks.common import hardware, print_table
from raygrad.demo.gpt import GPT
from raygrad.demo.text import PythonSource

COMMAND = sys.executable, "-m", "benchmarks.bench_launch", "--job"


class Clock(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_rank == 1:
            with Path(trainer.default_root_dir, "steps").open("a") as file:
                print(time.time(), os.getpid(), file=file)


def train(folder, bare):
    if bare:
        from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment

        options = {"strategy": RayDDPStrategy(), "plugins": [RayLightningEnvironment()], "callbacks": [Clock()]}
    else:
        watchers = [raygrad.GradientMonitor(), raygrad.WeightMonitor(), raygrad.OptimizerMigration()]
        options = {"strategy": raygrad.ShardedStrategy(), "callbacks": [*watchers, Clock()]}
    plain = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_checkpointing": False}
    L.Trainer(default_root_dir=folder, **plain, **options).fit(GPT(), PythonSource())


def job(how):
    folder = Path.cwd()
    if how == "launch":
        raygrad.launch(partial(train, folder, False), num_workers=2, max_failures=1, checkpoint_steps=10)
        return
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from raygrad.cluster import embedded, processes

    with embedded.embedded_ray(processes.make_scratch(), num_cpus=2):  # the same Ray, kept on loopback
        configs = {"scaling_config": ScalingConfig(num_workers=2), "run_config": RunConfig(storage_path=str(folder))}
        TorchTrainer(partial(train, folder, True), **configs).fit()


def steps(folder):
    """When each step ended, and in which process."""
    lines = (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
    return [(float(when), int(pid)) for when, pid in map(str.split, lines)]


def seconds_to_recover(program, folder, kill):
    program.until(lambda: len(steps(folder)) > 15)
    killed = time.time()
    kill()
    return program.until(lambda: next((when for when, _ in steps(folder) if when > killed + 1), None)) - killed


def time_start(how, kill=False):
    from tests.programs import REPOSITORY, Program

    with tempfile.TemporaryDirectory() as name:
        folder, started = Path(name), time.time()
        with Program(*COMMAND, how, cwd=folder, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}) as program:
            first, pid = program.until(lambda: steps(folder))[0]
            recovery = kill and seconds_to_recover(program, folder, partial(os.kill, pid, signal.SIGKILL))
            os.kill(program.pid, signal.SIGTERM)
            program.wait()
    return first - started, recovery


def time_lost_host():
    """Three hosts for two workers, so that a spare is at hand."""
    from tests.hosts import Network

    with tempfile.TemporaryDirectory() as name, Network() as network:
        folder, hosts = Path(name), [network.add_host() for _ in range(3)]
        for host in hosts[:2]:
            host.start_ray(hosts[0], folder)
        program = hosts[0].start("env", f"RAY_ADDRESS={hosts[0].address}:6379", *COMMAND, "launch", cwd=folder)
        program.until(lambda: steps(folder))
        hosts[2].start_ray(hosts[0], folder)
        return seconds_to_recover(program, folder, hosts[1].kill)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", choices=["start", "host"])
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return job(args.job)
    rows = []
    if args.only != "host":
        with contextlib.redirect_stdout(None):  # a Program prints its output as it ends
            rounds = [(time_start("bare")[0], *time_start("launch", kill=True)) for _ in range(args.rounds)]
        bare, ours, recovery = map(statistics.median, zip(*rounds, strict=True))
        rows += [
            ["command to first step, bare Ray Train", f"{bare:.1f}"],
            ["command to first step, raygrad.launch", f"{ours:.1f} ({ours / bare - 1:+.0%})"],
            ["killed worker to next step", f"{recovery:.1f}"],
        ]
    if args.only != "start" and os.geteuid() == 0:
        with contextlib.redirect_stdout(None):
            rows.append(["killed host to next step", f"{time_lost_host():.1f}"])
    print_table(f"Two CPU workers; {hardware()}", ["", "seconds"], rows)


if __name__ == "__main__":
    main()
