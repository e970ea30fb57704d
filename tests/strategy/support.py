"""A small model, and a fit that gives back all that a test compares."""

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

from raygrad import ShardedStrategy
from tests.callbacks.toy import said
from tests.device import placement
from tests.optim.support import rank_and_size, small_buckets


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-3)


def loader():
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randint(11, (84,), generator=generator), torch.randint(11, (84,), generator=generator))
    return DataLoader(data, batch_size=4)


class Layers:
    """Has tied weights and buffers. Mixed into either package's LightningModule."""

    def __init__(self, optimizer=adamw):
        super().__init__()
        torch.manual_seed(rank_and_size()[0])  # the strategy must make the ranks equal
        self.table = torch.nn.Embedding(11, 8)
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.norm = torch.nn.BatchNorm1d(8)
        self.head = torch.nn.Linear(8, 11)
        self.head.weight = self.table.weight
        self.make_optimizer = optimizer
        self.validation_losses = []

    def body(self, hidden):
        return self.second(self.first(hidden).tanh()).tanh()

    def loss(self, batch):
        logits = self.head(self.norm(self.body(self.table(batch[0]))))
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.validation_losses.append(self.loss(batch).item())

    def configure_optimizers(self):
        self.optimizer = self.make_optimizer(self.parameters())
        warm_up = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.5, total_iters=2)
        decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        scheduler = torch.optim.lr_scheduler.SequentialLR(self.optimizer, [warm_up, decay], [2])
        return [self.optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Model(Layers, lightning.LightningModule):
    pass


def make_trainer(strategy, package=lightning, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    sizes = {"max_steps": 6, "limit_val_batches": 2, "num_sanity_val_steps": 1, "val_check_interval": 3}
    return package.Trainer(strategy=strategy, **placement() | quiet | sizes | options)


def fit(model, strategy, transport="paired", ckpt_path=None, **options):
    trainer = make_trainer(strategy, **options)
    with small_buckets(transport, bucket_bytes=300):
        trainer.fit(model, loader(), loader(), ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    model = trainer.lightning_module
    return {
        "weights": model.state_dict(),
        "state": [optimizer.state_dict()["state"] for optimizer in trainer.optimizers],
        "rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
        "validation": model.validation_losses,
        "scale": trainer.precision_plugin.state_dict().get("scale"),
    }


def compare_with_ddp(make_model, options=dict, transport="paired", ddp=None, tolerance=2e-5):
    """Returns the sharded fit's Trainer and what raygrad said. `options` makes the Trainer's, afresh for each."""
    expected = outcome(fit(make_model(), DDPStrategy(**ddp or {}), **options()))
    with said() as lines:
        trainer = fit(make_model(), ShardedStrategy(**ddp or {}), transport, **options())
    torch.testing.assert_close(outcome(trainer), expected, rtol=10 * tolerance, atol=tolerance)
    return trainer, lines
