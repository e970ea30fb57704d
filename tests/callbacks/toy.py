"""A small model, its data, and a reference that works out the monitors' figures without raygrad."""

import contextlib
import logging
from collections import defaultdict

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from tests.device import DEVICE, placement

BATCH = 16


class Net(nn.Module):
    def __init__(self, tied=False, sparse=False):
        super().__init__()
        self.embed = nn.Embedding(24, 12, sparse=sparse)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(12, 12), nn.Tanh()) for _ in range(3)))
        self.head = nn.Linear(12, 24)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, batch):
        return nn.functional.cross_entropy(self.head(self.blocks(self.embed(batch["x"]))), batch["y"])


class Steps:
    """For a LightningModule of either package."""

    reference = None

    def __init__(self, optimizer=torch.optim.AdamW, lr=0.01, net=Net, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.make_net = net(), net
        self.make_optimizer, self.options = optimizer, options | {"lr": lr}

    def loss(self, batch):
        if self.reference:
            self.reference.observe(self, batch)
        return self.net(batch)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), **self.options)


class Toy(Steps, L.LightningModule):
    pass


def my_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def batches(count, rank=None):
    """This rank's own data."""
    rank = my_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(100 + rank)
    data = [torch.randint(24, (2, BATCH), generator=generator) for _ in range(count)]
    ids = torch.arange(count * BATCH).view(count, BATCH) + 10_000 * rank
    return DataLoader([{"x": x, "y": y, "id": id_} for (x, y), id_ in zip(data, ids, strict=True)], batch_size=None)


def trainer(root, package=L, **options):
    world = placement() | ({"strategy": "ddp"} if dist.is_initialized() else {})
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    plain = {"logger": False, "max_epochs": 1, "use_distributed_sampler": False}
    return package.Trainer(default_root_dir=root, **world | quiet | plain | options)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().to("cpu", copy=True)


def weights_of(module):
    return {name: whole(parameter) for name, parameter in module.named_parameters()}


class Reference:
    """Recomputes this rank's gradient from its batch, on a twin that no hook, wrapper or scaler has touched."""

    def __init__(self):
        self.steps, self._gradients, self._losses = [], defaultdict(float), []

    def on_fit_start(self, trainer, module):
        module.reference, self._parameters = self, dict(module.named_parameters())

    @torch.compiler.disable
    def observe(self, module, batch):
        self._close(module.global_step)
        with torch.random.fork_rng():
            twin = nn.ModuleDict({"net": module.make_net()}).to(DEVICE, module.dtype)
        for name, parameter in twin.named_parameters():
            parameter.data = whole(self._parameters[name]).to(DEVICE)
            parameter.requires_grad = self._parameters[name].requires_grad
        loss = twin.net(batch)
        with torch.autocast(DEVICE, enabled=False):
            scaler = getattr(module.trainer.precision_plugin, "scaler", None)
            scale = scaler.get_scale() if scaler else 1  # 16-bit gradients round differently without it
            (loss / module.trainer.accumulate_grad_batches * scale).backward()
        self._losses.append(loss.item())
        for name, parameter in twin.named_parameters():
            if parameter.grad is not None:
                self._gradients[name] += parameter.grad.to_dense().cpu().double() / scale

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self._close(trainer.global_step)
        if len(self.steps) == trainer.global_step:
            owned = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            own = {name: value for name, value in self._gradients.items() if id(self._parameters[name]) in owned}
            loss = sum(self._losses) / len(self._losses)
            before = {name: whole(parameter) for name, parameter in self._parameters.items()}
            index = trainer.optimizers.index(optimizer)
            self.steps.append({"own": own, "loss": loss, "before": before, "optimizer": index})
        self._gradients, self._losses = defaultdict(float), []

    def on_train_batch_end(self, trainer, *_):
        self._close(trainer.global_step)

    def _close(self, step):
        if self.steps and "after" not in self.steps[-1] and step >= len(self.steps):
            self.steps[-1]["after"] = {name: whole(parameter) for name, parameter in self._parameters.items()}

    def as_callback(self, package=L):
        callback = package.pytorch.Callback() if package is L else package.Callback()
        for hook in ("on_fit_start", "on_before_optimizer_step", "on_train_batch_end"):
            setattr(callback, hook, getattr(self, hook))
        callback.leaves_gradients_alone = True
        return callback


def norm(tensors):
    return sum(tensor.double().square().sum().item() for tensor in tensors) ** 0.5


def assert_describes(stats, tensors):
    values = torch.cat([tensor.double().flatten() for tensor in tensors])
    assert (stats.count, stats.min, stats.max) == (len(values), values.min().item(), values.max().item())
    assert stats.mean == pytest.approx(values.mean().item(), abs=1e-6)
    assert (stats.std, stats.norm) == pytest.approx((values.std(correction=0).item(), norm([values])), rel=1e-5)


@contextlib.contextmanager
def said():
    """What raygrad logs. Unlike caplog, it works inside a rank."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(handler.format(record))
    logging.getLogger("raygrad").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("raygrad").removeHandler(handler)
