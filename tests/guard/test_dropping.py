"""A rank whose gradient is not finite is left out, and the step is the healthy ranks' mean."""

import math
from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

import raygrad
from tests.callbacks import setups, toy
from tests.guard import faults

STEPS, WORLD = 6, 3
SPOILT = {(1, 0): math.nan, (3, 1): math.inf, (4, 0): math.nan, (4, 2): math.nan}  # by step and rank
SGD = partial(toy.Toy, torch.optim.SGD, lr=0.1, momentum=0.9)
HOMES = {
    "ddp": (SGD, dict),
    "many buckets, as views": (
        SGD,
        lambda: {"strategy": DDPStrategy(gradient_as_bucket_view=True, bucket_cap_mb=1e-4)},
    ),
    "static graph": (SGD, lambda: {"strategy": DDPStrategy(static_graph=True)}),
    "sparse": (partial(toy.Toy, torch.optim.SGD, lr=0.1, net=partial(toy.Net, sparse=True)), dict),
    "sharded": (SGD, setups.sharded),
    "DistributedAdam under ddp": (partial(toy.Toy, raygrad.DistributedAdam), dict),
    "sharded DistributedAdam": (partial(toy.Toy, raygrad.DistributedAdam), setups.sharded),
}


def by_hand(module):
    """One process, no guard, and only the healthy ranks' batches."""
    make = torch.optim.Adam if module.make_optimizer is raygrad.DistributedAdam else module.make_optimizer
    optimizer = make(module.parameters(), **module.options)
    data = [toy.batches(STEPS, rank).dataset for rank in range(WORLD)]
    for step in range(STEPS):
        optimizer.zero_grad()
        torch.stack([module.net(data[r][step]) for r in range(WORLD) if (step, r) not in SPOILT]).mean().backward()
        optimizer.step()
    return toy.weights_of(module)


def dropping(home, root):
    module, options = HOMES[home]
    guard = raygrad.SpikeGuard()
    weights = faults.fit(module(), root, faults.loader(STEPS, SPOILT), guard, **options())[0]
    assert guard.counts == {"rank_dropped": 3}
    return weights, [(each.step, each.rank) for each in guard.run.alerts() if each.kind == "rank_dropped"]


@pytest.mark.parametrize("home", HOMES)
def test_the_step_is_the_mean_of_the_healthy_ranks(home, ranks, tmp_path):
    results = ranks(WORLD).run(dropping, home, tmp_path)
    torch.testing.assert_close(results[0][0], by_hand(HOMES[home][0]()), rtol=1e-4, atol=1e-5)
    for weights, named in results:
        faults.assert_identical(weights, results[0][0])
        assert named == list(SPOILT)


def one_layer_spoilt(root):
    module, seen = SGD(), []
    if toy.my_rank() == 1:
        module.net.embed.weight.register_hook(lambda grad: grad * math.nan if module.global_step == 2 else grad)
    reference = toy.Reference()
    module.on_before_optimizer_step = lambda _: seen.append({n: p.grad.clone() for n, p in module.named_parameters()})
    strategy = DDPStrategy(bucket_cap_mb=1e-5)
    faults.fit(module, root, faults.loader(3), reference.as_callback(), raygrad.SpikeGuard(), strategy=strategy)
    return reference.steps[2]["own"], seen[2]


def test_only_the_spoilt_bucket_loses_the_rank(ranks, tmp_path):
    (first, averaged), (second, _) = ranks(2).run(one_layer_spoilt, tmp_path)
    for name, gradient in averaged.items():
        expected = first[name] if name == "net.embed.weight" else (first[name] + second[name]) / 2
        torch.testing.assert_close(gradient, expected.float())


def skipped_instead(name, root):
    setup, guard = setups.SETUPS[name], raygrad.SpikeGuard()
    expected = faults.fit(setup.module(), root, faults.loader(3, without=[2]), **setup.options())
    actual = faults.fit(setup.module(), root, faults.loader(3, {(2, 1): math.nan}), guard, **setup.options())
    faults.assert_identical(actual, expected)
    assert [(each.step, each.rank) for each in guard.run.alerts() if each.kind == "skipped"] == [(2, 1)]


@pytest.mark.parametrize("name", ["fp16", "sharded fp16", "own comm hook", "fsdp2"])
def test_where_no_rank_can_be_left_out_the_step_is_skipped(name, ranks, tmp_path):
    ranks(2).run(skipped_instead, name, tmp_path)


class Normalized(toy.Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(12)
        self.register_buffer("ones", torch.ones(1).expand(1 if torch.distributed.is_initialized() else 4))
        self.register_buffer("replaced", torch.zeros(()))

    def forward(self, batch):
        hidden = self.embed(batch["x"]) * batch["factor"]
        self.replaced = self.replaced + hidden.detach().mean()
        return nn.functional.cross_entropy(self.head(self.blocks(self.norm(hidden))), batch["y"])


def poisoned(options, root):
    module, before = toy.Toy(net=Normalized), []
    module.on_train_batch_start = lambda *_: before.append({n: b.clone() for n, b in module.named_buffers()})
    guard = raygrad.SpikeGuard()
    state = faults.fit(module, root, faults.loader(5, {(2, 0): math.nan}), guard, **options())
    assert all(buffer.isfinite().all() for buffer in state[1].values())
    return before, guard.counts


@pytest.mark.parametrize("options", [dict, setups.sharded])
def test_the_dropped_ranks_buffers_are_restored(options, ranks, tmp_path):
    (spoilt, counts), (healthy, _) = ranks(2).run(poisoned, options, tmp_path)
    assert counts == {"rank_dropped": 1}
    faults.assert_identical(spoilt[3], spoilt[2])
    assert healthy[3]["net.norm.num_batches_tracked"] == 3


def never_rank_0(root):
    data = faults.loader(9, {(index, 0): math.nan for index in range(9)})
    with pytest.raises(raygrad.TrainingStopped, match=r"Rank 0 was left out of 3 steps.*running statistics"):
        faults.fit(toy.Toy(net=Normalized), root, data, raygrad.SpikeGuard(max_skips=3))


def test_running_statistics_do_not_stand_still_for_ever(ranks, tmp_path):
    ranks(2).run(never_rank_0, tmp_path)


def test_a_skipped_steps_buffers_go_back_to_before_its_first_batch(tmp_path):
    fit = partial(faults.fit, root=tmp_path, accumulate_grad_batches=2)
    expected = fit(toy.Toy(net=Normalized), data=faults.loader(6, without=[2, 3]))
    actual = faults.fit(
        toy.Toy(net=Normalized),
        tmp_path,
        faults.loader(6, {3: math.nan}),
        raygrad.SpikeGuard(),
        accumulate_grad_batches=2,
    )
    faults.assert_identical(actual, expected)
