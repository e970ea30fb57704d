"""How long `Run.migrate` takes on a live run of two ranks, and what the callback costs a step while idle."""

import statistics
import subprocess
import sys
import tempfile
import threading
import time

import lightning as L
import torch
from torch.utils.data import DataLoader

import raygrad
from benchmarks.common import hardware, print_table

KINDS = ("lion", "sgd", "muon", "adamw") * 3
STEP_SECONDS = 0.02


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))

    def training_step(self, *_):
        time.sleep(STEP_SECONDS)  # as the host does while a GPU works
        return self.net(torch.randn(8, 32)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Timed(raygrad.OptimizerMigration):
    """Times its own hook, and makes the requests from a thread on rank 0, through the run folder as anyone would."""

    def on_train_start(self, trainer, module):
        super().on_train_start(trainer, module)
        self.hook_seconds, self.waits = [], []
        self.asker = threading.Thread(target=self.ask, daemon=True)
        if trainer.is_global_zero:
            self.asker.start()

    def ask(self):
        self.run.migrate("lion", dry_run=True)  # waits for Ray to start
        for kind in KINDS:
            time.sleep(0.37)
            start = time.perf_counter()
            self.run.migrate(kind)
            self.waits.append(time.perf_counter() - start)
        start = time.perf_counter()
        command = [sys.executable, "-m", "raygrad", "migrate", self.run.folder, "--to", "lion"]
        subprocess.run(command, capture_output=True, check=True)
        self.command_seconds = time.perf_counter() - start

    def on_train_batch_end(self, trainer, *arguments):
        start = time.perf_counter()
        super().on_train_batch_end(trainer, *arguments)
        self.hook_seconds.append(time.perf_counter() - start)
        trainer.should_stop = trainer.strategy.broadcast(not self.asker.is_alive())


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        place = {"accelerator": "cpu", "devices": 2, "strategy": raygrad.ShardedStrategy(), "default_root_dir": root}
        trainer = L.Trainer(callbacks=[timed := Timed()], max_epochs=-1, **quiet, **place)
        trainer.fit(Module(), DataLoader(range(10**5)))
    if trainer.is_global_zero:
        print(hardware())
        row = [statistics.median(timed.waits), max(timed.waits), 1e6 * statistics.median(timed.hook_seconds)]
        header = ["Request to answer, median s", "Longest s", "Idle step's hook, median us"]
        print_table(f"{len(KINDS)} requests", [*header, "The command, s"], [[*row, timed.command_seconds]])


if __name__ == "__main__":
    main()
