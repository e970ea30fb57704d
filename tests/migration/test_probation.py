"""The band that a probation judges by, the snapshot that it restores, and the way of orders to the ranks."""

import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import raygrad
from raygrad.migration.mailbox import Mailbox
from raygrad.migration.migration import Migration
from raygrad.migration.order import MigrationOrder
from raygrad.migration.probation import Band, Probation
from raygrad.migration.snapshot import Snapshot
from raygrad.migration.target import Target
from raygrad.migration.trial import Trial
from raygrad.migration.voting import Voters
from raygrad.optim.handover import shard_in_place
from raygrad.optim.muon import takes_muon
from tests.migration.toys import Net, assert_same, frozen, train


def verdict(seed, shift=lambda step: 0.0, norm=lambda step: 1.0):
    noise = random.Random(seed)
    band = Band([noise.gauss(2, 0.1) for _ in range(32)])
    return next(filter(None, (band.judge(noise.gauss(2, 0.1) + shift(step), norm(step)) for step in range(100))), None)


def test_noise_and_one_bad_batch_seldom_end_a_probation():
    failed = [
        verdict(seed, lambda step: 5.0 * (step == 20), lambda step: 50.0 if step == 20 else 1.0) for seed in range(200)
    ]
    assert sum(map(bool, failed)) <= 6


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ({"shift": lambda step: 1.0 * (step > 5)}, "the loss is"),
        ({"shift": lambda step: 0.3 * (step > 5)}, "loss is"),
        ({"shift": lambda step: math.nan if step == 3 else 0}, "the loss is nan"),
        ({"norm": lambda step: 20.0 if step > 5 else 1.0}, "the gradient norm is 20"),
    ],
)
def test_a_lasting_rise_does(trouble, reason):
    assert all(reason in verdict(seed, **trouble) for seed in range(20))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_snapshot_restores_weights_buffers_and_state_again_and_again_but_not_the_rate(sharded):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.NAdam(model.parameters())
    optimizer = shard_in_place(optimizer) if sharded else optimizer

    def step():
        model(torch.randn(5, 3)).pow(3).sum().backward()
        optimizer.step()

    step()
    snapshot, before = Snapshot(model, [optimizer]), (frozen(model), frozen(optimizer)["state"])
    for rate in (0.5, 0.25):
        optimizer.param_groups[0]["lr"] = rate
        step()
        snapshot.restore([optimizer])
        assert_same((model.state_dict(), optimizer.state_dict()["state"]), before)
        assert optimizer.param_groups[0]["lr"] == rate


def test_buffers_that_cannot_be_written_are_replaced_and_the_model_can_go_back_alone():
    model = torch.nn.Linear(3, 4)
    model.register_buffer("expanded", torch.ones(1).expand(4))
    model.register_buffer("cache", torch.ones(4))
    snapshot, before = Snapshot(model, [torch.optim.SGD(model.parameters())]), frozen(model)
    model.expanded, model.weight.data = torch.zeros(1).expand(4), torch.zeros(4, 3)
    with torch.inference_mode():
        model.cache = torch.zeros(4)
    snapshot.restore_model()
    assert_same(model.state_dict(), before)


def restored_under_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Net()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    train(model, optimizer, [0])
    snapshot, before = Snapshot(model, [optimizer]), frozen(optimizer.optim)
    train(model, optimizer, [1])
    snapshot.restore([optimizer])
    assert_same(frozen(optimizer.optim), before)


def test_a_snapshot_restores_torchs_own_sharded_optimizer(ranks):
    ranks(2).run(restored_under_zero)


def on_probation(model, old, kind, **options):
    migration = Migration(old, Target.parse(kind, options), model=model)
    migration.prepare()
    probation = Probation(migration, model, [old])
    report = migration.commit()
    train(model, migration.new, [3])
    return migration.new, probation, report


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", ["adamw", "lion"])
def test_a_group_that_is_added_after_a_rollback_gets_the_old_defaults(kind, sharded):
    model = Net()
    old = torch.optim.AdamW([{"params": model.parameters(), "lr": 5e-3, "weight_decay": 0.0}], lr=1e-3)
    train(model, shard_in_place(old) if sharded else old, range(3))
    defaults = dict(old.defaults)
    new, probation, _ = on_probation(model, old, kind, lr=30.0, weight_decay=0.5)
    back = probation.roll_back([new])
    back.add_param_group({"params": [torch.ones(2)]})
    assert {name: back.param_groups[1][name] for name in defaults} == defaults


def test_torchs_muon_comes_back_sharded():
    model, twin = Net(), Net()
    old, untouched = (shard_in_place(torch.optim.Muon([each.hidden.weight])) for each in (model, twin))
    train(model, old, range(3))
    new, probation, _ = on_probation(model, old, "lion")
    train(model, back := probation.roll_back([new]), [3])
    train(twin, untouched, range(4))
    assert_same((model.state_dict(), frozen(back)["state"]), (twin.state_dict(), frozen(untouched)["state"]))


def test_after_a_resume_the_way_back_gives_muon_the_matrices_that_it_had():
    model = Net()
    train(model, old := raygrad.Muon(model.parameters()), range(3))
    new, probation, report = on_probation(model, old, "lion")
    trial = Trial("order", report, probation, Band(()), 5, probation.settings)
    resumed = Trial.from_state(trial.state_dict(), Snapshot(model, [new]))
    (way_back := Migration(new, resumed.way_back(new), model=model)).prepare()
    assert takes_muon(way_back.new.param_groups[0]) == [each.ndim == 2 for each in model.parameters()]


def rounds_of_a_mailbox():
    mailbox, arrivals = Mailbox(Voters(dist.group.WORLD)), []
    with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as blocking:
        for step in range(8):
            if dist.get_rank() == 0 and step in (3, 4):
                mailbox.orders.append(MigrationOrder(str(step), "lion"))
            arrivals += [(order.id, step) for order in mailbox.round()]
        calls = blocking.call_count
    return arrivals, calls, mailbox.close()


def test_orders_reach_every_rank_a_step_later_and_idle_steps_make_no_blocking_call(ranks):
    assert ranks(3).run(rounds_of_a_mailbox) == [([("3", 4), ("4", 5)], 2, [])] * 3
