"""A small model with every sort of parameter, and data that depends on the step alone."""

import copy
import itertools
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from raygrad import OptimizerKind
from raygrad.migration.registry import adapter_named
from raygrad.optim.muon import hidden_matrices
from tests.device import DEVICE

KINDS = [str(kind) for kind in OptimizerKind]
RATES = {"sgd": 0.05, "lion": 1e-3, "adagrad": 0.03, "rmsprop": 2e-3}
PARAMETERS = 9


class Net(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.embed = nn.Embedding(13, 10)
        self.mix = nn.Conv2d(2, 2, (1, 3), padding=(0, 1)).to(memory_format=torch.channels_last)
        self.hidden = nn.Linear(10, 21)
        self.norm = nn.LayerNorm(21, bias=False)
        self.head = nn.Linear(21, 13)
        self.to(DEVICE, dtype)

    def forward(self, tokens):
        tokens = tokens.to(self.scale.device)
        mixed = self.mix(self.embed(tokens).view(-1, 2, 1, 5)).flatten(1)
        logits = self.head(self.norm(self.hidden(mixed).tanh())) * self.scale
        return nn.functional.cross_entropy(
            logits.to(torch.promote_types(logits.dtype, torch.float32)), (tokens * 5 + 1) % 13
        )


def batch(number, split=True):
    """This rank's share of a batch of 24."""
    tokens = torch.randint(13, (24,), generator=torch.Generator().manual_seed(number))
    return tokens.chunk(dist.get_world_size())[dist.get_rank()] if split and dist.is_initialized() else tokens


def groups_of(model, kind, lr=None):
    """Matrices, then the rest at half the rate."""
    lr = lr or RATES.get(kind, 5e-3)
    matrices, rest = ([each for each in model.parameters() if (each.ndim >= 2) == big] for big in (True, False))
    groups = [{"params": matrices, "lr": lr}, {"params": rest, "lr": lr / 2, "weight_decay": 0.0}]
    for group in groups if kind == "muon" else ():
        group["matrices"] = hidden_matrices(model, group["params"])
    return groups


def build(model, kind, lr=None, **arguments):
    adapter = adapter_named(kind)
    return adapter.optimizer_class(groups_of(model, kind, lr), **dict(adapter.defaults) | arguments)


def train(model, optimizer, steps, scheduler=None, split=False):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step, split)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def trained(kind, steps=12, dtype=torch.float32, **arguments):
    model = Net(dtype)
    optimizer = build(model, kind, **arguments)
    train(model, optimizer, range(steps))
    return model, optimizer


def failing(owner, name, calls):
    """A patch under which `owner.name` runs out of memory after so many calls."""
    real, counter = getattr(owner, name), itertools.count()

    def fail(*args, **kwargs):
        if next(counter) >= calls:
            raise torch.OutOfMemoryError("no room")
        return real(*args, **kwargs)

    return mock.patch.object(owner, name, fail)


def frozen(optimizer):
    return copy.deepcopy(optimizer.state_dict())


def assert_same(one, other):
    """To the bit, for nests of tensors and plain values."""
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        for key in one:
            assert_same(one[key], other[key])
    elif isinstance(one, list | tuple):
        assert len(one) == len(other)
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif torch.is_tensor(one):
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
    else:
        assert one == other
