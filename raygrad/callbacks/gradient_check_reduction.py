"""The half of GradientCheck that watches the first step in which the ranks average their gradients."""

from collections.abc import Callable
from typing import override

from lightning.pytorch import LightningModule, Trainer
from torch import GradScaler, Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from raygrad import lightning_private, torch_private
from raygrad.callbacks.either import Attendant, holds_whole_model
from raygrad.checking.config import GradientCheckConfig
from raygrad.checking.reduction import OwnGradients, in_grad
from raygrad.checking.result import GradientCheckResult
from raygrad.optim.sharded import ShardedOptimizer

_MOST_ATTEMPTS = 20  # a loss scaler's first steps overflow by design

Report = Callable[[Trainer, GradientCheckResult], None]


class ReductionWatch(Attendant):
    """A callback of its own, so that it is ahead of any that clips."""

    def __init__(self) -> None:
        self._report: Report | None = None
        self._own: OwnGradients | None = None

    def report_to(self, report: Report, config: GradientCheckConfig) -> None:
        self._report, self._config, self._attempts = report, config, 0

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._report is None:
            return
        strategy = trainer.strategy
        if not holds_whole_model(strategy):
            return self._give_up(trainer, f"{type(strategy).__name__} hides the ranks' own gradients")
        if not lightning_private.ddp_options(strategy).replicas_are_equal:
            return self._give_up(trainer, "DDP is set up to let the ranks differ")
        if isinstance(strategy.model, DistributedDataParallel):
            averages = strategy.model.require_backward_grad_sync
        else:
            averages = not lightning_private.is_accumulating(trainer)
        if averages:
            ignored = torch_private.ignored_by_ddp(pl_module)
            # A parameter that one optimizer's turn has frozen is not averaged in this pass.
            trained = {name: one for name, one in pl_module.named_parameters() if one.requires_grad and one.numel()}
            if chosen := {
                name: one for name, one in trained.items() if not (name in ignored or self._config.ignores(name))
            }:
                self._own = OwnGradients(chosen)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._own:
            self._own.unhook()
            if getattr(trainer.strategy, "averages_in_grad", True):
                self._conclude(trainer, self._own.compare(in_grad, _scaler(trainer) is not None))

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Under ShardedStrategy the average exists only now, in pieces, and a scaler's factor is already out of it."""
        if not (self._own and isinstance(optimizer, ShardedOptimizer) and optimizer.exchange.current):
            return
        parts = optimizer.exchange.current.parts
        held = {
            piece.parameter: (piece, one)
            for part in parts
            for piece, one in zip(part.pieces, part.gradients, strict=True)
        }
        scaler = _scaler(trainer)
        scale = scaler.get_scale() if scaler else 1

        def in_pieces(parameter: Tensor, mean: Tensor) -> tuple[Tensor, Tensor] | None:
            if parameter not in held:
                return None
            piece, gradient = held[parameter]
            return gradient * scale, piece.of(mean)

        self._conclude(trainer, self._own.compare(in_pieces, scaler is not None, optimizer.exchange.wire_dtype))

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._give_up(trainer, "the fit ended before the ranks had averaged a finite gradient")

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._own:
            self._own.unhook()
        self._report = self._own = None

    def _give_up(self, trainer: Trainer, reason: str) -> None:
        self._conclude(trainer, GradientCheckResult.unknown("the reduced gradient", reason))

    def _conclude(self, trainer: Trainer, result: GradientCheckResult | None) -> None:
        self._own, self._attempts = None, self._attempts + 1
        if result is not None and self._report:
            report, self._report = self._report, None
            report(trainer, result)
        elif self._report and self._attempts == _MOST_ATTEMPTS:
            self._give_up(trainer, f"in each of {_MOST_ATTEMPTS} steps some rank's own gradient was not finite")


def _scaler(trainer: Trainer) -> GradScaler | None:
    return getattr(trainer.precision_plugin, "scaler", None)
