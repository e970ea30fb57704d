"""What each callback and the sharded optimizer add to a step of models that they were not tuned to.

python -m benchmarks.bench_workloads [WORKLOAD ...]
"""

import gc
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import lightning as L
import psutil
import torch
from torch import nn

import raygrad
from benchmarks.common import hardware, print_table, quiet_down, time_interleaved
from benchmarks.turns import cost_of
from raygrad.demo.gpt import GPT
from raygrad.migration.snapshot import Snapshot

FUSED = partial(torch.optim.AdamW, fused=True)
LARGEST_BYTES = 21e9
UPDATE_INTERVAL = 50  # WeightMonitor's: so many steps hold their share of the dearer ones


class Workload(NamedTuple):
    net: Callable
    batch: Callable
    turns: int
    length: int = 1  # of a turn, in steps
    precision: str = "32-true"
    optimizer: Callable = FUSED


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


def gpt_1_5b():
    with torch.device("meta"):
        model = GPT(layers=48, width=1600, heads=25).bfloat16()
    values = torch.randn(1 << 24).mul(0.01).bfloat16()  # drawing each anew would take longer than the benchmark
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().view(-1).copy_(values[: parameter.numel()])
    return model


images = partial(torch.randn, 4, 3, 128, 128)
WORKLOADS = {
    "mlp": Workload(mlp, partial(torch.randn, 32, 64), 25, 200),
    "tiny-tensors": Workload(partial(Summed, 3000, 100), partial(torch.randn, 100), 150),
    "resnet-50": Workload(resnet50, images, 15),
    "resnet-50-bf16": Workload(resnet50, images, 15, precision="bf16-true"),
    "embedding": Workload(partial(nn.Embedding, 400_000, 128), partial(torch.randint, 400_000, (256,)), 50),
    # Two copies of Adam's state would not fit.
    "1.5B-bf16": Workload(gpt_1_5b, partial(torch.randint, 256, (1, 16)), 6, 1, "bf16-true", torch.optim.SGD),
}
CALLBACKS = {
    "both monitors": lambda: [raygrad.GradientMonitor(), raygrad.WeightMonitor()],
    "SpikeGuard": lambda: [raygrad.SpikeGuard()],
    "OptimizerMigration": lambda: [raygrad.OptimizerMigration()],
}


class Regression(L.LightningModule):
    def __init__(self, net, optimizer):
        super().__init__()
        self.net, self.optimizer = net, optimizer

    def training_step(self, batch):
        return (self.net(batch).float() - torch.randn(())).square().mean()

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), 1e-5)


def row_of(name):
    workload = WORKLOADS[name]

    def cost(callbacks, optimizer=workload.optimizer):
        has_updates = any(isinstance(each, raygrad.WeightMonitor) for each in callbacks)
        turns = max(workload.turns, UPDATE_INTERVAL // workload.length if has_updates else 0)
        gc.collect()  # the last pair of models
        modules = Regression(workload.net(), optimizer), Regression(workload.net(), workload.optimizer)
        options = {"accelerator": "cpu", "precision": workload.precision}
        return cost_of(callbacks, *modules, workload.batch(), turns, workload.length, **options)

    costs = [cost(callbacks()) for callbacks in CALLBACKS.values()]
    sharded = cost([], raygrad.DistributedAdamW).in_ms() if workload.optimizer is FUSED else ""
    return [name, 1000 * statistics.fmean(each.bare for each in costs), *(each.in_ms() for each in costs), sharded]


def pauses_of(name):
    """What happens once, or seldom: a rollback's snapshot, and a migration."""
    workload = WORKLOADS[name]
    module, batch = Regression(workload.net(), FUSED), workload.batch()
    optimizer = module.configure_optimizers()

    def step():
        optimizer.zero_grad()
        module.training_step(batch).backward()
        optimizer.step()

    seconds = time_interleaved({"step": step, "snapshot": lambda: Snapshot(module, [optimizer])}, rounds=3)
    migration = {"migration": lambda: raygrad.migrate(optimizer, "lion", model=module)}
    return [name, *(1000 * each for each in (seconds | time_interleaved(migration, rounds=1, warmup=0)).values())]


def main(*names):
    quiet_down()
    print(hardware())
    has_room = psutil.virtual_memory().available > LARGEST_BYTES
    rows = [row_of(name) for name in names or WORKLOADS if has_room or name != "1.5B-bf16"]
    print_table("ms a step, and what each adds", ["model", "nothing", *CALLBACKS, "DistributedAdamW"], rows)
    rows = [pauses_of(name) for name in names or WORKLOADS if WORKLOADS[name].precision == "32-true"]
    print_table("ms in a plain loop", ["model", "a step", "a snapshot for a rollback", "AdamW to Lion"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
