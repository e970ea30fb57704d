"""The path that GPUs take. The other tests run its collectives on gloo; these run them on NCCL where there is a GPU."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import raygrad
from raygrad.optim import layout
from raygrad.optim.handover import shard_in_place
from raygrad.optim.peers import Peers, peers_in
from tests.optim.support import SHAPES, assert_same, make_parameters, parameters_of, small_buckets, step_both


def trained_on(group, device):
    for kind, shapes in ((torch.optim.AdamW, SHAPES), (torch.optim.Adafactor, SHAPES[:-1])):
        ours, reference = (
            kind([torch.nn.Parameter(each.detach().to(device)) for each in make_parameters(shapes)]) for _ in range(2)
        )
        shard_in_place(ours)
        ours.process_group, ours.max_grad_norm = group, 0.5
        step_both(ours, reference, range(3), lambda index, step, rank: (index + step + rank) % 3 > 0, 0.5)
        assert_same(ours, reference)

        used = parameters_of(ours)[dist.get_rank() :]
        ours.zero_grad()
        ours.before_backward()
        sum(parameter.sum() for parameter in used).backward()
        ours.after_backward()
        for piece in ours.pieces:
            assert (ours.gradient_pieces()[piece.index] == (1 if piece.index else 0.5)).all()


def on_nccl():
    rank = dist.get_rank()
    if torch.cuda.device_count() < dist.get_world_size():  # ranks can share a GPU if NCCL takes them for hosts
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    with mock.patch.object(layout, "BUCKET_BYTES", 600):
        trained_on(dist.new_group(backend="nccl"), "cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_nccl(ranks):
    ranks(2).run(on_nccl)


def with_twin_groups():
    group = dist.new_group()
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        world, ours = Peers(dist.group.WORLD), peers_in(group)
    world.isolate(None)
    assert len({dist.group.WORLD, group, ours.host_group, world.host_group, world.group_for(torch.device("cuda"))}) == 5
    with small_buckets("collective"):
        trained_on(group, "cpu")


def test_a_group_that_cannot_carry_host_tensors_gets_a_twin_that_can(ranks):
    ranks(2).run(with_twin_groups)


def large_halves():
    weight = torch.nn.Parameter(torch.zeros(8, dtype=torch.float16))
    weight.grad = torch.full_like(weight, 60_000 - 32 * dist.get_rank())
    with small_buckets("collective"):
        optimizer = raygrad.DistributedAdam([weight], betas=(0.0, 0.5))
        optimizer.step()
    assert optimizer.adam_state.m.tolist() == pytest.approx([60_000] * 4, rel=1e-3)


def test_a_float16_mean_does_not_overflow_on_the_way(ranks):
    ranks(2).run(large_halves)
