import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

from raygrad import torch_private


def test_hooks_follow_to_a_successor_and_their_handles_still_work():
    weight = torch.zeros(1, requires_grad=True)
    old, new, calls = torch.optim.SGD([weight]), torch.optim.Adam([weight]), []
    handle = old.register_step_post_hook(lambda optimizer, *_: calls.append(optimizer))
    torch_private.inherit_hooks(old, new)
    new.step()
    handle.remove()
    new.step()
    assert calls == [new]


def test_inner_schedulers_are_found():
    inner = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5), 3)
    chain = torch.optim.lr_scheduler.ChainedScheduler([inner])
    assert torch_private.inner_schedulers(chain) == [inner]
    assert torch_private.inner_schedulers(chain.state_dict()) == [inner.state_dict()]


def test_an_optimizer_can_step_without_its_hooks_which_are_found():
    weight = torch.zeros(1, requires_grad=True)
    weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight], lr=1.0)
    optimizer.register_step_pre_hook(hook := lambda *_: 1 / 0)
    torch_private.step_without_hooks(optimizer)
    assert weight.item() == -1
    events = [f"{event}_{when}" for event in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")]
    assert [torch_private.hooks_of(optimizer, event) for event in events] == [[hook], [], [], [], [], []]


def test_a_scaler_hands_itself_to_a_step_and_heeds_the_findings_that_it_leaves():
    class Overflowed(torch.optim.SGD):
        _step_supports_amp_scaling = True

        def step(self, grad_scaler):
            assert torch_private.loss_scale(grad_scaler).item() == 8
            torch_private.scaler_findings(grad_scaler, self)["cpu"] = torch.ones(())

    weight, scaler = torch.zeros((), requires_grad=True), torch.amp.GradScaler("cpu", 8.0)
    scaler.scale(weight).backward()
    with pytest.warns(FutureWarning, match="GradScaler is going to stop passing itself"):
        scaler.step(Overflowed([weight]))
    scaler.update()
    assert scaler.get_scale() == 4


def ddp_without_its_reducer():
    rank = torch.distributed.get_rank()
    model = torch.nn.BatchNorm1d(1, momentum=0.0)
    model.weight.requires_grad_(False)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    assert torch_private.parameters_of_reducer(ddp) == [model.bias]
    torch_private.drop_reducer(ddp)
    model.running_mean += rank
    (torch_private.forward_without_reducer(ddp, (torch.ones(2, 1),), {}).sum() * rank).backward()
    return model.running_mean.item(), model.bias.grad.item()


def test_ddp_without_its_reducer_syncs_buffers_but_not_gradients(ranks):
    assert ranks(2).run(ddp_without_its_reducer) == [(0, 0), (0, 2)]


def test_the_marks_of_fsdp_and_ddp_are_found():
    from torch.distributed.fsdp import FlatParameter

    assert torch_private.is_fsdp_flattened(FlatParameter(torch.zeros(1)))
    model = torch.nn.Linear(1, 1)
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    assert torch_private.ignored_by_ddp(model) == {"bias"}


def test_a_function_can_be_queued_for_the_end_of_a_backward_pass():
    weight, seen = torch.ones(1, requires_grad=True), []

    def hook(_):
        seen.append(torch_private.backward_pass_id())
        torch_private.after_this_backward_pass(lambda: seen.append(weight.grad.item()))

    weight.register_hook(hook)
    (3 * weight).sum().backward()
    assert (seen[0] != torch_private.backward_pass_id(), seen[1]) == (True, 3)
    version = torch_private.version_of(weight.grad)
    assert torch_private.version_of(weight.grad.zero_()) > version


def test_the_wrappers_hold_their_module_under_known_names():
    wrappers = torch.compile(torch.nn.Linear(1, 1)), checkpoint_wrapper(torch.nn.Linear(1, 1))
    found = [name for wrapper in wrappers for name, _ in wrapper.named_children()]
    assert (*found, FSDP_WRAPPED_MODULE) == torch_private.WRAPPED_MODULES


def test_a_function_can_be_kept_from_the_compiler():
    seen = []

    @torch_private.never_compiled
    def note(x):
        seen.append(torch.compiler.is_dynamo_compiling())
        return x + 1

    assert torch.compile(lambda x: note(2 * x), backend="eager")(torch.ones(1)) == 3
    assert seen == [False]


def test_a_scalers_scale_and_stage_are_found():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight.sum()).backward()
    assert (torch_private.loss_scale(scaler), torch_private.is_unscaled(scaler, optimizer)) == (8, False)
    scaler.unscale_(optimizer)
    assert torch_private.is_unscaled(scaler, optimizer)


def comm_hook_before_and_after():
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    before = torch_private.takes_bucket_hook(ddp)
    ddp.register_comm_hook(None, allreduce_hook)
    return before, torch_private.takes_bucket_hook(ddp)


def test_a_comm_hook_is_noticed(ranks):
    assert ranks(2).run(comm_hook_before_and_after) == [(True, False)] * 2
