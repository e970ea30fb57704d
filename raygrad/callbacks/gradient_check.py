"""GradientCheck."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, override
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor

from raygrad import arguments
from raygrad.arguments import taken_by
from raygrad.callbacks.either import Callback, holds_whole_model
from raygrad.callbacks.gradient_check_reduction import ReductionWatch
from raygrad.callbacks.replay import call_training_step
from raygrad.checking.alone import Alone
from raygrad.checking.checker import GradientChecker
from raygrad.checking.config import GradientCheckConfig
from raygrad.checking.result import GradientCheckResult, across_ranks
from raygrad.checking.snapshot import Snapshot
from raygrad.errors import ConfigurationError, GradientCheckError
from raygrad.log import logger

_STOPS = {"failed": ("failed",), "undetermined": ("failed", "undetermined"), "never": ()}


class GradientCheck(Callback):
    """Checks the gradients on the first batch of a fit, and that the ranks reduce them to their mean.

    Training is bit-identical with and without it, and all ranks get the same results.

    Args:
        config: As for GradientChecker.
        stop_on: The status that raises GradientCheckError: "failed", "undetermined" (and failed), or "never".
        loss_fn: `loss_fn(module, batch)`, in place of `training_step`. Manual optimization needs it.

    Attributes:
        result: The GradientCheckResult of the module's backward pass, once the first batch has come.
        reduction: That of the averaging over the ranks, once they have averaged. None on a single rank.
    """

    def __init__(
        self,
        config: GradientCheckConfig | None = None,
        stop_on: Literal["failed", "undetermined", "never"] = "failed",
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
    ) -> None:
        if stop_on not in list(_STOPS):
            raise ConfigurationError(f"stop_on={stop_on!r} cannot work: give one of {', '.join(_STOPS)}.")
        arguments.function("loss_fn", loss_fn, "the module and a batch")  # type: ignore[arg-type]
        self.config, self.stop_on, self.loss_fn = GradientChecker(config).config, stop_on, loss_fn
        self.result: GradientCheckResult | None = None
        self.reduction: GradientCheckResult | None = None
        self._is_due = False

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.result, self.reduction, self._is_due = None, None, True
            if trainer.world_size > 1:
                ReductionWatch.added_to(trainer).report_to(self._reduced, self.config)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """The check itself follows the module's own hook, which may prepare what `training_step` needs."""
        if not self._is_due:
            return
        self._is_due = False
        strategy_hook = trainer.strategy.on_train_batch_start

        def then_check(batch: Any, batch_idx: int) -> None:
            patch.stop()
            strategy_hook(batch, batch_idx)
            self.result = self._check_on_all_ranks(trainer, batch, batch_idx)
            self._conclude(trainer, "The backward pass", self.result)

        patch = mock.patch.object(trainer.strategy, "on_train_batch_start", then_check)
        patch.start()

    def _reduced(self, trainer: Trainer, result: GradientCheckResult) -> None:
        self.reduction = result
        self._conclude(trainer, "The averaging over the ranks", result)

    def _conclude(self, trainer: Trainer, subject: str, result: GradientCheckResult) -> None:
        if result.status in _STOPS[self.stop_on]:
            raise GradientCheckError(f"{subject}: {result}", result)
        if trainer.is_global_zero:
            (logger.info if result.passed else logger.warning)("%s: %s", subject, result)

    def _check_on_all_ranks(self, trainer: Trainer, batch: Any, batch_idx: int) -> GradientCheckResult:
        """Each on its own batch. They meet once, afterwards, whatever has become of each."""
        if reason := self._obstacle(trainer):
            return GradientCheckResult.unknown("the module", reason)
        if trainer.world_size == 1:
            return self._check(trainer, batch, batch_idx)
        with Alone() as alone:
            result = self._check(trainer, batch, batch_idx)
        if alone.refused:
            reason = f"its loss needs the other ranks ({alone.refused}). `raygrad check` runs it in one process"
            result = GradientCheckResult.unknown("the module", reason)
        results = [result] * trainer.world_size
        dist.all_gather_object(results, result)
        return across_ranks(results)

    def _obstacle(self, trainer: Trainer) -> str | None:
        module, strategy = trainer.lightning_module, trainer.strategy
        if not holds_whole_model(strategy):
            return f"{type(strategy).__name__} spreads it over the ranks. `raygrad check` runs it in one process"
        if "dataloader_iter" in taken_by(module.training_step):
            return "training_step fetches its own batches, so it cannot be run again"
        if not module.automatic_optimization and self.loss_fn is None:
            return "under manual optimization training_step cannot be run again. Give GradientCheck a loss_fn"
        return None

    def _check(self, trainer: Trainer, batch: Any, batch_idx: int) -> GradientCheckResult:
        def loss(module: LightningModule) -> Tensor:
            own = copy.deepcopy(batch)  # a step may change its batch
            with trainer.precision_plugin.train_step_context():
                if self.loss_fn:
                    return self.loss_fn(module, own)
                output = call_training_step(module, own, batch_idx)
            return output["loss"] if isinstance(output, Mapping) else output

        try:
            with _muted(trainer):
                return GradientChecker(self.config).check_module(trainer.lightning_module, loss)
        except Exception as error:  # if the step is at fault, it will raise again in training
            return GradientCheckResult.unknown("the module", f"the check ended with {type(error).__name__}: {error}")
        finally:
            torch.cuda.empty_cache()


@contextlib.contextmanager
def _muted(trainer: Trainer) -> Iterator[None]:
    """What a step logs goes nowhere, and what it does to the rates is undone."""
    rates = Snapshot(
        *(optimizer.param_groups for optimizer in trainer.optimizers),
        *(vars(config.scheduler) for config in trainer.lr_scheduler_configs),
    )
    loggers, should_stop, module = trainer.loggers, trainer.should_stop, trainer.lightning_module
    trainer.loggers = [DummyLogger() for _ in loggers]
    try:
        with mock.patch.multiple(module, log=_nothing, log_dict=_nothing, print=_nothing):
            yield
    finally:
        trainer.loggers, trainer.should_stop = loggers, should_stop
        rates.restore()


def _nothing(*args: object, **kwargs: object) -> None:
    pass
