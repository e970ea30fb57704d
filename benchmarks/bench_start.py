"""What importing raygrad takes, and what its callbacks add before a process's first steps and after its last."""

import json
import resource
import statistics
import subprocess
import sys
import time

import lightning as L
import psutil

from benchmarks import turns
from benchmarks.bench_workloads import CALLBACKS, WORKLOADS, Regression
from benchmarks.common import hardware, print_table, quiet_down

ROUNDS = 3
STEPS = 5
LONG_FIT_SECONDS = 8


class Clock(L.Callback):
    """With a pause after the second step, a fit lasts long enough for Ray to be up at its end."""

    def __init__(self, pause):
        self.pause = pause

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            self.second_step = time.perf_counter()
            time.sleep(self.pause)

    def on_train_epoch_end(self, *_):
        self.last_step = time.perf_counter()


def first_fit(name, feature, pause):
    quiet_down()
    workload, clock = WORKLOADS[name], Clock(pause)
    module, batch = Regression(workload.net(), workload.optimizer), workload.batch()
    callbacks = [*CALLBACKS.get(feature, list)(), clock]  # importing them is timed apart
    start = time.perf_counter()
    turns.fit(module, batch, STEPS, callbacks, accelerator="cpu")
    after = time.perf_counter() - clock.last_step
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    helpers = sum(each.memory_full_info().uss for each in psutil.Process().children(recursive=True)) / 1e6
    print([clock.second_step - start, after, peak, helpers])


def in_new_process(code):
    return json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def start_and_end():
    def run(*arguments):
        return in_new_process(f"from benchmarks.bench_start import first_fit; first_fit{arguments}")

    run("mlp", "both monitors", 0)  # fills Numba's cache
    rows = []
    for feature in ("nothing", *CALLBACKS):
        rounds = [run("mlp", feature, 0) for _ in range(ROUNDS)]
        before, after_short, peak, _ = map(statistics.median, zip(*rounds, strict=True))
        _, after_long, _, helpers = run("mlp", feature, LONG_FIT_SECONDS)
        rows.append([feature, before, after_long, after_short, peak, run("embedding", feature, 0)[2], helpers])
    header = ["with", "s to the second step", "s after the last", "if Ray is not up yet"]
    print_table("The first fit of a process", [*header, "peak MB, MLP", "peak MB, embedding", "Ray's MB"], rows)


def imports():
    weight = "import torch; weights = [torch.zeros(1, requires_grad=True)]"
    statements = {
        "import raygrad": "",
        "raygrad.Run": "",
        "raygrad.GradientMonitor()": "import lightning",
        "raygrad.DistributedAdam(weights)": weight,
        "torch.optim.Adam(weights)": weight,
    }
    timed = "{}\nimport time; start = time.perf_counter(); import raygrad; {}; print(time.perf_counter() - start)"
    rows = [
        [name, first.partition(";")[0], statistics.median(in_new_process(timed.format(first, name)) for _ in range(3))]
        for name, first in statements.items()
    ]
    print_table("The first use in a process", ["what", "after", "s"], rows)


if __name__ == "__main__":
    print(hardware())
    start_and_end()
    imports()
