"""A job whose result depends on every random generator, and on the place in its data."""

import random

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import raygrad

SPIKE = 21


class Noisy(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.arange(8.0).add(index).sin() + 0.1 * (torch.rand(8) + random.random() + np.random.rand()), index


class Model(L.LightningModule):
    def __init__(self, at_batch=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 8))
        self.register_buffer("cooling", torch.ones(()))
        self.at_batch, self.seen = at_batch, []

    def on_fit_start(self):
        for seed in torch.manual_seed, random.seed, np.random.seed:  # no earlier: DDP's setup seeds the ranks alike
            seed(self.global_rank)

    def on_train_epoch_start(self):
        self.cooling *= 0.9  # in the checkpoint
        self.gain = 1 + self.current_epoch  # not in it

    def training_step(self, batch):
        if self.at_batch:
            self.at_batch(self.trainer)
        self.seen += batch[1].tolist()
        loss = (self.net(batch[0]) * self.cooling - batch[0] * self.gain).square().mean()
        return 1000 * loss if self.global_step == SPIKE else loss

    def validation_step(self, batch):
        self.log("val", self.net(batch[0]).square().mean(), sync_dist=True)

    def val_dataloader(self):
        return DataLoader(Noisy(), 32)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val"}}


def fit(at_batch=None, loader=lambda: DataLoader(Noisy(), 4, shuffle=True), schedule=None, **options):
    L.seed_everything(0, workers=True, verbose=False)
    model = Model(at_batch)
    defaults = {
        "strategy": raygrad.ShardedStrategy(),
        "callbacks": [raygrad.GradientMonitor(), raygrad.OptimizerMigration(schedule)],
        "max_steps": 30,
        "enable_progress_bar": False,
    }
    plain = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    L.Trainer(**defaults | plain | options).fit(model, loader())
    return model


def weights(*args, **options):
    return torch.nn.utils.parameters_to_vector(fit(*args, **options).parameters()).tolist()
