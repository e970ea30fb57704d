"""`python -m tests.strategy.program START_METHOD FOLDER` trains on two ranks, each of which saves its weights."""

import sys
from pathlib import Path

import lightning
import torch

from raygrad import ShardedStrategy
from tests.strategy.support import Model, loader, make_trainer


class Save(lightning.Callback):
    def on_train_end(self, trainer, pl_module):
        assert not trainer.strategy.averages_in_grad
        torch.save(dict(pl_module.named_parameters()), Path(sys.argv[2], f"{trainer.global_rank}.pt"))


if __name__ == "__main__":
    strategy = ShardedStrategy(start_method=sys.argv[1])
    make_trainer(strategy, devices=2, callbacks=[Save()]).fit(Model(), loader(), loader())
