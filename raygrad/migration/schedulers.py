"""Carrying a learning-rate schedule on from the same place, at another scale."""

import copy
import gc
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import ConstantLR, LRScheduler

from raygrad.errors import ConfigurationError
from raygrad.migration.groups import CYCLE_KEYS
from raygrad.torch_private import inner_schedulers

# The names under which groups and schedulers keep absolute rates: initial_lr, base_lrs, eta_min, lr_min and the like.
_RATE = re.compile(r"(^|_)(lrs?|learning_rate|eta_min|eta_max)$|^lr_(min|max|init|start|end)$")

Groups = Sequence[Mapping[str, Any]]


def rescaled_rates(settings: Mapping[str, Any], factors: Sequence[float]) -> dict[str, Any]:
    """The rates among `settings`, each times its group's factor, or the first where it serves all groups."""
    rates: dict[str, Any] = {}
    for name, value in settings.items():
        if not _RATE.search(name):
            continue
        if _is_rate(value):
            rates[name] = value * factors[0]
        elif isinstance(value, list | tuple) and len(value) == len(factors) and all(map(_is_rate, value)):
            rates[name] = [rate * factor for rate, factor in zip(value, factors, strict=True)]
    return rates


def scheduler_changes(fields: Mapping[str, Any], factors: Sequence[float], groups: Groups) -> dict[str, Any]:
    """What changes in a scheduler's attributes, or in its state dict, for it to drive `groups`."""
    changes = rescaled_rates(fields, factors)
    if "min_lrs" in fields and "eps" in fields:  # ReduceLROnPlateau skips a cut smaller than eps
        changes["eps"] = fields["eps"] * factors[0]
    if fields.get("cycle_momentum"):
        changes |= {"cycle_momentum": CYCLE_KEYS[0] in groups[0], "use_beta1": "betas" in groups[0]}
    return changes


def with_inner(schedulers: Iterable[Any]) -> list[Any]:
    """The schedulers, or their state dicts, and all that are chained inside them, each once."""

    def walk(outer: Iterable[Any]) -> Iterator[Any]:
        for scheduler in outer:
            yield scheduler
            yield from walk(inner_schedulers(scheduler))

    return list({id(scheduler): scheduler for scheduler in walk(schedulers)}.values())


def schedulers_of(optimizer: torch.optim.Optimizer) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, and one that was left behind would drive the old one in silence."""
    classes = [LRScheduler]
    for known in classes:
        classes += known.__subclasses__()
    found = [each for each in gc.get_referrers(*classes) if type(each) in classes]
    return [scheduler for scheduler in found if getattr(scheduler, "optimizer", None) is optimizer]


def hand_over(schedulers: Sequence[Any], optimizer: torch.optim.Optimizer) -> None:
    for scheduler in with_inner(schedulers):
        scheduler.optimizer = optimizer
    if schedulers:
        # A scheduler that changes nothing marks the optimizer, or a first step would warn that `step` is overridden.
        added = [group for group in optimizer.param_groups if "initial_lr" not in group]
        ConstantLR(optimizer, factor=1.0, total_iters=0)
        for group in added:
            del group["initial_lr"]


def check_rescales(scheduler: Any, changes: Mapping[str, Any], old: Groups, new: Groups) -> None:
    """Rehearse the next step of a scheduler that is not torch's: it may hold a rate that the rescaling missed."""
    if type(scheduler).__module__.startswith("torch."):
        return
    before, after = _next_rates(scheduler, {}, old), _next_rates(scheduler, changes, new)
    for was, now, old_group, new_group in zip(before, after, old, new, strict=True):
        if not math.isclose(was * float(new_group["lr"]), now * float(old_group["lr"]), rel_tol=1e-4):
            raise ConfigurationError(
                f"{type(scheduler).__name__} would set a rate of {now:.3g} at its next step, whatever the rate at the "
                f"switch ({float(new_group['lr']):.3g}). Compute its rates from `base_lrs`, or keep them in attributes "
                f"whose names end in `_lr`, or keep the rate by giving lr={float(old[0]['lr'])}."
            )


def _next_rates(scheduler: Any, changes: Mapping[str, Any], groups: Groups) -> list[float]:
    toys: list[dict[str, Any]] = [
        {name: copy.copy(value) for name, value in group.items()} | {"params": []} for group in groups
    ]
    stand_in = torch.optim.Optimizer(toys, {})
    twin = copy.copy(scheduler)
    for name, value in (vars(scheduler) | dict(changes)).items():
        if isinstance(value, list | dict):
            value = stand_in.param_groups if value is scheduler.optimizer.param_groups else copy.copy(value)
        vars(twin)[name] = copy.copy(value) if isinstance(value, LRScheduler) else value
    for each in (twin, *(value for value in vars(twin).values() if isinstance(value, LRScheduler))):
        each.optimizer = stand_in
    with warnings.catch_warnings(action="ignore"):
        try:
            twin.step()
        except TypeError:  # it takes the step's number, or a metric
            twin.step(getattr(twin, "last_epoch", 0) + 1)
    return [float(group["lr"]) for group in stand_in.param_groups]


def _is_rate(value: Any) -> bool:
    return isinstance(value, int | float | torch.Tensor) and not isinstance(value, bool)
