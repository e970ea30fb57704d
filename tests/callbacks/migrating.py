"""The modules, fits and references that the tests of OptimizerMigration share."""

import gc
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import raygrad
from raygrad import OptimizerMigration
from raygrad.migration.registry import kind_name
from raygrad.optim.sharded import ShardedOptimizer
from tests.callbacks import toy
from tests.migration.toys import Net, batch, build, train


def cosine(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40, eta_min=1e-4)


class Module(L.LightningModule):
    def __init__(self, kind="adamw", scheduler=cosine, dtype=torch.float32, **arguments):
        super().__init__()
        self.net, self.kind, self.make_scheduler, self.arguments = Net(dtype), kind, scheduler, arguments
        self.kinds = []

    def training_step(self, _, batch_idx):
        accumulated = self.trainer.accumulate_grad_batches
        self.kinds.append(kind_name(self.trainer.optimizers[0]))
        return self.net(batch(self.global_step * accumulated + batch_idx % accumulated))

    def train_dataloader(self):
        return DataLoader(range(4))

    def configure_optimizers(self):
        optimizer = self.kind(self.net) if callable(self.kind) else build(self.net, self.kind, **self.arguments)
        if self.make_scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.make_scheduler(optimizer), "interval": "step"}]


def fit(root, module, *callbacks, steps=12, sharded=False, ckpt_path=None, **options):
    options |= {"strategy": raygrad.ShardedStrategy()} if sharded else {}
    trainer = toy.trainer(root, callbacks=list(callbacks), max_steps=steps, max_epochs=-1, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def saving_fit(root, module, *callbacks, **options):
    saver = ModelCheckpoint(root, "{step}", every_n_train_steps=4, save_top_k=-1)
    return fit(root, module, *callbacks, saver, enable_checkpointing=True, **options)


def by_hand(switches, steps=12, make_scheduler=cosine, dtype=torch.float32):
    """The same run as a plain loop on the whole batch."""
    model = Net(dtype)
    optimizer = build(model, "adamw")
    scheduler = make_scheduler(optimizer)
    for step in range(steps):
        if step in switches:
            request = switches[step] if isinstance(switches[step], dict) else {"to": switches[step]}
            optimizer, _ = raygrad.migrate(optimizer, model=model, step=step, **request)
        train(model, optimizer, [step], scheduler)
    return toy.weights_of(model)


def tour(kinds):
    """A schedule that goes through every pair, one a step, and a kind to itself too."""
    route = []
    for number, one in enumerate(kinds):
        route += [one, *(kind for other in kinds[number + 1 :] for kind in (one, other))]
    route += [kinds[-1], kinds[0]]
    assert set(itertools.pairwise(route)) == set(itertools.product(kinds, kinds))
    return {step: {"to": kind, "lr": 1e-3} for step, kind in enumerate(route, 2)}


def slow_cosine(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)


def on_tour(root, switches, module_class=Module, **options):
    gc.freeze()  # or each search for schedulers looks through all that the rank has imported
    module, callback = module_class(scheduler=slow_cosine, dtype=torch.float64), OptimizerMigration(switches)
    trainer = fit(root, module, callback, steps=max(switches) + 1, **options)
    assert module.kinds[2:] == [request["to"] for request in switches.values()]
    assert isinstance(trainer.optimizers[0], ShardedOptimizer) == ("sharded" in options)
    return toy.weights_of(module.net)


class Asker(L.Callback):
    """Makes requests from threads on rank 0, and keeps the run going until they are answered."""

    def __init__(self, callback, *requests):
        self.callback, self.requests, self.futures, self.answered = callback, requests, [], False

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero and not self.futures:
            pool = ThreadPoolExecutor(len(self.requests))
            self.futures = [pool.submit(request, self.callback.run) for request in self.requests]
        time.sleep(0.02)
        trainer.should_stop = self.answered  # a step later, so that the new optimizer has stepped
        self.answered = trainer.strategy.broadcast(all(future.done() for future in self.futures))

    def answers(self):
        return [future.exception() or future.result() for future in self.futures]


class Validated(Module):
    def validation_step(self, *_):
        self.log("score", [3.0, 2.0, 2.0, 2.5, 1.0, 1.0, 1.0][self.current_epoch], batch_size=1)

    def val_dataloader(self):
        return DataLoader(range(1))


class Unfreezing(L.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.embed)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.net.embed, optimizer)


def partly_frozen(sharded=False):
    kind = raygrad.DistributedAdamW if sharded else torch.optim.AdamW
    return Module(lambda net: kind([each for each in net.parameters() if each.requires_grad]), None)
