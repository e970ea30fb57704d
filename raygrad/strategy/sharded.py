"""A DDP strategy that shards the optimizer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, override

import lightning.pytorch.strategies
import pytorch_lightning.strategies
import torch
from torch import Tensor
from torch.optim import Optimizer

from raygrad.cluster import worker
from raygrad.errors import CollectiveError, ConfigurationError
from raygrad.lightning_private import ddp_options
from raygrad.log import logger
from raygrad.optim.exchange import check_gradient_dtype
from raygrad.optim.handover import shard_in_place
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.strategy.choices import why_all_reduce, why_unsharded
from raygrad.strategy.environment import WorkerEnvironment
from raygrad.strategy.replica import Replica

if TYPE_CHECKING:
    _Base = lightning.pytorch.strategies.DDPStrategy
else:
    _Base = object


class _Sharding(_Base):
    """What ShardedStrategy adds to the DDPStrategy of either of Lightning's packages."""

    strategy_name = "raygrad"

    def __init__(self, *args: Any, gradient_dtype: torch.dtype | None = None, **kwargs: Any) -> None:
        check_gradient_dtype(gradient_dtype)
        self.gradient_dtype = gradient_dtype
        self.averages_in_grad = True
        self._stepping: ShardedOptimizer | None = None
        self._is_settled = True
        self._said: set[str] = set()
        super().__init__(*args, **kwargs)

    @override
    def set_world_ranks(self) -> None:
        """Lightning calls this once it has set the accelerator and the devices, and before it relies on either."""
        if type(self.accelerator).__module__.startswith("pytorch_lightning."):
            self.__class__ = _ForPytorchLightning  # type: ignore[assignment]
        if place := worker.current():
            on_cpu = place.device_index is None
            if self.parallel_devices and (self.parallel_devices[0].type == "cpu") != on_cpu:
                raise ConfigurationError(
                    f"raygrad.launch gave this worker {'no' if on_cpu else 'a'} GPU, but the Trainer chose "
                    f"{self.parallel_devices[0].type}. Make `use_gpu` and the Trainer's `accelerator` agree."
                )
            self.cluster_environment = WorkerEnvironment(place)
            self.parallel_devices = [torch.device("cpu" if on_cpu else f"cuda:{place.device_index}")]
        super().set_world_ranks()

    @property
    @override
    def root_device(self) -> torch.device:
        if isinstance(self.cluster_environment, WorkerEnvironment) and self.parallel_devices:
            return self.parallel_devices[0]
        return super().root_device

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    @override
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        for retired in self._sharded():
            if retired not in optimizers:
                retired.exchange.release()
        for optimizer in optimizers:
            self._shard(optimizer)
        self._is_settled = False
        super(_Sharding, type(self)).optimizers.fset(self, optimizers)  # type: ignore[attr-defined]

    def _sharded(self) -> list[ShardedOptimizer]:
        return [optimizer for optimizer in self.optimizers if isinstance(optimizer, ShardedOptimizer)]

    def _shard(self, optimizer: Optimizer) -> None:
        assert self.lightning_module is not None
        if not optimizer.param_groups:  # Lightning's stand-in, where configure_optimizers returned None
            return
        reason = why_unsharded(optimizer, self.lightning_module)
        if not isinstance(optimizer, ShardedOptimizer):
            if reason is None and not ddp_options(self).replicas_are_equal:
                reason = "DDP's options let the ranks' weights differ"
            if reason is not None:
                self._say(f"{type(optimizer).__name__} runs unsharded: {reason}.")
                return
            optimizer = shard_in_place(optimizer)
        optimizer.exchange.wire_dtype = optimizer.exchange.wire_dtype or self.gradient_dtype

    def _say(self, line: str) -> None:
        if self.is_global_zero and line not in self._said:
            self._said.add(line)
            logger.info("ShardedStrategy: %s", line)

    @override
    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self.averages_in_grad = True
        if trainer.state.fn == "fit":
            if self._may_scatter():
                self.model, self.averages_in_grad = Replica(self.model), False  # type: ignore[arg-type]
            self._settle()
            self._is_settled = False  # hooks may yet be registered, up to the first batch

    def _may_scatter(self) -> bool:
        assert self.lightning_module is not None
        reason = why_all_reduce(self.lightning_module.trainer, self.optimizers, ddp_options(self).has_comm_hook)
        if reason and self.world_size > 1 and self._sharded():
            self._say(f"keeping DDP's full all-reduce, so that .grad holds the average, because {reason}.")
        return reason is None

    def _settle(self) -> None:
        """Tell the sharded optimizers who averages, whether there is a scaler, and how long to wait."""
        self._is_settled = True
        for optimizer in self._sharded():
            optimizer.exchange.average = None if self.averages_in_grad else True
            optimizer.exchange.may_have_scaler = getattr(self.precision_plugin, "scaler", None) is not None
            if (timeout := ddp_options(self).timeout) not in (None, torch.distributed.constants.default_pg_timeout):
                optimizer.timeout = max(optimizer.timeout, timeout.total_seconds())

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._is_settled:
            return
        if not self.averages_in_grad and not self._may_scatter():
            self.model, self.averages_in_grad = self.lightning_module, True
            self.configure_ddp()
        self._settle()

    @contextlib.contextmanager
    @override
    def block_backward_sync(self) -> Iterator[None]:  # type: ignore[override]
        with self.model.no_sync() if isinstance(self.model, Replica) else super().block_backward_sync():
            yield

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        if self._stepping is not None:
            self._stepping.before_backward(ddp_options(self).timeout)

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self.averages_in_grad:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        assert isinstance(optimizer, ShardedOptimizer)
        plugin = self.precision_plugin

        def closure_and_exchange() -> Any:
            loss = closure()
            optimizer.after_backward(getattr(plugin, "scaler", None))
            return loss

        # The plugin would clip `.grad`, which is only this rank's own.
        self._stepping, vars(plugin)["clip_gradients"] = optimizer, _clip_gradients
        try:
            return super().optimizer_step(optimizer, closure_and_exchange, model, **kwargs)
        finally:
            self._stepping = None
            del plugin.clip_gradients

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        try:
            return super().optimizer_state(optimizer)
        except CollectiveError as error:
            cause = error.__cause__
            if cause is None:
                raise
            cause.add_note(f"No checkpoint was saved: {error}")
        # A save from on_exception, on the one rank that failed. That failure is what the user must see.
        raise cause

    @override
    def teardown(self) -> None:
        if isinstance(self.model, Replica):
            self.model = self.lightning_module
        super().teardown()
        for optimizer in self._sharded():
            optimizer.exchange.release()
            if optimizer.shard.segments:
                # Frees the device, as the model has left it. An error here would hide the one that ended the run.
                with contextlib.suppress(ConfigurationError):
                    optimizer.follow()


def _clip_gradients(optimizer: ShardedOptimizer, limit: float, algorithm: str) -> None:
    gradients = optimizer.exchange.current
    assert gradients is not None
    if limit > 0:
        (gradients.clip_by_value if algorithm == "value" else gradients.clip_by_norm)(limit)


class ShardedStrategy(  # type: ignore[misc]
    _Sharding, lightning.pytorch.strategies.DDPStrategy, pytorch_lightning.strategies.DDPStrategy
):
    """DDP, with the optimizer's state sharded over the ranks. Also `strategy="raygrad"`.

    The module's optimizer is sharded in place. Gradients are reduced only to the rank that updates them, during
    backward, unless some code may read `.grad`: then DDP's all-reduce stays, and one line says why. A module or
    callback whose hooks never touch `.grad` can say so with the attribute `leaves_gradients_alone = True`.

    Args:
        gradient_dtype: torch.bfloat16 halves the bytes of the gradients on the network.
        kwargs: DDPStrategy's.

    Attributes:
        averages_in_grad: Whether `.grad` holds the average after backward, rather than this rank's own gradient.
    """


@ShardedStrategy.register
class _ForPytorchLightning(  # type: ignore[misc]
    _Sharding, pytorch_lightning.strategies.DDPStrategy, lightning.pytorch.strategies.DDPStrategy
):
    """What a ShardedStrategy becomes in that package's Trainer, as each package checks for its own classes."""
