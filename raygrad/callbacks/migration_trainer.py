"""What a migration must know of a Trainer, and change in it."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from raygrad.callbacks.either import is_a
from raygrad.errors import ConfigurationError
from raygrad.migration import schedulers
from raygrad.migration.order import MigrationOrder


def check_optimizer_index(trainer: Trainer, order: MigrationOrder) -> None:
    if order.optimizer >= (count := len(trainer.optimizers)):
        raise ConfigurationError(f"optimizer={order.optimizer} does not exist: the run has {count}, counted from 0.")


def check_clipping(trainer: Trainer, new: torch.optim.Optimizer) -> None:
    """Lightning would raise at the next step."""
    clips_itself = trainer.gradient_clip_val and getattr(trainer.strategy, "averages_in_grad", True)
    if clips_itself and new.defaults.get("fused") and is_a(trainer.precision_plugin, "MixedPrecision"):
        raise ConfigurationError("Lightning cannot clip for fused=True under mixed precision. Leave `fused` out.")


def configured_schedulers(trainer: Trainer, optimizer: torch.optim.Optimizer) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs if config.scheduler.optimizer is optimizer]


def schedulers_of(trainer: Trainer, optimizer: torch.optim.Optimizer) -> list[Any]:
    """Those that the module steps by itself too."""
    return configured_schedulers(trainer, optimizer) + schedulers.schedulers_of(optimizer)


def replace_optimizer(trainer: Trainer, old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Also where the module keeps it in an attribute, by itself or in a list, as manual optimization may."""
    if new is old:
        return
    module, before = trainer.lightning_module, list(trainer.optimizers)
    trainer.strategy.optimizers = [new if each is old else each for each in before]
    # Lightning has made new wrappers for all of them, and a step through an old wrapper would not be counted.
    wrappers = module.optimizers()
    rewrapped: dict[Any, Any] = dict(zip(before, wrappers if isinstance(wrappers, list) else [wrappers], strict=True))

    def current(value: Any) -> Any:
        if not isinstance(value, torch.optim.Optimizer):
            return value
        return new if value is old else rewrapped.get(getattr(value, "optimizer", None), value)

    for name, value in list(vars(module).items()):
        several = type(value) in (list, tuple) and value and isinstance(value[0], torch.optim.Optimizer)
        vars(module)[name] = type(value)(map(current, value)) if several else current(value)
    old.state.clear()
