"""Batches that carry a factor for their loss, and what a run leaves behind."""

import copy

import torch
from torch.utils.data import DataLoader

from tests.callbacks import toy


def faulty(module):
    loss = module.loss
    module.loss = lambda batch: loss(batch) * batch["factor"]
    return module


def loader(count, factors=None, without=(), rank=None):
    """`factors` maps a batch's index, or (index, rank), to its factor."""
    factors, me = factors or {}, toy.my_rank()
    return DataLoader(
        [
            batch | {"factor": factors.get((index, me), factors.get(index, 1.0))}
            for index, batch in enumerate(toy.batches(count, rank).dataset)
            if index not in without
        ],
        batch_size=None,
    )


def state_of(module, trainer):
    """Weights, buffers, moments and step counts."""
    states = [copy.deepcopy(optimizer.state_dict()["state"]) for optimizer in trainer.optimizers]
    return toy.weights_of(module), dict(module.named_buffers()), torch.utils._pytree.tree_map(_whole, states)


def _whole(value):
    return toy.whole(value) if torch.is_tensor(value) else value


def assert_identical(actual, expected):
    (ours, layout), (theirs, other_layout) = map(torch.utils._pytree.tree_flatten, (actual, expected))
    assert layout == other_layout
    for one, other in zip(ours, theirs, strict=True):
        assert torch.equal(one.to_dense(), other.to_dense()) if torch.is_tensor(one) else one == other


def fit(module, root, data, *callbacks, ckpt_path=None, **options):
    trainer = toy.trainer(root, callbacks=list(callbacks), **options)
    trainer.fit(faulty(module), data, ckpt_path=ckpt_path)
    return state_of(module, trainer)
