"""What a Trainer's setup lets the monitors measure, and where."""

from collections.abc import Iterator, Sequence

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from raygrad import torch_private
from raygrad.callbacks.either import holds_whole_model, is_a
from raygrad.lightning_private import ddp_options
from raygrad.strategy.choices import gradient_hooks


def shows_tensors(strategy: object) -> bool:
    """FSDPStrategy and DeepSpeed keep weights and gradients in flat buffers of their own."""
    return holds_whole_model(strategy) or is_a(strategy, "ModelParallelStrategy")


class Terrain:
    def __init__(self, trainer: Trainer, parameters: Sequence[nn.Parameter], frozen: Sequence[nn.Parameter]) -> None:
        strategy, module = trainer.strategy, trainer.lightning_module
        self._trainer, self._parameters, self._frozen = trainer, parameters, frozen
        self._fsdp = [part for part in module.modules() if isinstance(part, FSDPModule)]
        self._outside_fsdp = [one for one in parameters if not isinstance(one, DTensor)] if self._fsdp else []
        self._index = {id(parameter): index for index, parameter in enumerate(parameters)}
        ignored = torch_private.ignored_by_ddp(module)
        self._ignored = {parameter for name, parameter in module.named_parameters() if name in ignored}
        self.replicas_are_equal = not is_a(strategy, "DDPStrategy") or ddp_options(strategy).replicas_are_equal
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None

        self.has_scaler = self._scaler is not None
        self.has_tensors = shows_tensors(strategy)
        # Under tensor parallelism, ranks share a batch and none has a gradient of its own.
        whole = not any(isinstance(parameter, DTensor) for parameter in parameters)
        only_fsdp = bool(self._fsdp) and all(_is_data_parallel(parameter) for parameter in parameters)
        self.has_own = self.has_tensors and (whole or only_fsdp)

        self.code_may_clip = any(gradient_hooks(trainer)) or not module.automatic_optimization
        self.clip_limit: float | None = trainer.gradient_clip_val or None
        # In 16 bits, torch's clipping is too coarse for its result to follow from the norm before it.
        precise = all(parameter.dtype in (torch.float32, torch.float64) for parameter in parameters)
        self.clips_by_norm_alone = precise and trainer.gradient_clip_algorithm != "value" and not self.code_may_clip

    # These four are looked up each time: after a migration, ShardedStrategy may go back to DDP's all-reduce.
    @property
    def ddp(self) -> DistributedDataParallel | None:
        model = self._trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    @property
    def averages_in_grad(self) -> bool:
        return getattr(self._trainer.strategy, "averages_in_grad", True)

    @property
    def own_is_averaged(self) -> bool:
        return self._trainer.world_size == 1 and not (self.ddp or self._fsdp)

    @property
    def own_is_fleeting(self) -> bool:
        """Whether a gradient is overwritten, or freed, before the backward pass ends."""
        ddp = self.ddp
        return bool(self._fsdp) or (ddp is not None and (ddp.gradient_as_bucket_view or ddp.static_graph))

    def autograd_leaves(self) -> Iterator[tuple[int, Tensor]]:
        """The tensors into which the backward pass puts this rank's own gradients."""
        if not self._fsdp:
            yield from enumerate(self._parameters) if self.has_tensors else ()
            return
        yield from ((index, one) for index, one in enumerate(self._parameters) if not isinstance(one, DTensor))
        for module in self._fsdp:
            for sharded, gathered in torch_private.gathered_parameters(module):
                if id(sharded) in self._index:
                    yield self._index[id(sharded)], gathered

    def indices_of(self, optimizer: Optimizer) -> list[int | None]:
        """In the order of its groups. None for a parameter that the module did not have at the start."""
        return [self._index.get(id(parameter)) for group in optimizer.param_groups for parameter in group["params"]]

    def next_backward_averages(self) -> bool:
        if self._trainer.world_size == 1 and not self._fsdp:
            return False
        return bool(self._fsdp) or (self.ddp is not None and self.ddp.require_backward_grad_sync)

    def may_differ(self, parameter: Tensor) -> bool:
        """Whether the ranks hold different values of it on purpose."""
        return not self.replicas_are_equal or parameter in self._ignored

    def why_not_averaged(self, last_pass_averaged: bool) -> str | None:
        if self._trainer.world_size == 1:
            return None
        if any(parameter.grad is not None for parameter in self._outside_fsdp):
            return "FSDP2 does not average the gradients of parameters that it does not shard"
        if self.ddp is None:
            return None
        if not self.replicas_are_equal or any(parameter.grad is not None for parameter in self._ignored):
            return "DDP is set up to let some gradients differ between the ranks"
        if any(parameter.grad is not None for parameter in self._frozen):
            return "DDP does not average the gradients of parameters that were frozen when fit began"
        return None if last_pass_averaged else "the step's last backward pass did not synchronise"

    def scale(self, optimizer: Optimizer | None = None) -> Tensor | None:
        """What a loss scaler has multiplied the loss by; with an optimizer, what its gradients still are."""
        if self._scaler is None or (optimizer is not None and torch_private.is_unscaled(self._scaler, optimizer)):
            return None
        return torch_private.loss_scale(self._scaler)


def _is_data_parallel(parameter: Tensor) -> bool:
    """FSDP2's own layouts: sharded along the mesh's last dimension, and replicated along any other."""
    return not isinstance(parameter, DTensor) or all(one.is_replicate() for one in parameter.placements[:-1])
