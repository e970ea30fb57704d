"""Migrations on real ranks: sharded, replicated and FSDP2, and a fault in each phase."""

import contextlib
import functools
import gc
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from raygrad import ConfigurationError, MigrationError, migrate
from raygrad.migration import migration, pieces, transfer
from raygrad.migration.snapshot import Snapshot
from raygrad.optim import handover
from raygrad.optim.handover import shard_in_place
from raygrad.optim.sharded import ShardedOptimizer
from tests.migration.toys import KINDS, Net, assert_same, build, failing, frozen, train, trained


def comparable(report):
    return {key: value for key, value in report.to_dict().items() if key not in ("ranks", "seconds")}


def pairs_sharded(sources, targets):
    gc.freeze()  # or each search for schedulers looks through all that the rank has imported
    for source in sources:
        model, plain = trained(source, 4, torch.float64)
        model.zero_grad()
        sharded = shard_in_place(build(model, source))
        sharded.load_state_dict(plain.state_dict())
        for target in targets:
            expected, expected_report = migrate(plain, target, model=model)
            with mock.patch.object(pieces, "CPU_CHUNK", 64):
                new, report = migrate(sharded, target, model=model)
            assert isinstance(new, ShardedOptimizer) and report.ranks == dist.get_world_size()
            assert comparable(report) == comparable(expected_report), (source, target)
            torch.testing.assert_close(new.state_dict()["state"], expected.state_dict()["state"], rtol=1e-9, atol=1e-15)
            held = sum(piece.tensor.numel() for piece in new.pieces)
            assert held < 0.8 * sum(each.numel() for each in model.parameters())


def test_every_kind_stays_sharded_and_gives_the_state_and_the_rate_of_one_process(ranks):
    """The Trainer's tests go through every pair."""
    ranks(2).run(pairs_sharded, KINDS, ["adafactor"])
    ranks(2).run(pairs_sharded, ["muon"], KINDS)


def test_three_ranks_give_the_same(ranks):
    ranks(3).run(pairs_sharded, ["adamw", "sgd", "adafactor"], ["adamw", "muon"])


def half_precision_through_whole_matrices():
    model = Net(torch.bfloat16)
    optimizer = shard_in_place(build(model, "adamw"))
    for start, kind in enumerate(("muon", "adafactor", "lion", "adam")):
        train(model, optimizer, range(3 * start, 3 * start + 3), split=True)
        masters = optimizer.state_dict()["raygrad"]["masters"]
        assert any((each != each.bfloat16()).any() for each in masters.values())
        optimizer, _ = migrate(optimizer, kind, model=model)
        saved = optimizer.state_dict()
        assert_same(saved["raygrad"]["masters"], masters)
        assert {value.dtype for state in saved["state"].values() for value in state.values()} == {torch.float32}


def test_master_weights_carry_over_to_the_bit(ranks):
    ranks(3).run(half_precision_through_whole_matrices)


def fully_sharded_net():
    model = Net(torch.float64)
    model.scale.data = model.scale.data.view(1)
    model.mix.to(memory_format=torch.contiguous_format)
    return model


def elementwise_pairs_under_fsdp():
    gc.freeze()
    kinds = [kind for kind in KINDS if kind not in ("muon", "adafactor")]
    plain_model, model = fully_sharded_net(), fully_shard(fully_sharded_net())
    for source in ("adamw", "sgd", "lion"):
        plain, old = build(plain_model, source), build(model, source)
        train(plain_model, plain, range(3))
        train(model, old, range(3), split=True)
        for target in kinds:
            plain_model.zero_grad()
            model.zero_grad()
            (expected, expected_report), (new, report) = migrate(plain, target), migrate(old, target)
            if source == "adamw":  # an estimate goes by the rows and columns of the local shard
                assert comparable(report) == comparable(expected_report)
                state = {
                    index: {key: value.full_tensor() if value.ndim else value for key, value in entry.items()}
                    for index, entry in new.state_dict()["state"].items()
                }
                torch.testing.assert_close(state, expected.state_dict()["state"])
            assert report.lr_after == pytest.approx(expected_report.lr_after, rel=0.2)
        snapshot, before = Snapshot(model, [new]), model.hidden.weight.full_tensor()
        train(model, new, [3], split=True)
        assert 0 < (model.hidden.weight.full_tensor() - before).abs().max() < 0.2
        moved = Snapshot(model, [new])
        moved.replace_weights(snapshot.weights())
        for each in (moved, snapshot):
            each.restore([new])
            assert_same(model.hidden.weight.full_tensor(), before)
    with pytest.raises((MigrationError, ConfigurationError), match="needs whole matrices"):
        migrate(old, "muon")


def test_fsdp2_takes_the_elementwise_kinds(ranks):
    ranks(2).run(elementwise_pairs_under_fsdp)


FAULTS = {
    "checking the request": (migration, "successor", 0),
    "allocating the new state": (transfer, "allocate", 2),
    "converting the state, reading": (transfer.Transfer, "_read", 0),
    "converting the state, writing": (transfer.Transfer, "_write", 0),
    "converting the state, late": (transfer.Transfer, "_finish", 0),
    "choosing the rate": (migration, "choose_rates", 0),
}


def failing_as_masters_move():
    real = handover.move_masters

    def fail(old, new):
        real(old, new)
        raise torch.OutOfMemoryError("no room")

    return mock.patch.object(handover, "move_masters", fail)


def fault_in_each_phase(sharded):
    gc.freeze()
    faults = {phase: functools.partial(failing, *fault) for phase, fault in FAULTS.items()}
    faults |= {"moving the master weights": failing_as_masters_move} if sharded else {}

    def start():
        model = Net(torch.bfloat16 if sharded else torch.float32)
        optimizer = shard_in_place(build(model, "adamw")) if sharded else build(model, "adamw")
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        train(model, optimizer, range(3), scheduler, split=sharded)
        return model, optimizer, scheduler

    (model, optimizer, scheduler), (twin, untouched, other_scheduler) = start(), start()
    for step, (rank, (phase, fault)) in enumerate(itertools.product((0, 1), faults.items()), 3):
        with (
            fault() if dist.get_rank() == rank else contextlib.nullcontext(),
            pytest.raises(MigrationError) as caught,
        ):
            migrate(optimizer, "adafactor", process_group=dist.group.WORLD)
        reason = f"on rank {rank}, while {phase.partition(',')[0]}: OutOfMemoryError: no room"
        assert caught.value.report.status == "aborted" and reason in caught.value.report.reason
        train(model, optimizer, [step], scheduler, split=sharded)
        train(twin, untouched, [step], other_scheduler, split=sharded)
        assert_same((model.state_dict(), frozen(optimizer)), (twin.state_dict(), frozen(untouched)))
    if dist.get_rank() == 1:
        next(state for state in optimizer.state.values() if state)["exp_avg_sq"].fill_(torch.inf)
    with pytest.raises(MigrationError, match=r"on rank 1, while converting the state: .* not finite"):
        migrate(optimizer, "lion", process_group=dist.group.WORLD)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_fault_on_one_rank_in_any_phase_leaves_every_rank_as_it_was(ranks, sharded):
    ranks(2).run(fault_in_each_phase, sharded)
