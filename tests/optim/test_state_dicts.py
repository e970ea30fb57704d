"""Checkpoints: torch's layout in both directions, any world size, and torch.distributed.checkpoint."""

import copy
import functools
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import raygrad
from raygrad import CollectiveError, ConfigurationError, DistributedAdamW
from raygrad.optim import state_dicts
from raygrad.optim.handover import shard_in_place
from tests.optim.support import (
    SHAPES,
    assert_same,
    make_parameters,
    parameters_of,
    rank_and_size,
    run_on,
    set_mean_gradients,
    small_buckets,
    step_alone,
    step_both,
)

KINDS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=0.05, amsgrad=True),
    "nadam": functools.partial(torch.optim.NAdam, lr=0.05),
    "sgd": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "adagrad": torch.optim.Adagrad,
    "adafactor": torch.optim.Adafactor,
    "muon": raygrad.Muon,
}


def plain(kind, dtype=torch.float32):
    # torch's Adafactor and Muon fail on an empty tensor.
    parameters = make_parameters(SHAPES[:-1] if kind in ("adafactor", "muon") else SHAPES, dtype)
    return KINDS[kind]([{"params": parameters[:2]}, {"params": parameters[2:], "lr": 0.02}])


def through_a_file(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def set_weights(optimizer, weights):
    for parameter, saved in zip(parameters_of(optimizer), weights, strict=True):
        parameter.data.copy_(saved)


def tolerances(kind):
    return {"rtol": 1e-3, "atol": 2e-3} if kind == "muon" else {}  # which orthogonalises in bfloat16


def interchange(kind):
    theirs = plain(kind)
    set_mean_gradients(parameters_of(theirs), 0, lambda index, *_: index != 1)
    theirs.step()
    saved = theirs.state_dict()
    untouched = copy.deepcopy(saved)
    with small_buckets(), mock.patch.object(state_dicts, "CHUNK", 50):
        ours, reference = shard_in_place(plain(kind)), plain(kind)
        ours.param_groups[0]["lr"] = 123.0
        for optimizer, state in ((ours, saved), (reference, copy.deepcopy(saved))):
            optimizer.load_state_dict(state)
        step_both(ours, reference, range(1, 3))
        torch.testing.assert_close(saved["state"], untouched["state"], rtol=0, atol=0)
        assert saved["param_groups"] == untouched["param_groups"]

        saved = through_a_file(ours.state_dict())
        assert saved.keys() == {"state", "param_groups"}
        (back := plain(kind)).load_state_dict(saved)
        set_weights(back, parameters_of(ours))
        step_both(ours, back, range(3, 5))
        assert_same(ours, back, **tolerances(kind))
        for step in range(3, 5):
            set_mean_gradients(parameters_of(reference), step)
            reference.step()
        assert_same(ours, reference, **tolerances(kind))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("world_size", [0, 3])
def test_state_dicts_interchange_with_torchs_and_the_callers_is_left_alone(ranks, world_size, kind):
    run_on(ranks, world_size, interchange, kind)


DTYPES = [torch.bfloat16, torch.float32, torch.float16, torch.float32, torch.float64, torch.bfloat16, torch.float32]


def mixed(kind, dtypes):
    optimizer = shard_in_place(plain(kind, dtypes))
    optimizer.max_grad_norm = 1.0
    return optimizer


def save_and_go_on(kind, dtypes, folder):
    """A parameter is unfrozen on the way, so the layout is not the one that a new optimizer would choose."""
    with small_buckets():
        optimizer = mixed(kind, dtypes)
        parameters_of(optimizer)[3].requires_grad_(False)
        step_alone(optimizer, [0])
        parameters_of(optimizer)[3].requires_grad_(True)
        step_alone(optimizer, [1], lambda index, *_: index != 4)
        weights = [parameter.detach().clone() for parameter in parameters_of(optimizer)]
        saved = through_a_file(optimizer.state_dict())
        dcp.save({"optimizer": optimizer.sharded_state_dict()}, checkpoint_id=folder)
        step_alone(optimizer, range(2, 5))
    return weights, saved, parameters_of(optimizer)


def resume(kind, dtypes, weights, saved, folder):
    ends = []
    for load in (lambda optimizer: optimizer.load_state_dict(saved), lambda optimizer: optimizer.load_sharded(folder)):
        with small_buckets():
            load(optimizer := mixed(kind, dtypes))
            set_weights(optimizer, weights)
            again = optimizer.state_dict()
            for key in ("state", "raygrad"):
                torch.testing.assert_close(again[key], saved[key], rtol=0, atol=0)
            step_alone(optimizer, range(2, 5))
        ends.append(parameters_of(optimizer))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    return ends[0]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("kind", "dtypes"),
    [("adamw", DTYPES), ("adamw", torch.complex64), ("adafactor", DTYPES[:-1]), ("muon", DTYPES[:-1])],
)
def test_resuming_is_bit_exact_and_works_at_any_world_size(ranks, tmp_path, kind, dtypes):
    weights, saved, end = ranks(3).run(save_and_go_on, kind, dtypes, tmp_path)[0]
    torch.testing.assert_close(ranks(3).run(resume, kind, dtypes, weights, saved, tmp_path)[0], end, rtol=0, atol=0)
    for world_size in (0, 2):
        run_on(ranks, world_size, resume, kind, dtypes, weights, saved, tmp_path)


def write_shards(folder):
    optimizer = DistributedAdamW(make_parameters([(1000, 100), (7,)]))
    step_alone(optimizer, [0])
    dcp.async_save({"adam": optimizer.sharded_state_dict()}, checkpoint_id=folder).result()
    (fresh := DistributedAdamW(make_parameters([(1000, 100), (7,)]))).load_sharded(folder, key="adam")
    assert torch.equal(fresh.adam_state.v, optimizer.adam_state.v)


def test_each_rank_writes_its_own_shard(ranks, tmp_path):
    ranks(2).run(write_shards, tmp_path)
    sizes = [file.stat().st_size for file in tmp_path.glob("*.distcp")]
    assert sizes == pytest.approx([400_000] * 2, rel=0.05)


def through_torchs_helpers(folder):
    def build():
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1)  # fewer elements than ranks
        return model, DistributedAdamW(model.parameters())

    model, optimizer = build()
    step_alone(optimizer, range(2))
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
    model, fresh = build()
    dcp.load(template := get_optimizer_state_dict(model, fresh), checkpoint_id=folder)
    set_optimizer_state_dict(model, fresh, template)
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def test_torchs_state_dict_helpers_take_it(ranks, tmp_path):
    ranks(3).run(through_torchs_helpers, tmp_path)


def consolidated():
    ours, reference = shard_in_place(plain("adamw")), plain("adamw")
    step_both(ours, reference, [0])
    with mock.patch.object(state_dicts, "CHUNK", 50):
        ours.consolidate_state_dict(to=1)
    if dist.get_rank() == 1:
        assert_same(ours, reference)
    assert_same(ours, reference)
    ours.consolidate_state_dict()
    step_both(ours, reference, [1])
    assert_same(ours, reference)


def test_a_consolidated_state_dict_needs_one_rank_and_is_never_stale(ranks):
    ranks(3).run(consolidated)


def called_alone(caller):
    ours, reference = shard_in_place(plain("adamw")), plain("adamw")
    step_both(ours, reference, [0])
    if dist.get_rank() == caller:
        ours.timeout = 0.2
        with pytest.raises(CollectiveError, match=f"needs all 3 ranks.*for rank {'0, 1' if caller else '1, 2'}"):
            ours.state_dict()
        try:
            raise KeyError("the first fault")
        except KeyError as fault:
            with pytest.raises(CollectiveError, match="KeyError: 'the first fault'") as raised:
                ours.sharded_state_dict()
            assert raised.value.__cause__ is fault
        ours.timeout = 60
    step_both(ours, reference, [1])
    assert_same(ours, reference)


@pytest.mark.parametrize("caller", [0, 2])
def test_a_save_on_one_rank_ends_in_an_error_and_the_run_can_go_on(ranks, caller):
    ranks(3).run(called_alone, caller)


def snapshots():
    optimizer = mixed("adamw", DTYPES)
    step_alone(optimizer, [0])
    weights, snapshot = copy.deepcopy(parameters_of(optimizer)), optimizer.local_state_dict()
    ends = []
    for _ in range(2):
        step_alone(optimizer, range(1, 3))
        ends.append(copy.deepcopy(parameters_of(optimizer)))
        optimizer.load_local_state_dict(snapshot)
        set_weights(optimizer, weights)
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    with pytest.raises(ConfigurationError, match="fits no other"):
        optimizer.load_local_state_dict(snapshot | {"place": (1 - rank_and_size()[0], 2)})


def test_a_local_snapshot_can_be_restored_many_times(ranks):
    ranks(2).run(snapshots)


def stepped(optimizer):
    step_alone(optimizer, [0])
    return optimizer


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: plain("sgd"), "not one of AdamW"),
        (lambda: torch.optim.AdamW(make_parameters()), r"groups of sizes \[7\]"),
        (lambda: KINDS["adamw"]([{"params": make_parameters([(2,)] * n)} for n in (2, 5)]), r"has shape \[2\]"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused_and_changes_nothing(other, message):
    ours, reference = stepped(shard_in_place(plain("adamw"))), stepped(plain("adamw"))
    with pytest.raises(ConfigurationError, match=message):
        ours.load_state_dict(stepped(other()).state_dict())
    assert_same(ours, reference)


def test_a_state_dict_of_an_old_torch_loads():
    reference = stepped(plain("adamw"))
    saved = copy.deepcopy(reference.state_dict())
    for group in saved["param_groups"]:
        for key in ("maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"):
            del group[key]
    for state in saved["state"].values():
        state["step"] = 1
    (ours := shard_in_place(plain("adamw"))).load_state_dict(saved)
    set_weights(ours, parameters_of(reference))
    step_both(ours, reference, [1])
    assert_same(ours, reference)
