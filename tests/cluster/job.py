"""A user's program: `python -m tests.cluster.job HOW FOLDER [BATCHES]` trains the toy model, started in that way."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import lightning as L
import torch

import raygrad
from tests.callbacks import toy


class Job(toy.Toy):
    """Saves each rank's reference. A long job is slow instead, and says where it is."""

    def __init__(self, folder, batches):
        super().__init__()
        self.folder, self.batches = folder, batches

    def train_dataloader(self):
        return toy.batches(self.batches, self.global_rank)

    def on_train_batch_end(self, *_):
        if self.reference is None:
            time.sleep(0.02)
            with (self.folder / f"steps-{self.global_rank}").open("a") as file:
                file.write(".")

    def on_train_end(self):
        assert not getattr(self.trainer.strategy, "averages_in_grad", False)
        if self.reference:
            self.folder.mkdir(exist_ok=True)
            torch.save(self.reference.steps, self.folder / f"reference-{self.global_rank}.pt")
        assert ("ray" in sys.modules) == ("RAY_JOB_ID" in os.environ), "a rank that is no Ray worker imported Ray"


def fit(folder, batches, **options):
    monitors = [raygrad.GradientMonitor(histogram_interval=2), raygrad.WeightMonitor(update_interval=1)]
    reference = [toy.Reference().as_callback()] if batches < 100 else []
    plain = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "use_distributed_sampler": False}
    L.Trainer(default_root_dir=folder, callbacks=monitors + reference, **plain, **options).fit(Job(folder, batches))
    return monitors[0].run


def fit_in_ray_train(folder, batches):
    from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment

    fit(folder, batches, strategy=RayDDPStrategy(), plugins=[RayLightningEnvironment()])


def main(how, folder, batches="6"):
    folder, batches = Path(folder), int(batches)
    if how == "ray-train":
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        from raygrad.cluster.connection import connected

        with connected(None, cpus=2):  # stands in for the user's cluster
            configs = {
                "scaling_config": ScalingConfig(num_workers=2),
                "run_config": RunConfig(storage_path=str(folder)),
            }
            TorchTrainer(partial(fit_in_ray_train, folder, batches), **configs).fit()
        run = raygrad.Run.open(folder)
    elif how == "plain":
        run = fit(folder, batches)
    elif how == "spawn":
        fit(folder / "ddp", batches, strategy="ddp_spawn", devices=2)
        run = fit(folder / "sharded", batches, strategy=raygrad.ShardedStrategy(start_method="spawn"), devices=2)
    else:
        world = {"num_nodes": 2} if how == "two-hosts" else {"devices": 2}
        fit(folder / "ddp", batches, strategy="ddp", **world)
        run = fit(folder / "sharded", batches, strategy=raygrad.ShardedStrategy(), **world)
    assert len(run.history()) == batches


if __name__ == "__main__":
    from tests.cluster import job  # by its own name, which other processes can import

    job.main(*sys.argv[1:])
