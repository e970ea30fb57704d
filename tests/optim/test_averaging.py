"""In a plain loop, with or without DDP: gradients are averaged exactly once, and an overflow is agreed by all."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from raygrad import ConfigurationError, DistributedAdamW
from raygrad.optim import averaging
from tests.device import DEVICE
from tests.optim.support import TRANSPORT


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3)).to(DEVICE)


def loss_of(model, step, rank):
    batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(10 * step + rank))
    return model(batch.to(DEVICE)).square().mean()


def train(home, average=None, same_batches=0, unfreeze_at=None):
    """Returns on which steps the optimizer sent gradients, and on which it compared them."""
    model, size = make_model(), dist.get_world_size()
    model[0].requires_grad_(unfreeze_at is None)
    twin = copy.deepcopy(model)
    ours = DistributedAdamW(model.parameters(), lr=0.05, eps=1e-3, average_gradients=average)
    reference = torch.optim.AdamW(twin.parameters(), lr=0.05, eps=1e-3)
    wrapped = DistributedDataParallel(model) if home == "ddp" else model
    sent, compared = [], []
    for step in range(4):
        if step == unfreeze_at:
            model.requires_grad_(), twin.requires_grad_()
        ours.zero_grad(), reference.zero_grad()
        batches = [0] * size if step < same_batches else range(size)
        loss_of(wrapped, step, batches[dist.get_rank()]).backward()
        (sum(loss_of(twin, step, rank) for rank in batches) / size).backward()
        for parameter in model.parameters() if home == "by hand" else ():
            dist.all_reduce(parameter.grad.div_(size))
        with (
            mock.patch.object(TRANSPORT, "Reduction", wraps=TRANSPORT.Reduction) as reduction,
            mock.patch.object(ours.exchange.detector, "wrapped", wraps=ours.exchange.detector.wrapped) as comparison,
        ):
            ours.step()
        reference.step()
        sent += [step] * reduction.called
        compared += [step] * comparison.called
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    return sent, compared


@pytest.mark.parametrize(
    ("case", "sent", "compared"),
    [
        ({"home": "ddp"}, [], [0]),
        ({"home": "ddp", "average": False}, [], []),
        ({"home": "ddp", "unfreeze_at": 2}, [2, 3], [0, 2]),
        ({"home": "bare"}, [0, 1, 2, 3], [0]),
        ({"home": "bare", "average": True}, [0, 1, 2, 3], []),
        ({"home": "bare", "same_batches": 2}, [2, 3], [0, 1, 2]),
        ({"home": "by hand"}, [], [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_gradients_are_averaged_once(ranks, case, sent, compared):
    assert ranks(3).run(train, **case) == [(sent, compared)] * 3


def test_a_fingerprint_sees_position_sign_and_absence():
    values = torch.zeros(2 * averaging._CHUNK + 2)
    values[:2] = 1
    variants = [values, -values, values.roll(1), values.roll(averaging._CHUNK), torch.zeros_like(values), None]
    assert len(set(averaging._fingerprints(variants))) == len(variants)


def overflowing(home, unscale_first, fused):
    results = []
    for kind, wrap in ((DistributedAdamW, home == "ddp"), (torch.optim.AdamW, True)):
        model, scaler = make_model(), torch.amp.GradScaler(DEVICE, 1000.0, growth_interval=2)
        clips_itself = {"max_grad_norm": 0.1, "fused": fused} if kind is DistributedAdamW else {}
        optimizer = kind(model.parameters(), lr=0.05, eps=1e-3, **clips_itself)
        wrapped, scales = DistributedDataParallel(model) if wrap else model, []
        for step in range(5):
            optimizer.zero_grad()
            spike = torch.inf if (step, dist.get_rank()) in {(0, 0), (3, 1)} else 0
            scaler.scale(loss_of(wrapped, step, dist.get_rank()) + spike * model[0].bias[0]).backward()
            if unscale_first or not clips_itself:
                scaler.unscale_(optimizer)
            if not clips_itself:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        results.append((model.state_dict(), optimizer.state_dict()["state"], scales))
    torch.testing.assert_close(*results)
    assert scales == [500, 500, 1000, 500, 500]


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("home", ["ddp", "bare"])
def test_an_overflow_on_one_rank_skips_the_step_and_lowers_the_scale_on_all(ranks, home, unscale_first, fused):
    ranks(2).run(overflowing, home, unscale_first, fused)


def grad_is_kept(average):
    model = make_model()
    loss_of(model, 0, dist.get_rank() * average).backward()
    before = [parameter.grad.clone() for parameter in model.parameters()]
    DistributedAdamW(model.parameters(), max_grad_norm=1e-3, average_gradients=average).step()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], before, rtol=0, atol=0)


@pytest.mark.parametrize("average", [False, True])
def test_clipping_a_slice_leaves_grad_alone(ranks, average):
    ranks(2).run(grad_is_kept, average)


def step_under_join():
    model = DistributedDataParallel(make_model())
    optimizer = DistributedAdamW(model.parameters())
    with pytest.raises(ConfigurationError, match="same number of batches"), model.join():
        loss_of(model, 0, dist.get_rank()).backward()
        optimizer.step()
    return optimizer.timeout


def test_uneven_inputs_are_refused_and_the_other_ranks_are_patient_with_rank_0(ranks):
    assert ranks(2).run(step_under_join) == [60, 1800]
