"""SpikeGuard beside its peers, on the demo GPT on two ranks, with planted faults.

python -m benchmarks.bench_guard [SEED]

Each cell is the validation loss at the end, over that of the same method with no fault.
"""

import logging
import math
import statistics
import sys
import tempfile
import warnings
from collections import deque

import lightning as L
import torch
from torch.utils.data import DataLoader
from zclip import ZClip

import raygrad
from benchmarks.common import hardware, print_table
from raygrad.demo.gpt import BYTES, GPT
from raygrad.demo.text import passages
from tests.ranks import Ranks

STEPS, BATCH, WORLD = 600, 8, 2
STRUCK = (150, 230, 231, 310, 390, 470)  # steps at which rank 1 has the fault
BURST, BURST_FACTOR = range(300, 310), 50
FAULTS = ("none", "NaN batches", "garbage batches", "gradients x 1,000", "burst of high rate")


class Struck(GPT):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def training_step(self, batch):
        fault = self.fault if self.global_rank == 1 and self.global_step in STRUCK else None
        if fault == "garbage batches":
            batch = torch.randint(BYTES, batch.shape, generator=torch.Generator().manual_seed(self.global_step))
        loss = self.loss(batch)
        if fault == "gradients x 1,000":
            loss.register_hook(lambda gradient: gradient * 1000)
        return loss * math.nan if fault == "NaN batches" else loss

    def configure_optimizers(self):
        def rate(step):
            burst = BURST_FACTOR if self.fault == "burst of high rate" and step in BURST else 1
            return burst * min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))

        optimizer = torch.optim.Adam(self.parameters(), self.lr, betas=(0.9, 0.95), fused=True)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, rate), "interval": "step"}]


class WithZClip(L.Callback):
    def __init__(self):
        self.zclip = ZClip()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.zclip.step(module)


class SixSigma(L.Callback):
    """Skips a norm that is not finite, or 6 deviations above the mean of the last 128 that were."""

    def __init__(self):
        self.norms = deque(maxlen=128)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in module.parameters()]).item()
        limit = statistics.fmean(self.norms) + 6 * statistics.stdev(self.norms) if len(self.norms) >= 64 else math.inf
        if not norm < limit:
            optimizer.zero_grad()
        if math.isfinite(norm):
            self.norms.append(norm)


CLIPPING = {"gradient_clip_val": 1.0}  # as the demo trains, and as ZClip does by itself
METHODS = {
    "no guard": dict,
    "clipping at 1.0": lambda: CLIPPING,
    "ZClip": lambda: {"callbacks": [WithZClip()]},
    "6 sigma over 128 steps": lambda: CLIPPING | {"callbacks": [SixSigma()]},
    "SpikeGuard, skip": lambda: CLIPPING | {"callbacks": [raygrad.SpikeGuard(rollback=5)]},
    "SpikeGuard, clip": lambda: CLIPPING | {"callbacks": [raygrad.SpikeGuard("clip", rollback=5)]},
}


def train(method, fault, seed):
    """The validation loss, and what a SpikeGuard did."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    L.seed_everything(seed, verbose=False)
    text = passages(65)
    text = text[torch.randperm(len(text))]
    held_out, text = text[:512], text[512 : 512 + STEPS * BATCH * WORLD]
    module, options = Struck(fault), METHODS[method]()
    guards = [each for each in options.get("callbacks", ()) if isinstance(each, raygrad.SpikeGuard)]
    with tempfile.TemporaryDirectory() as root:
        quiet = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        trainer = L.Trainer(
            accelerator="cpu", strategy="ddp", devices=WORLD, max_epochs=1, default_root_dir=root, **quiet, **options
        )
        trainer.fit(module, DataLoader(text, BATCH))
    with torch.no_grad():
        return module.loss(held_out).item(), guards[0].counts if guards else None


def main(seed=0):
    ranks, rows = Ranks(WORLD), []
    try:
        for method in METHODS:
            results = {fault: ranks.run(train, method, fault, seed)[0] for fault in FAULTS}
            healthy = results["none"][0]
            cells = [f"{loss:.4f} ({loss / healthy - 1:+.2%})" for loss, _ in results.values()]
            rows.append([method, f"{healthy:.4f}", *cells[1:]])
            for fault, (_, counts) in results.items():
                if counts is not None:
                    print(f"{method}, {fault}: {counts or 'touched no step'}")
    finally:
        ranks.close()
    print_table(f"Validation loss. {hardware()}", ["method", "no fault", *FAULTS[1:]], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
