"""Making any optimizer's step obey a verdict."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from raygrad import torch_private
from raygrad.guard.verdict import Verdict
from raygrad.optim.screen import may_be_set
from raygrad.optim.shardable import parameters_in
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.stats.local import local


class _Skipped(Exception):
    """Leaves `step` from the end of its closure, before it has changed anything. Carries the loss."""


class Gate:
    """For one step. `judge` is called once, when the gradients are final, and only by the first call of a closure."""

    def __init__(self, optimizer: Optimizer, judge: Callable[[], Verdict]) -> None:
        self._optimizer, self._judge = optimizer, judge
        self._is_judged = False

    @contextlib.contextmanager
    def closed_around_step(self) -> Iterator[None]:
        optimizer, step = self._optimizer, self._optimizer.step

        @torch.compiler.disable(recursive=False)
        @functools.wraps(step)  # a scaler reads the signature
        def gated(closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            if closure is None:
                return step(**options) if self._lets_pass() else None
            try:
                return step(closure=functools.partial(self._run_and_judge, closure), **options)
            except _Skipped as skipped:
                return skipped.args[0]

        attributes = vars(optimizer)
        before: dict[str, Any] = {name: attributes[name] for name in ("step", "found_inf") if name in attributes}
        attributes["step"] = gated
        try:
            yield
        finally:
            for name in ("step", "found_inf"):
                attributes.pop(name, None)
            attributes.update(before)
            if isinstance(optimizer, ShardedOptimizer):
                optimizer.veto = None
        if not self._is_judged:  # a scaler has left the step out
            self._judge()

    @torch.compiler.disable(recursive=False)
    def _run_and_judge(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if not self._lets_pass():
            raise _Skipped(loss)
        return loss

    @torch.compiler.disable
    @torch.no_grad()
    def _lets_pass(self) -> bool:
        """False only for an optimizer that cannot be stopped on the device."""
        if self._is_judged:
            return True
        self._is_judged = True
        optimizer, verdict = self._optimizer, self._judge()
        if verdict.factor is not None and may_be_set(verdict.factor != 1):
            _scale_gradients(optimizer, verdict.factor)
        if isinstance(optimizer, ShardedOptimizer):
            optimizer.veto = verdict.skip
        elif _heeds_found_inf(optimizer, verdict.skip):
            overflow = getattr(optimizer, "found_inf", None)  # a scaler's
            vars(optimizer)["found_inf"] = verdict.skip if overflow is None else verdict.skip.maximum(overflow)
        elif verdict.skip.item():
            torch_private.note_step(optimizer)  # or a scheduler warns that it was stepped first
            return False
        return True


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [each.grad for each in parameters_in(optimizer.param_groups) if each.grad is not None]


def _scale_gradients(optimizer: Optimizer, factor: Tensor) -> None:
    if isinstance(optimizer, ShardedOptimizer) and (averaged := optimizer.exchange.current) and not averaged.is_spent:
        averaged.scale_by(factor)
    elif gradients := [local(each) for each in gradients_of(optimizer)]:
        torch_private.foreach_mul_(gradients, factor.to(gradients[0].device))


def _heeds_found_inf(optimizer: Optimizer, flag: Tensor) -> bool:
    groups = optimizer.param_groups
    if type(optimizer) not in (Adam, AdamW, Adagrad, SGD) or not all(group["fused"] for group in groups):
        return False
    # For offloaded weights, torch would read its host copy of the flag before that has arrived.
    if not flag.is_cpu and any(each.is_cpu for each in parameters_in(groups)):
        return False
    # Fused SGD makes its momentum in uninitialised memory, and would keep that if it skipped its first step.
    with_momentum = (each for group in groups if group.get("momentum") for each in group["params"])
    return all(each.grad is None or optimizer.state.get(each) for each in with_momentum)
