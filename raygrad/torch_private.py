"""Every private name of torch that raygrad uses. tests/test_torch_private.py fails when one moves."""

import torch
from torch.optim._muon import muon

functional_muon = muon
foreach_add_ = torch._foreach_add_
foreach_lerp = torch._foreach_lerp
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_neg = torch._foreach_neg
foreach_sign_ = torch._foreach_sign_


def inherit_hooks(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Share the registries, so that the hooks fire on `new` and the handles that users hold still remove them."""
    for event in ("step", "state_dict", "load_state_dict"):
        for name in (f"_optimizer_{event}_pre_hooks", f"_optimizer_{event}_post_hooks"):
            setattr(new, name, getattr(old, name))


def inner_schedulers(scheduler: object) -> list:
    """The schedulers inside a SequentialLR or a ChainedScheduler, live or as the state dict of one."""
    return (scheduler if isinstance(scheduler, dict) else vars(scheduler)).get("_schedulers", [])


SCHEDULER_LAST_RATES = "_last_lr"
