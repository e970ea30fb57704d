"""The order of the exchange's calls, and the cases in which ranks could fall out of step."""

import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from raygrad import CollectiveError, ConfigurationError, DistributedAdamW
from raygrad.optim import paired
from raygrad.optim.peers import Peers
from tests.optim.support import assert_same, make_parameters, small_buckets, step_alone


def logged(events, owner, name):
    method = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: events.append(name) or method(*args))


def order_of_calls():
    events, optimizer = [], DistributedAdamW(parameters := make_parameters([(150,)] * 2), average_gradients=True)
    with small_buckets():
        optimizer.before_backward()
        with logged(events, paired.Reduction, "__init__"), logged(events, Peers, "maximum"):
            parameters[dist.get_rank()].sum().backward()
            optimizer.after_backward()
        send, wait = (logged(events, paired.Gathering, name) for name in ("send", "wait"))
        with logged(events, DistributedAdamW, "_update"), send, wait:
            optimizer.step()
    return events


def test_all_buckets_start_before_the_host_waits_and_gathers_overlap_updates(ranks):
    expected = ["__init__", "__init__", "maximum", "_update", "send", "_update", "send", "wait", "wait"]
    assert ranks(2).run(order_of_calls) == [expected] * 2


def overflow_outside_ddp():
    model, extra, scaler = torch.nn.Linear(1, 1), torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu", 8.0)
    wrapped, optimizer = DistributedDataParallel(model), DistributedAdamW([*model.parameters(), extra])
    scaler.scale(wrapped(torch.ones(1)).sum() + extra.sum() * (torch.inf if dist.get_rank() else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale(), extra.tolist()


def test_an_overflow_in_a_parameter_that_ddp_does_not_reduce_is_agreed(ranks):
    assert ranks(2).run(overflow_outside_ddp) == [(4, [1, 1])] * 2


def unscaled_with_no_gradient():
    weight, scaler = torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu", 8.0)
    optimizer, loss = DistributedAdamW([weight], betas=(0.0, 0.5)), scaler.scale(weight.sum())
    if dist.get_rank():
        loss.backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    return optimizer.adam_state.m.tolist()


def test_a_rank_with_no_gradient_knows_that_the_others_unscaled(ranks):
    assert ranks(2).run(unscaled_with_no_gradient) == [[0.5]] * 2


def disagreements():
    with pytest.raises(ConfigurationError, match="'own' differs between the ranks"):
        step_alone(DistributedAdamW([("own", torch.full((2,), 1.0 + dist.get_rank(), requires_grad=True))]), [0])
    step_alone(optimizer := DistributedAdamW(make_parameters()), [0])
    with pytest.warns(UserWarning, match="only this rank's shard"):
        pickle.dumps(optimizer)
    if dist.get_rank():
        optimizer.add_param_group({"params": make_parameters([(2,)])})
    with pytest.raises(CollectiveError, match="optimizers differ"):
        step_alone(optimizer, [1])


def test_ranks_that_disagree_get_an_error(ranks):
    ranks(2).run(disagreements)


def test_parameters_may_lie_side_by_side_in_memory_but_not_overlap():
    memory = torch.zeros(4, 3)
    DistributedAdamW([torch.nn.Parameter(half) for half in memory.chunk(2)])
    with pytest.raises(ConfigurationError, match="'a' shares memory with 'b'"):
        DistributedAdamW([("a", torch.nn.Parameter(memory)), ("b", torch.nn.Parameter(memory.t()))])


def test_saving_and_loading_change_nothing_even_in_inference_mode_with_other_weights_swapped_in():
    saver, other = (DistributedAdamW(make_parameters(dtype=torch.bfloat16)) for _ in range(2))
    step_alone(saver, [0]), step_alone(other, [0])
    weight = saver.param_groups[0]["params"][0].data
    weight.neg_()
    with torch.inference_mode():
        saver.load_state_dict(saver.state_dict())
    weight.neg_()
    step_alone(saver, [1]), step_alone(other, [1])
    assert_same(saver, other, rtol=0, atol=0)
    torch.testing.assert_close(*([piece.master for piece in each.pieces] for each in (saver, other)), rtol=0, atol=0)
