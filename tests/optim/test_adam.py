"""DistributedAdam and DistributedAdamW against torch's, which is fed the mean gradient."""

import copy
import inspect
import json
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from raygrad import AdamState, CollectiveError, ConfigurationError, DistributedAdam, DistributedAdamW
from tests.optim.support import (
    assert_same,
    make_parameters,
    parameters_of,
    rank_and_size,
    run_on,
    set_mean_gradients,
    set_own_gradients,
    small_buckets,
    step_alone,
    step_both,
)

PAIRS = {"adam": (DistributedAdam, torch.optim.Adam), "adamw": (DistributedAdamW, torch.optim.AdamW)}


def pair(kind="adamw", make=make_parameters, extra=None, **options):
    ours, reference = PAIRS[kind]
    return ours(make(), **options, **(extra or {})), reference(make(), **options)


@pytest.mark.parametrize("kind", PAIRS)
def test_the_arguments_and_defaults_are_torchs(kind):
    ours, theirs = (inspect.signature(each).parameters for each in PAIRS[kind])
    described = [[(p.name, p.default, p.kind) for p in each.values()] for each in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]
    assert pair(kind)[0].defaults == pair(kind)[1].defaults


def matches_torch(kind, transport):
    for options in (
        {},
        {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1},
        {"lr": torch.tensor(0.05), "amsgrad": True, "maximize": True, "weight_decay": 0.1},
    ):
        for limit in (None, 0.5, 1e3):
            with small_buckets(transport):
                ours, reference = pair(kind, extra={"max_grad_norm": limit}, **options)
                step_both(ours, reference, range(4), max_grad_norm=limit)
            assert_same(ours, reference)
            norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters_of(reference)])
            assert (
                ours.clipped_norm is None
                if limit is None
                else float(ours.clipped_norm) == pytest.approx(float(norm), 1e-5)
            )
    return [parameter.tolist() for parameter in parameters_of(ours)]


@pytest.mark.parametrize("kind", PAIRS)
@pytest.mark.parametrize(
    ("world_size", "transport"), [(0, "paired"), (1, "paired"), (2, "paired"), (3, "paired"), (3, "collective")]
)
def test_it_matches_torch_and_all_ranks_hold_the_same_weights(ranks, world_size, transport, kind):
    first, *others = run_on(ranks, world_size, matches_torch, kind, transport)
    assert all(weights == first for weights in others)


def any_case(kind, groups, absent, transport, bucket_bytes, limit):
    def make():
        members = [member for _, group in groups for member in group]
        parameters = make_parameters([shape for shape, _, _ in members], [dtype for _, dtype, _ in members])
        remaining = iter(
            each.requires_grad_(not frozen) for each, (*_, frozen) in zip(parameters, members, strict=True)
        )
        return [options | {"params": [next(remaining) for _ in group]} for options, group in groups]

    with small_buckets(transport, bucket_bytes):
        ours, reference = pair(kind, make, {"max_grad_norm": limit}, eps=1e-3)
        step_both(ours, reference, range(3), lambda *use: use not in absent, limit)
    assert_same(ours, reference)


MEMBERS = st.tuples(
    st.lists(st.integers(0, 9), max_size=3).map(tuple),
    st.sampled_from([torch.float32, torch.float32, torch.float64, torch.complex64]),
    st.sampled_from([False, False, False, True]),
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.sampled_from([0.0, 0.1]),
        "weight_decay": st.just(0.2),
        "betas": st.just((0.0, 0.5)),
        "amsgrad": st.booleans(),
        "maximize": st.booleans(),
    },
)


@settings(max_examples=120)
@given(
    world_size=st.sampled_from([0, 2, 3]),
    kind=st.sampled_from(list(PAIRS)),
    groups=st.lists(st.tuples(OPTIONS, st.lists(MEMBERS, max_size=4)), min_size=1, max_size=3),
    absent=st.sets(st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(0, 2)), max_size=25),
    transport=st.sampled_from(["paired", "collective"]),
    bucket_bytes=st.sampled_from([1, 200, 10**6]),
    limit=st.sampled_from([None, 0.3]),
)
def test_any_shapes_groups_and_unused_parameters(ranks, world_size, **case):
    run_on(ranks, world_size, any_case, **case)


def unused():
    ours, reference = pair(weight_decay=0.5)
    before = parameters_of(ours)[0].clone()
    step_both(ours, reference, range(3), lambda index, step, rank: index > 0 and (index != 5 or rank == step == 1))
    assert_same(ours, reference)
    assert torch.equal(parameters_of(ours)[0], before)
    assert ours.adam_state.step.tolist() == [0, 3, 3, 3, 3, 1, 3]


def test_a_parameter_that_no_rank_used_is_untouched_and_one_that_some_used_is_averaged(ranks):
    ranks(3).run(unused)


def growing():
    ours, reference = pair(make=lambda: make_parameters()[:4], lr=0.1)
    for optimizer in (ours, reference):
        parameters_of(optimizer)[0].requires_grad_(False)
    step_both(ours, reference, range(2))
    frozen_size = len(ours.adam_state.m)
    for optimizer in (ours, reference):
        optimizer.add_param_group({"params": make_parameters()[4:], "lr": 0.3})
    step_both(ours, reference, range(2, 4))
    for optimizer in (ours, reference):
        parameters_of(optimizer)[0].requires_grad_(True)
        parameters_of(optimizer)[1].requires_grad_(False)
    step_both(ours, reference, range(4, 6))
    assert_same(ours, reference)
    return frozen_size


@pytest.mark.parametrize("world_size", [0, 2])
def test_groups_can_be_added_and_parameters_frozen_and_unfrozen(ranks, world_size):
    assert sum(run_on(ranks, world_size, growing)) == 5 + 1 + 24


SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    lambda o: lr_scheduler.StepLR(o, 2),
    lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
    lambda o: lr_scheduler.PolynomialLR(o),
    lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
    lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [2]),
    lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.5)]),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
]


def scheduled():
    import warnings

    for make in SCHEDULERS:
        ours, reference = pair(lr=0.1)
        schedulers = make(ours), make(reference)
        for step in range(5):
            step_both(ours, reference, [step])
            for scheduler in schedulers:
                with warnings.catch_warnings(action="error"):
                    scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        assert_same(ours, reference)


def test_every_scheduler_drives_it_without_a_warning(ranks):
    ranks(2).run(scheduled)


def test_closures_and_hooks_run_once_and_in_torchs_order():
    logs = []
    for optimizer in pair():
        log = []
        optimizer.register_step_pre_hook(lambda *_, log=log: log.append("before"))
        optimizer.register_step_post_hook(lambda *_, log=log: log.append("after"))
        optimizer.register_state_dict_pre_hook(lambda _, log=log: log.append("saving"))
        optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"mine": 1})
        optimizer.register_load_state_dict_pre_hook(lambda _, saved, log=log: log.append(saved.pop("mine")))
        optimizer.register_load_state_dict_post_hook(lambda _, log=log: log.append("loaded"))

        def closure(optimizer=optimizer, log=log):
            log.append(torch.is_grad_enabled())
            parameters_of(optimizer)[0].sum().backward()
            return 7

        with torch.no_grad():
            log.append(optimizer.step(closure))
        optimizer.load_state_dict(optimizer.state_dict())
        logs.append(log)
    assert logs[0] == logs[1] == ["before", True, "after", 7, "saving", 1, "loaded"]


def awkward_memory(transport):
    def make():
        parameters = make_parameters([(4, 3, 2, 5), (6, 7), (20,), (3, 3)])
        parameters[0].data = parameters[0].data.contiguous(memory_format=torch.channels_last)
        parameters[1].data = parameters[1].data.t()
        parameters[2].data = parameters[2].data[::2]
        return parameters

    with small_buckets(transport):
        ours, reference = pair(make=make, lr=0.1)
        step_both(ours, reference, range(2))
        for optimizer in (ours, reference):
            parameters_of(optimizer)[1].data.mul_(2)
            parameters_of(optimizer)[3].data = torch.ones(3, 3)
        if rank_and_size()[0] == 0:
            parameters_of(ours)[0].data = parameters_of(ours)[0].data.clone()
        step_both(ours, reference, range(2, 4))
    assert_same(ours, reference)
    assert [each.stride() for each in parameters_of(ours)] == [each.stride() for each in parameters_of(reference)]


@pytest.mark.parametrize(("world_size", "transport"), [(0, "paired"), (2, "paired"), (2, "collective")])
def test_parameters_may_be_strided_edited_or_moved(ranks, world_size, transport):
    run_on(ranks, world_size, awkward_memory, transport)


def half_precision(dtype, transport):
    dtypes = [dtype, torch.float32, dtype, dtype]
    parameters = make_parameters([(40, 5), (7,), (), (33,)], dtypes)
    masters = [torch.nn.Parameter(parameter.detach().float().clone()) for parameter in parameters]
    with small_buckets(transport):
        ours, reference = DistributedAdamW(parameters, lr=1e-4, eps=1.0), torch.optim.AdamW(masters, lr=1e-4, eps=1.0)
        for step in range(12):
            if step == 6:  # leaves no trace in the parameter's version counter
                parameters[0].data[3] = masters[0].data[3] = 0.25
            set_own_gradients(parameters, step)
            set_mean_gradients(masters, step, drawn_for=parameters)
            ours.step()
            reference.step()
    saved = ours.state_dict()["raygrad"]["masters"]
    assert list(saved) == [0, 2, 3]
    for index, master in saved.items():
        # Collectives sum in the gradients' own precision, as DDP does.
        torch.testing.assert_close(
            master, masters[index].data, rtol=0, atol=3e-6 if transport == "collective" else 1e-6
        )
        assert torch.equal(parameters[index], master.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("world_size", "transport"), [(0, "paired"), (3, "paired"), (2, "collective")])
def test_half_precision_follows_a_float32_master_that_notices_edits(ranks, world_size, transport, dtype):
    run_on(ranks, world_size, half_precision, dtype, transport)


def narrow_gradients(transport):
    with small_buckets(transport):
        ours, reference = pair(extra={"gradient_dtype": torch.bfloat16}, eps=1.0)
        step_both(ours, reference, range(3))
    assert_same(ours, reference, rtol=2e-2, atol=3e-3)
    with pytest.raises(AssertionError):
        assert_same(ours, reference)


@pytest.mark.parametrize("transport", ["paired", "collective"])
def test_gradients_can_travel_as_bfloat16(ranks, transport):
    ranks(3).run(narrow_gradients, transport)


def state_bytes(dtype):
    parameters = make_parameters([(5003, 64), (64,), (64, 65), (3,)], dtype)
    optimizer = DistributedAdam(parameters)
    step_alone(optimizer, [0])
    state, addresses = optimizer.adam_state, [optimizer.adam_state.m.data_ptr(), optimizer.adam_state.v.data_ptr()]
    step_alone(optimizer, [1])
    assert optimizer.adam_state is state
    assert [state.m.data_ptr(), state.v.data_ptr()] == addresses
    tensors = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    tensors += [piece.master for piece in optimizer.pieces if piece.master is not None]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(storages.values()) / sum(parameter.numel() for parameter in parameters)


@pytest.mark.parametrize(("dtype", "whole"), [(torch.float32, 8), (torch.bfloat16, 12)])
def test_each_rank_holds_its_share_of_the_state_even_beside_one_large_embedding(ranks, dtype, whole):
    assert ranks(3).run(state_bytes, dtype) == pytest.approx([whole / 3] * 3, rel=0.005)


def test_state_that_is_cleared_or_replaced_by_hand_is_heeded():
    ours, reference = pair(lr=0.1)
    step_both(ours, reference, range(2))
    for optimizer in (ours, reference):
        first, second, *_ = parameters_of(optimizer)
        del optimizer.state[first]
        optimizer.state[second]["exp_avg"] = torch.ones(5)
    step_both(ours, reference, range(2, 4))
    assert_same(ours, reference)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_goes_on_alike_and_apart(clone):
    original = DistributedAdamW(make_parameters(dtype=torch.bfloat16), lr=0.01, max_grad_norm=1.0)
    step_alone(original, range(2))
    twin = clone(original)
    step_alone(original, range(2, 4))
    step_alone(twin, range(2, 4))
    assert_same(twin, original, rtol=0, atol=0)


def test_a_step_invalidates_a_graph_that_holds_the_old_weights():
    weight = torch.ones(3, requires_grad=True)
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    DistributedAdam([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def on_a_subgroup():
    group = dist.new_group([0, 2])
    parameters = make_parameters([(9,)])
    optimizer = DistributedAdam(parameters, process_group=group)
    parameters[0].grad = torch.full((9,), float(dist.get_rank()))
    if dist.get_rank() == 1:
        with pytest.raises(ConfigurationError, match="not a member"):
            optimizer.step()
    else:
        optimizer.step()
        torch.testing.assert_close(optimizer.state_dict()["state"][0]["exp_avg"], torch.full((9,), 0.1))


def test_a_process_group_limits_who_takes_part(ranks):
    ranks(3).run(on_a_subgroup)


def refusals():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    table = torch.nn.Embedding(4, 2, sparse=True)
    optimizer = DistributedAdam(table.named_parameters(prefix="table"))
    if dist.get_rank() == 1:
        table(torch.tensor([1])).sum().backward()
    with pytest.raises(ConfigurationError, match=r"'table\.weight' has a sparse gradient"):
        optimizer.step()
    with pytest.raises(ConfigurationError, match="'weight' is already sharded, by FSDP"):
        DistributedAdam(fully_shard(torch.nn.Linear(2, 2)).named_parameters())
    with pytest.raises(CollectiveError, match="optimizers differ"):
        step_alone(DistributedAdam(make_parameters([(3 + dist.get_rank(),)])), [0])


def test_what_it_cannot_do_is_refused_by_name_on_every_rank(ranks):
    ranks(2).run(refusals)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "learning rate"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"gradient_dtype": torch.float16}, "gradient_dtype"),
        ({"differentiable": True}, "differentiable"),
    ],
)
def test_bad_arguments_fail_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        DistributedAdam(make_parameters(), **options)


def test_changes_that_would_scramble_the_state_are_refused():
    optimizer = DistributedAdam(parameters := make_parameters())
    step_alone(optimizer, [0])
    parameters[0].data = parameters[0].data.double()
    with pytest.raises(ConfigurationError, match="dtype or size of parameter 0 of group 0"):
        optimizer.step()
    optimizer.param_groups[0]["params"].pop(0)
    with pytest.raises(ConfigurationError, match="removed, replaced or reordered"):
        optimizer.step()
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(ConfigurationError, match="listed twice"):
        DistributedAdam(parameters * 2)


def test_a_new_adam_state_is_zero_and_converts_to_json():
    assert json.loads(AdamState.new(2).to_json()) == {"m": [0, 0], "v": [0, 0], "step": [0]}


def test_it_needs_neither_ray_nor_lightning():
    program = """
import sys, raygrad
raygrad.AdamState
assert not {"torch", "ray", "lightning"} & set(sys.modules)
import torch
weight = torch.ones(3, requires_grad=True)
weight.sum().backward()
raygrad.DistributedAdam([weight], max_grad_norm=1.0).step()
assert not {"ray", "lightning", "pytorch_lightning"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_weights_that_move_within_their_device_keep_their_moments_where_they_are():
    ours, reference = pair()
    step_both(ours, reference, [0])
    moments = ours.adam_state.m
    for parameter in parameters_of(ours):
        parameter.data = parameter.data.clone()
    step_both(ours, reference, [1, 2])
    assert ours.adam_state.m is moments
    assert_same(ours, reference)
