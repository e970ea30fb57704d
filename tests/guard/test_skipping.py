"""A run with bad steps under SpikeGuard ends bit for bit as one that never had those batches, and no guard."""

import math
from functools import partial

import pytest
import torch

import raygrad
from tests.callbacks import setups, toy
from tests.callbacks.setups import Setup
from tests.guard import faults

BATCHES, SPIKES, NANS = 24, (16, 17), (20, 21)
ALIKE = ("64", "frozen", "tied", "recomputed", "recomputed reentrantly", "fit twice", "hybrid sharding", "bf16-mixed")


class LeavesALayerOut(toy.Toy):
    """Nothing ever zeroes that layer's gradient."""

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net.blocks.parameters())


SETUPS = {name: setup for name, setup in setups.SETUPS.items() if name not in ALIKE} | {
    "a layer in no optimizer": Setup(LeavesALayerOut),
    "fused AdamW": Setup(setups.FUSED),
    "fused SGD": Setup(partial(toy.Toy, torch.optim.SGD, momentum=0.9, fused=True), worlds=(1,)),
    "fused Adagrad": Setup(partial(toy.Toy, torch.optim.Adagrad, fused=True), worlds=(1,)),
    "fused under fsdp2": Setup(partial(setups.Fsdp, fused=True), setups.data_parallel, worlds=(2,)),
    "DistributedAdam under a scaler": Setup(lambda: toy.Toy(raygrad.DistributedAdam), setups.fp16),
    "sharded NAdam": Setup(partial(toy.Toy, torch.optim.NAdam), setups.sharded, worlds=(2,)),
}


def with_and_without(name, root):
    setup, guard = SETUPS[name], raygrad.SpikeGuard()
    nans = () if "plugins" in setup.options() else NANS  # a scaler would go on with another scale
    factors = dict.fromkeys(SPIKES, 40.0) | dict.fromkeys(nans, math.nan)
    data = partial(faults.loader, BATCHES, factors, rank=0 if setup.same_batches else None)
    expected = faults.fit(setup.module(), root, data(without=factors), package=setup.package, **setup.options())
    actual = faults.fit(setup.module(), root, data(), guard, package=setup.package, **setup.options())
    faults.assert_identical(actual, expected)
    assert list(guard.counts) == ["skipped"]


@pytest.mark.parametrize("name", SETUPS)
def test_bad_steps_leave_no_trace(name, ranks, tmp_path):
    if 2 in SETUPS[name].worlds:
        ranks(2).run(with_and_without, name, tmp_path)
    else:
        with_and_without(name, tmp_path)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, partial(torch.optim.SGD, momentum=0.9)])
def test_the_very_first_step_may_be_skipped(optimizer, fused, tmp_path, recwarn):
    class Scheduled(toy.Toy):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ConstantLR(optimizer, 1), "interval": "step"}]

    expected = faults.fit(Scheduled(optimizer, fused=fused), tmp_path, faults.loader(4, without=[0]))
    actual = faults.fit(
        Scheduled(optimizer, fused=fused), tmp_path, faults.loader(4, {0: math.inf}), raygrad.SpikeGuard()
    )
    faults.assert_identical(actual, expected)
    assert not [each for each in recwarn if "lr_scheduler.step()" in str(each.message)]
