"""What each callback and the sharded optimizer cost on models that they were not tuned to, and what starting costs.

python -m benchmarks.bench_workloads [WORKLOAD ...]
"""

import logging
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial

import lightning as L
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

import raygrad
from benchmarks.common import GPT2_1_5B, hardware, print_table, time_interleaved

ROUNDS = 3
ACTORS_START = 2  # seconds for which a run's new actors slow the machine, which would swamp a few timed steps


class Summed(nn.Module):
    def __init__(self, count, size):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(size) for _ in range(count))

    def forward(self, x):
        return torch.stack(list(self.weights)) @ x


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def resnet50():
    from transformers import ResNetConfig, ResNetModel

    model = ResNetModel(ResNetConfig())
    model.register_forward_hook(lambda _, inputs, output: output.pooler_output)
    return model


# The model, a batch, the steps that are timed, and the precision.
WORKLOADS = {
    "mlp": (mlp, lambda: torch.randn(32, 64), 1000, "32-true"),
    "tiny-tensors": (partial(Summed, 3000, 100), lambda: torch.randn(100), 8, "32-true"),
    "resnet-50": (resnet50, lambda: torch.randn(4, 3, 128, 128), 3, "32-true"),
    "resnet-50-bf16": (resnet50, lambda: torch.randn(4, 3, 128, 128), 3, "bf16-true"),
    "embedding": (partial(nn.Embedding, 400_000, 128), lambda: torch.randint(400_000, (256,)), 3, "32-true"),
}
FUSED = partial(torch.optim.AdamW, fused=True)
FEATURES = {
    "nothing": (list, FUSED),
    "both monitors": (lambda: [raygrad.GradientMonitor(), raygrad.WeightMonitor()], FUSED),
    "SpikeGuard": (lambda: [raygrad.SpikeGuard()], FUSED),
    "OptimizerMigration": (lambda: [raygrad.OptimizerMigration()], FUSED),
    "DistributedAdamW": (list, raygrad.DistributedAdamW),
}


class Timed(L.LightningModule):
    WARM_UP = 2

    def __init__(self, net, optimizer, pause):
        super().__init__()
        self.net, self.optimizer, self.pause, self.starts = net, optimizer, pause, []

    def on_train_batch_start(self, *_):
        if len(self.starts) == 1:
            time.sleep(self.pause)
        self.starts.append(time.perf_counter())

    def training_step(self, batch):
        return (self.net(batch).float() - torch.randn(())).square().mean()

    def on_train_epoch_end(self):
        self.ended = time.perf_counter()

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), 1e-5)


def fit(workload, feature, pause=0):
    """Seconds from the call of fit to the second step, of a step, and from the last step to the return."""
    (net, batch, steps, precision), (callbacks, optimizer) = WORKLOADS[workload], FEATURES[feature]
    module, data = (
        Timed(net(), optimizer, pause if callbacks() else 0),
        DataLoader([batch()] * (Timed.WARM_UP + steps), batch_size=None),
    )
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as root:
        options = {"accelerator": "cpu", "precision": precision, "max_epochs": 1, "default_root_dir": root}
        called = time.perf_counter()
        L.Trainer(callbacks=callbacks(), **quiet, **options).fit(module, data)
        returned = time.perf_counter()
    return module.starts[1] - called, (module.ended - module.starts[Timed.WARM_UP]) / steps, returned - module.ended


def step_times(workloads):
    fit("mlp", "both monitors", ACTORS_START)  # starts Ray
    rows = []
    for workload in workloads:
        rounds = [[fit(workload, feature, ACTORS_START)[1] for feature in FEATURES] for _ in range(ROUNDS)]
        bare, *others = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        rows.append([workload, bare, *(f"{each - bare:+.2f} ({each / bare - 1:+.0%})" for each in others)])
    print_table("ms a step, and what each adds. The optimizer is otherwise fused AdamW.", ["model", *FEATURES], rows)


def in_new_process(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def first_fit(workload, feature):
    """For a new process. Also the peak MB of this process, and the MB that only its Ray and relay hold."""
    import resource

    quiet_down()
    before, _, after = fit(workload, feature)
    helpers = sum(each.memory_full_info().uss for each in psutil.Process().children(recursive=True))
    print(before, after, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, helpers / 1e6)


def start_and_end():
    rows = []
    for workload in ("mlp", "embedding"):
        for feature in FEATURES:
            code = f"from benchmarks.bench_workloads import first_fit; first_fit({workload!r}, {feature!r})"
            rows.append([workload, feature, *map(float, in_new_process(code).split())])
    header = ["model", "with", "s to the second step", "s after the last", "peak MB", "Ray's MB"]
    print_table("The first fit of a process", header, rows)

    statements = {
        "import raygrad": "",
        "raygrad.Run": "",
        "raygrad.DistributedAdam": "import torch",
        "raygrad.GradientMonitor": "import lightning",
    }
    timed = "{}\nimport time; start = time.perf_counter(); import raygrad; {}; print(time.perf_counter() - start)"
    rows = [[name, first, float(in_new_process(timed.format(first, name)))] for name, first in statements.items()]
    print_table("Importing", ["what", "after", "s"], rows)


def largest():
    tensors = {name: torch.full(shape, 0.5, dtype=torch.bfloat16) for name, shape in GPT2_1_5B.items()}
    candidates = {
        "raygrad.measure": partial(raygrad.measure, tensors),
        "sum()": lambda: [t.sum() for t in tensors.values()],
    }
    rows = [[name, 1000 * seconds] for name, seconds in time_interleaved(candidates, rounds=3).items()]
    print_table("1.5B parameters in bf16", ["work", "ms"], rows)


def quiet_down():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # the actors get the other core


def main(*workloads):
    quiet_down()
    print(hardware())
    if not workloads:
        start_and_end()
        largest()
    step_times(workloads or WORKLOADS)


if __name__ == "__main__":
    main(*sys.argv[1:])
