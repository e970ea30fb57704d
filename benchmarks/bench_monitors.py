"""What both monitors add to a training step, beside wandb.watch on every step."""

import os
import tempfile

import lightning as L
import torch
from torch import nn

import raygrad
from benchmarks.common import hardware, print_table, quiet_down
from benchmarks.turns import Cost, cost_of
from raygrad.demo.gpt import GPT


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


def compare(title, model, batch, wandb_run, length, **options):
    """`length` is the steps in a turn. Each pair of fits has its own luck with memory, so several are averaged."""

    def cost(callbacks, steps, pairs):
        costs = [
            cost_of(callbacks(), model(), model(), batch, steps // length, length, **options) for _ in range(pairs)
        ]
        return Cost.of([each.bare for each in costs], [each.added for each in costs])

    nothing = cost(list, 100, 3)
    ours = cost(lambda: [raygrad.GradientMonitor(), raygrad.WeightMonitor()], 500, 5)  # histograms are due once in 500
    theirs = cost(lambda: [WandbWatch(wandb_run)], 50, 3)
    costs = {"nothing, as a check of the method": nothing, "both monitors": ours, "wandb.watch": theirs}
    rows = [[name, 1000 * each.bare, each.in_ms()] for name, each in costs.items()]
    print_table(title, ["watching", "ms a step without", "added, ms"], rows)
    print(f"wandb.watch adds at least {theirs.added // (ours.added + 2 * ours.error):.0f} times as much.")


def main():
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb

    quiet_down()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder, wandb.init(dir=folder) as run:
        compare("The demo's GPT on CPU", Plain, torch.randint(256, (16, 65)), run, 2, accelerator="cpu")
        if torch.cuda.is_available():
            batch = torch.randint(50257, (8, 1025))
            compare("GPT-2 124M on a GPU", Gpt2, batch, run, 25, accelerator="gpu", precision="bf16-mixed")


if __name__ == "__main__":
    main()
