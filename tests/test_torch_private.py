import torch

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


def test_inner_schedulers_and_last_rates_are_found():
    inner = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5), 3)
    chain = torch.optim.lr_scheduler.ChainedScheduler([inner])
    assert torch_private.inner_schedulers(chain) == [inner]
    assert torch_private.inner_schedulers(chain.state_dict()) == [inner.state_dict()]
    assert vars(chain)[torch_private.SCHEDULER_LAST_RATES] == [0.5]
