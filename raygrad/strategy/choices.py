"""What ShardedStrategy may change in a Trainer without changing its results."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from raygrad.errors import ConfigurationError
from raygrad.optim import shardable
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.torch_private import hooks_of, ignored_by_ddp

_CALLBACK_HOOKS = ("on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
_MODULE_HOOKS = (
    *_CALLBACK_HOOKS,
    "backward",
    "clip_gradients",
    "configure_gradient_clipping",
    "optimizer_step",
    "optimizer_zero_grad",
)
_PRECISION_HOOKS = (
    "backward",
    "post_backward",
    "optimizer_step",
    "clip_gradients",
    "clip_grad_by_norm",
    "clip_grad_by_value",
)


def why_unsharded(optimizer: Optimizer, module: torch.nn.Module) -> str | None:
    """None if it can be sharded. Raises for one that could not run unsharded either."""
    held = set(shardable.parameters_in(optimizer.param_groups))
    is_sharded = isinstance(optimizer, ShardedOptimizer)
    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.sparse:
            if layer.weight not in held or not layer.weight.requires_grad:
                continue
            if is_sharded or isinstance(optimizer, torch.optim.Adam):
                raise ConfigurationError(
                    f"{type(optimizer).__name__} cannot take the sparse gradients of '{name}.weight'. Build that layer "
                    "with sparse=False, or give it to an optimizer of its own, such as torch.optim.SparseAdam."
                )
            return f"'{name}.weight' has sparse gradients"
    if is_sharded:
        return None
    if not shardable.knows(type(optimizer)):
        return "raygrad does not know this class (see raygrad.optim.shardable.register)"
    ignored = ignored_by_ddp(module)
    if name := next((name for name, each in module.named_parameters() if name in ignored and each in held), ""):
        return f"DDP is told to ignore {name!r}, so it may differ between ranks"
    reason = shardable.obstacle(optimizer.param_groups)
    return reason and reason.partition(". ")[0]


def why_all_reduce(trainer: Any, optimizers: list[Optimizer], has_comm_hook: bool) -> str | None:
    """None if nothing but the optimizer needs the averaged gradient."""
    return next(_needs_for_all_reduce(trainer, optimizers, has_comm_hook), None)


def _needs_for_all_reduce(trainer: Any, optimizers: list[Optimizer], has_comm_hook: bool) -> Iterator[str]:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        yield "optimization is manual"
    if has_comm_hook:
        yield "a ddp_comm_hook is set"
    yield from gradient_hooks(trainer)
    held = {each for optimizer in optimizers for each in shardable.parameters_in(optimizer.param_groups)}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter not in held:
            yield f"{name!r} requires a gradient but is in no optimizer"
    for optimizer in optimizers:
        if not isinstance(optimizer, ShardedOptimizer):
            yield f"{type(optimizer).__name__} is not sharded"
        elif optimizer.world_size != trainer.world_size:
            yield "the optimizer is sharded over only some of the ranks"
        elif any(
            _package(hook) != "raygrad" for hook in hooks_of(optimizer, "step_pre") + hooks_of(optimizer, "step_post")
        ):
            yield "the optimizer has step hooks"


def gradient_hooks(trainer: Any) -> Iterator[str]:
    """The overridden hooks that may read or edit `.grad` after backward."""
    owners = [(trainer.lightning_module, _MODULE_HOOKS), (trainer.precision_plugin, _PRECISION_HOOKS)]
    for owner, hooks in [*owners, *((callback, _CALLBACK_HOOKS) for callback in trainer.callbacks)]:
        for hook in hooks:
            if _is_foreign(owner, hook) and not _is_vouched_for(owner, hook):
                yield f"{type(owner).__name__} overrides {hook}"


def _is_vouched_for(owner: object, hook: str) -> bool:
    """A class's `leaves_gradients_alone` does not speak for a hook that a user's subclass overrides."""
    if _package(getattr(owner, hook)) != "raygrad":
        for names in map(vars, (owner, *type(owner).__mro__)):
            if "leaves_gradients_alone" in names:
                break
            if hook in names:
                return False
    return getattr(owner, "leaves_gradients_alone", False)


def _is_foreign(owner: object, hook: str) -> bool:
    return _package(getattr(owner, hook)) not in ("lightning", "lightning_fabric", "pytorch_lightning")


def _package(function: object) -> str:
    function = getattr(function, "func", function)  # a partial
    return (getattr(function, "__module__", None) or "").partition(".")[0]
