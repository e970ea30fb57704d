"""torch.optim.Adam and AdamW, sharded over the ranks."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from raygrad import torch_private
from raygrad.optim import update
from raygrad.optim.adam_state import AdamState
from raygrad.optim.gradients import Gradients, Part
from raygrad.optim.moments import Moments
from raygrad.optim.piece import Piece
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.optim.state_dicts import State
from raygrad.stats import plain
from raygrad.stats.backends import backend_for

if TYPE_CHECKING:
    from raygrad.optim.adam_gpu import FusedStep


class DistributedAdam(ShardedOptimizer):
    """torch.optim.Adam, with each rank holding 1/W of the state. See ShardedOptimizer for the added arguments.

        >>> weight = torch.ones(3, requires_grad=True)
        >>> optimizer = DistributedAdam([weight], lr=0.5, max_grad_norm=1.0)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [0.5, 0.5, 0.5]

    The update is always fused, whatever `foreach` says; `fused=True` also has it unscale for a GradScaler.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        process_group: ProcessGroup | None = None,
        average_gradients: bool | None = None,
        gradient_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(optimizer_class=torch.optim.Adam, **_arguments(locals()))

    def set_up(self, *args: Any, **kwargs: Any) -> None:
        super().set_up(*args, **kwargs)
        self._moments = Moments(self.shard)
        self._fused: FusedStep | None = None

    @property
    def adam_state(self) -> AdamState:
        """This rank's moments: the live buffers, or a joined copy where devices or float32 and float64 are mixed."""
        self.follow()
        self._adopt([piece for piece in self.shard.pieces.values() if self.state.get(piece.parameter)])
        states = list(self._moments.states.values())
        if len(states) <= 1:
            return states[0] if states else AdamState.new(0, len(self.shard.parameters))
        m, v = (torch.cat([getattr(state, name).to(states[0].m.device) for state in states]) for name in "mv")
        return AdamState(m, v, self._moments.steps())

    def follow(self) -> None:
        super().follow()
        if self._moments.states:
            self._adopt([])

    def set_state(self, piece: Piece, state: State) -> None:
        super().set_state(piece, state)
        if state:
            self._adopt([piece])

    def reset(self, groups: list[State], rounds: list[list[int]]) -> None:
        self._moments.clear()
        super().reset(groups, rounds)

    def _adopt(self, pieces: list[Piece]) -> None:
        moments, state = self._moments, self.state
        if moments.follow():
            pieces = pieces + [piece for piece in self.shard.pieces.values() if state.get(piece.parameter)]
        for piece in pieces:
            moments.adopt(piece, state[piece.parameter])

    def _begin_update(self, gradients: Gradients) -> bool:
        fuses = bool(gradients.parts) and _has_triton(gradients.device)
        # On an accelerator, the kernels read the flag that would skip the step.
        if not fuses and gradients.device.type == "cpu" and not super()._begin_update(gradients):
            return False
        self._adopt([piece for part in gradients.parts for piece in part.pieces])
        self._moments.advance(gradients.used, gradients.skip)
        self._fused = None
        if fuses:
            from raygrad.optim.adam_gpu import FusedStep

            self._fused = FusedStep(gradients, self._moments, self.measure_steps)
        return True

    def _update(self, part: Part, gradients: Gradients) -> None:
        fused, segment = self._fused, part.segment
        if fused is None or not all(fused.takes(segment.dtype, segment.device, group) for group in self.param_groups):
            if fused is not None:
                fused.forgo_records()
            self._update_by_torch(part, gradients)
            return
        if part.has_other_dtypes():
            part.own()
        for number, pieces, tensors in part.by_group():
            group = self.param_groups[number]
            fused.update(pieces, tensors, self._peaks(pieces) if group["amsgrad"] else [], group, segment.cache)

    def _end_update(self) -> None:
        if self._fused is not None:
            self.step_records, self._fused = self._fused.records(), None

    def _update_by_torch(self, part: Part, gradients: Gradients) -> None:
        device = part.segment.device
        with update.prepared(part, gradients.divisor, self.shard.world_size == 1) as divisor:
            for number, pieces, tensors in part.by_group():
                group, views = self.param_groups[number], self._moments.views
                steps, exp_avgs, exp_avg_sqs = zip(*[views[piece.index] for piece in pieces], strict=True)
                lr = group["lr"]
                (torch_private.fused_adamw_ if group["decoupled_weight_decay"] else torch_private.fused_adam_)(
                    [piece.tensor for piece in pieces],
                    tensors,
                    exp_avgs,
                    exp_avg_sqs,
                    self._peaks(pieces) if group["amsgrad"] else [],
                    steps,
                    lr=lr.to(device) if isinstance(lr, Tensor) and not lr.is_cpu else float(lr),  # type: ignore[arg-type]
                    beta1=float(group["betas"][0]),
                    beta2=float(group["betas"][1]),
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=group["amsgrad"],
                    maximize=group["maximize"],
                    grad_scale=None if divisor is None else divisor.to(device),
                    found_inf=None if gradients.skip is None else gradients.skip.to(device),
                )

    def _peaks(self, pieces: list[Piece]) -> list[Tensor]:
        """amsgrad's largest second moments."""
        states = [update.state_on_device(self, piece) for piece in pieces]
        for piece, state in zip(pieces, states, strict=True):
            peak, tensor = state.get("max_exp_avg_sq"), piece.tensor
            peak = torch.zeros_like(tensor) if peak is None else peak
            state["max_exp_avg_sq"] = peak.to(tensor.dtype).expand_as(tensor).contiguous()
        return [state["max_exp_avg_sq"] for state in states]


class DistributedAdamW(DistributedAdam):
    """torch.optim.AdamW, with each rank holding 1/W of the state. See ShardedOptimizer for the added arguments."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        process_group: ProcessGroup | None = None,
        average_gradients: bool | None = None,
        gradient_dtype: torch.dtype | None = None,
    ) -> None:
        ShardedOptimizer.__init__(self, optimizer_class=torch.optim.AdamW, **_arguments(locals()))


def _has_triton(device: torch.device) -> bool:
    """Not while a CUDA graph is being captured, which would outlive the kernel's table."""
    return device.type == "cuda" and backend_for(device) is not plain


def _arguments(local_names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in local_names.items() if name not in ("self", "__class__")}
