"""Keeping the rates that are set past a migration's schedulers in the terms of the optimizer that now runs."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim.swa_utils import SWALR

from raygrad.callbacks.migration_trainer import configured_schedulers, schedulers_of
from raygrad.log import logger
from raygrad.migration.code_rates import CodeRates, rates_of


class RateKeeper:
    """For one optimizer and its successors. It is made once a checkpoint's state has been loaded."""

    def __init__(self, trainer: Trainer, optimizer: torch.optim.Optimizer, rates: CodeRates) -> None:
        self._trainer, self._rates = trainer, rates
        was_switched = any(factor != 1 for factor in rates.factors)
        self._schedulers = (schedulers_of if was_switched else configured_schedulers)(trainer, optimizer)
        self._has_warned = False

    def note_switch(self, optimizer: torch.optim.Optimizer, factors: Sequence[float], schedulers: list[Any]) -> None:
        self._rates.note_switch(factors, optimizer.param_groups)
        self._schedulers = schedulers

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """Before the rates are used: by a step, or by a migration."""
        for scheduler in configured_schedulers(self._trainer, optimizer):
            if scheduler not in self._schedulers:
                self._adopt(scheduler, optimizer.param_groups)
        groups, rates = optimizer.param_groups, rates_of(optimizer.param_groups)
        if rates == self._rates.last:
            return
        if any(_may_have_set(scheduler, rates) for scheduler in self._schedulers):
            self._rates.accept(groups)
        elif not self._rates.follow(groups) and not self._has_warned and self._trainer.is_global_zero:
            self._has_warned = True
            logger.warning(
                "Your code has set a rate of %.3g, and the step takes %.3g. It cannot be told whether that was meant "
                "for the optimizer that the code built: such rates must be multiplied by %.3g since the migration.",
                *(rates[0], self._rates.last[0], self._rates.factor(0)),
            )

    def _adopt(self, scheduler: Any, groups: list[dict[str, Any]]) -> None:
        """StochasticWeightAveraging builds its scheduler when its time comes, and again on a resume."""
        self._schedulers = [*self._schedulers, scheduler]
        if isinstance(scheduler, SWALR):
            for number, group in enumerate(groups):
                names = ["swa_lr", "initial_lr"] + ["lr"] * (not scheduler.anneal_epochs)
                group.update({name: group[name] * self._rates.factor(number) for name in names})
            self._rates.accept(groups)


def _may_have_set(scheduler: Any, rates: list[float]) -> bool:
    """Only torch's own are sure to say what they set."""
    if not type(scheduler).__module__.startswith("torch."):
        return True
    return rates_of([{"lr": rate} for rate in scheduler.get_last_lr()]) == rates
