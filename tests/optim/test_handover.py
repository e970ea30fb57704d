import pytest
import torch

import raygrad
from raygrad.optim import handover
from raygrad.optim.sharded import ShardedOptimizer
from tests.optim.support import assert_same, make_parameters, parameters_of, small_buckets, step_alone, step_both

SHAPES = [(13, 7), (5,), (64, 9), (), (6, 6)]


def test_sharding_in_place_keeps_state_hooks_and_schedulers():
    optimizers = [torch.optim.RMSprop(make_parameters(), momentum=0.5) for _ in range(2)]
    schedulers, calls = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers], []
    optimizers[0].register_step_post_hook(lambda optimizer, *_: calls.append(type(optimizer)))
    for step in range(3):
        if step == 1:
            assert handover.shard_in_place(optimizers[0]) is optimizers[0]
        step_both(*optimizers, [step])
        for scheduler in schedulers:
            scheduler.step()
    assert_same(*optimizers)
    assert calls == [torch.optim.RMSprop, ShardedOptimizer, ShardedOptimizer]


def test_an_unknown_class_is_refused_with_those_that_would_work():
    with pytest.raises(raygrad.ConfigurationError, match=r"Cannot shard LBFGS.*AdamW"):
        ShardedOptimizer(make_parameters(), torch.optim.LBFGS)


def succeed(target, shares):
    with small_buckets():
        old, twin = (raygrad.DistributedAdamW(make_parameters(SHAPES, torch.bfloat16)) for _ in range(2))
        step_alone(old, [0]), step_alone(twin, [0])
        new = handover.successor(old, target, [{"params": parameters_of(old)}], lr=0.01)
        handover.move_masters(old, new)
        masters = [each.state_dict()["raygrad"]["masters"] for each in (old, new)]
        torch.testing.assert_close(*masters, rtol=0, atol=0)
        assert not torch.equal(masters[0][0], parameters_of(old)[0].float())
        assert shares == ([id(piece.master) for piece in old.pieces] == [id(piece.master) for piece in new.pieces])
        step_alone(old, [1]), step_alone(twin, [1])
    assert_same(old, twin, rtol=0, atol=0)


@pytest.mark.parametrize(("target", "shares"), [(torch.optim.SGD, True), (raygrad.Muon, False)])
def test_a_successor_has_the_same_masters_and_leaves_the_old_optimizer_alone(ranks, target, shares):
    ranks(3).run(succeed, target, shares)
