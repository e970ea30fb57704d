import math
from functools import partial

import pytest
import torch

import raygrad
from raygrad.callbacks.guarding import Guarding
from raygrad.guard.gate import Gate
from tests.callbacks import toy
from tests.callbacks.test_gpu import forbidding_sync
from tests.guard import faults
from tests.guard.test_dropping import Normalized

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("action", "factor"), [("skip", 1e3), ("clip", math.nan)])
@pytest.mark.parametrize("optimizer", [raygrad.DistributedAdam, partial(torch.optim.AdamW, fused=True)])
def test_the_decision_needs_no_host_sync(optimizer, action, factor, monkeypatch, tmp_path):
    for owner, name in [(Gate, "_lets_pass"), (Guarding, "start_batch"), (Guarding, "end_batch")]:
        monkeypatch.setattr(owner, name, forbidding_sync(getattr(owner, name)))
    module, guard = partial(toy.Toy, optimizer, net=Normalized), raygrad.SpikeGuard(action)
    expected = faults.fit(module(), tmp_path, faults.loader(20, without=[16]), accelerator="gpu")
    actual = faults.fit(module(), tmp_path, faults.loader(20, {16: factor}), guard, accelerator="gpu")
    torch.testing.assert_close(actual, expected)
    assert guard.counts == {"skipped": 1}
