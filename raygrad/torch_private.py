"""torch's private names, less the checker's. tests/test_torch_private.py fails when one moves."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim._muon import muon

# Under these names torch.compile, activation checkpointing and FSDP hold the module that they wrap.
WRAPPED_MODULES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

functional_muon = muon
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp = torch._foreach_lerp
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_neg = torch._foreach_neg
foreach_sign_ = torch._foreach_sign_
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_


def inherit_hooks(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Share the registries, so that the hooks fire on `new` and the handles that users hold still remove them."""
    for event in ("step", "state_dict", "load_state_dict"):
        for name in (f"_optimizer_{event}_pre_hooks", f"_optimizer_{event}_post_hooks"):
            setattr(new, name, getattr(old, name))


def inner_schedulers(scheduler: object) -> list:
    """The schedulers inside a SequentialLR or a ChainedScheduler, live or as the state dict of one."""
    return (scheduler if isinstance(scheduler, dict) else vars(scheduler)).get("_schedulers", [])


# Tells a nested backward pass, as in reentrant activation checkpointing, from the one around it.
backward_pass_id = torch._C._current_graph_task_id


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.disable` without a wrapper's cost at each call. It does not cover Python functions called."""
    from torch._dynamo.decorators import skip  # a slow import

    return skip(function)  # type: ignore[return-value]


def after_this_backward_pass(function: Callable[[], None]) -> None:
    """From an autograd hook. Functions run in the order in which they were queued."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each change in place."""
    return tensor._version


def is_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def gathered_parameters(module: torch.nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """For each parameter that FSDP2 has gathered at least once: the sharded one, and the one that autograd sees."""
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])  # one in torch 2.11
    for group in groups:
        for parameter in group.fsdp_params:
            if hasattr(parameter, "_unsharded_param"):
                yield parameter.sharded_param, parameter._unsharded_param


def is_fsdp_flattened(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False)


def hooks_of(optimizer: torch.optim.Optimizer, event: str) -> list:
    """`event` is step, state_dict or load_state_dict, with _pre or _post."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)  # type: ignore[attr-defined]


def tracked_for_schedulers(step: Any) -> Any:
    """For a `step` that calls `note_step` itself: schedulers then need not wrap it, whenever they are attached."""
    step._wrapped_by_lr_sched = True
    return step


def note_step(optimizer: torch.optim.Optimizer) -> None:
    optimizer._opt_called = True  # type: ignore[attr-defined]


def loss_scale(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """On the device, so that reading it does not wait."""
    return scaler._get_scale_async()


def scaler_findings(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> dict:
    """The live dict of overflow flags by device that `scaler.update` reads. It is empty until `unscale_` is called."""
    return scaler._found_inf_per_device(optimizer)


def drop_reducer(ddp: torch.nn.parallel.DistributedDataParallel) -> None:
    """Free the buckets and hooks of a DDP module that is kept only for `forward_without_reducer`."""
    ddp._remove_autograd_hooks()
    ddp.reducer = ddp.logger = None  # type: ignore[assignment]


def forward_without_reducer(ddp: torch.nn.parallel.DistributedDataParallel, args: tuple, kwargs: dict) -> object:
    """Buffers are broadcast when DDP would, and torch.compile still cuts its graph at DDP's buckets."""
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()
    output = ddp._run_ddp_forward(*args, **kwargs)
    ddp.require_forward_param_sync = torch.is_grad_enabled() and ddp.require_backward_grad_sync
    return output


def parameters_of_reducer(ddp: torch.nn.parallel.DistributedDataParallel) -> list[torch.Tensor]:
    """Those that required gradients when it was built. Briefly takes as much memory as their gradients."""
    return [parameter for bucket in ddp.reducer._get_zeros_like_grad_buckets() for parameter in bucket.parameters()]


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def skip_batches(iterator: Any, most: int) -> int:
    """Pass over batches of a map-style DataLoader unread, and return how many. Those in the works still come first."""
    if not isinstance(iterator, torch.utils.data.dataloader._BaseDataLoaderIter):
        return 0
    if isinstance(iterator._dataset, torch.utils.data.IterableDataset):
        return 0
    in_the_works = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
    return sum(1 for _ in zip(range(most - in_the_works), iterator._sampler_iter, strict=False))


def is_joined(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether it has been put under `join()`."""
    return bool(ddp._join_config.enable)


def takes_bucket_hook(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    """DDP takes only one comm hook, and the reducer of compiled autograd has no buckets."""
    return not (ddp._get_ddp_logging_data().get("comm_hook") or ddp._use_python_reducer)
