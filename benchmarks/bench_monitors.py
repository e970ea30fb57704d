"""What both monitors add to a training step, beside wandb.watch on every step."""

import logging
import os
import statistics
import tempfile
import time
import warnings

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

import raygrad
from benchmarks.common import hardware, print_table
from raygrad.demo.gpt import GPT

WARM_UP = 10


class Stopwatch(L.Callback):
    """The mean of all steps after the first few, so that what happens only now and then is counted."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == WARM_UP:
            self.started = self._now(module)

    def on_train_end(self, trainer, module):
        self.seconds = (self._now(module) - self.started) / (trainer.global_step - WARM_UP)

    def _now(self, module):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


class WandbWatch(L.Callback):
    def __init__(self, run):
        self.run = run

    def on_train_start(self, trainer, module):
        self.run.watch(module, log="all", log_freq=1)

    def on_train_batch_end(self, *_):
        self.run.log({})

    def on_train_end(self, trainer, module):
        self.run.unwatch()


class Plain(GPT):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


class Gpt2(Plain):
    def __init__(self):
        super().__init__(layers=12, width=768, heads=12, context=1024)
        self.tokens, self.head = nn.Embedding(50257, 768), nn.Linear(768, 50257, bias=False)
        self.tokens.weight = self.head.weight


def compare(title, model, batch, steps, rounds, folder, wandb_run, **options):
    watchers = {
        "no monitor": list,
        "both monitors": lambda: [raygrad.GradientMonitor(), raygrad.WeightMonitor()],
        "wandb.watch": lambda: [WandbWatch(wandb_run)],
    }

    def seconds_a_step(callbacks, steps):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        stopwatch, data = Stopwatch(), DataLoader([batch] * (WARM_UP + steps), batch_size=None)
        trainer = L.Trainer(
            callbacks=[*callbacks, stopwatch], max_epochs=1, devices=1, default_root_dir=folder, **quiet, **options
        )
        trainer.fit(model(), data)
        return stopwatch.seconds

    seconds_a_step(watchers["both monitors"](), 1)  # starts Ray
    # They take turns, and each round's difference is taken on its own, since the machine's speed wanders.
    times = [{name: seconds_a_step(make(), steps) for name, make in watchers.items()} for _ in range(rounds)]
    bare = statistics.median(one["no monitor"] for one in times)
    added = {name: statistics.median(one[name] - one["no monitor"] for one in times) for name in watchers}
    rows = [[name, 1000 * (bare + extra), 1000 * extra, f"{extra / bare:.1%}"] for name, extra in added.items()]
    print_table(title, ["watching", "ms a step", "added, ms", "added"], rows)
    print(f"wandb.watch adds {added['wandb.watch'] / added['both monitors']:.0f} times as much.")


def main():
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # the actors get the other core
    print(hardware())
    with tempfile.TemporaryDirectory() as folder, wandb.init(dir=folder) as run:
        common = {"folder": folder, "wandb_run": run, "enable_model_summary": False}
        compare("The demo's GPT on CPU", Plain, torch.randint(256, (16, 65)), 60, 7, accelerator="cpu", **common)
        if torch.cuda.is_available():
            batch = torch.randint(50257, (8, 1025))
            compare("GPT-2 124M on a GPU", Gpt2, batch, 100, 5, accelerator="gpu", precision="bf16-mixed", **common)


if __name__ == "__main__":
    main()
