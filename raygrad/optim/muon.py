"""Muon for a whole model: torch's Muon on the hidden matrices and torch's AdamW on the rest, as one optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from raygrad.errors import ConfigurationError
from raygrad.optim import shardable
from raygrad.torch_private import functional_muon

_MUON_KEYS = ("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn")


class Muon(torch.optim.Optimizer):
    """Takes torch.optim.Muon's arguments, and `adamw_*` for the parameters that Muon does not take.

    A group's `matrices` holds one bool a parameter, True for Muon; without it, every 2-D parameter gets Muon.
    `hidden_matrices(model)` picks them, leaving out the embeddings and the head. Groups are never split, so a
    scheduler drives both parts: AdamW's rate is `lr * adamw_lr_ratio`, and both decay by `lr * weight_decay`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
        adamw_lr_ratio: float = 1.0,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
    ) -> None:
        if not adamw_lr_ratio > 0:
            raise ConfigurationError(f"adamw_lr_ratio={adamw_lr_ratio} cannot work: give a number above 0.")
        arguments = (lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn)
        defaults: dict[str, Any] = dict(zip(_MUON_KEYS, arguments, strict=True))
        # torch's own constructors judge the arguments.
        torch.optim.Muon([torch.empty(1, 1)], **defaults)
        torch.optim.AdamW([torch.empty(1)], betas=adamw_betas, eps=adamw_eps)
        defaults |= {"adamw_lr_ratio": adamw_lr_ratio, "adamw_betas": adamw_betas, "adamw_eps": adamw_eps}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # torch.optim.Muon's state dict has no settings for AdamW
            group.update({key: self.defaults[key] for key in self.defaults.keys() - group.keys()})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            routes = [pair for pair in zip(group["params"], takes_muon(group), strict=True) if pair[0].grad is not None]
            if any(parameter.grad.is_sparse for parameter, _ in routes):
                raise ConfigurationError("Muon takes dense gradients only. Use SGD or Adagrad for sparse ones.")
            self._step_matrices([parameter for parameter, muon in routes if muon], group)
            self._step_others([parameter for parameter, muon in routes if not muon], adamw_settings(group))
        return loss

    def _step_matrices(self, matrices: list[Any], group: dict[str, Any]) -> None:
        gradients, momenta = [matrix.grad for matrix in matrices], self._buffers(matrices, "momentum_buffer")
        functional_muon(matrices, gradients, momenta, has_complex=False, **{key: group[key] for key in _MUON_KEYS})

    def _step_others(self, others: list[Any], settings: dict[str, Any]) -> None:
        beta1, beta2 = settings.pop("betas")
        adamw(
            others,
            [parameter.grad for parameter in others],
            self._buffers(others, "exp_avg"),
            self._buffers(others, "exp_avg_sq"),
            [],
            [self.state[parameter].setdefault("step", torch.tensor(0.0)) for parameter in others],
            has_complex=any(parameter.is_complex() for parameter in others),
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            **settings,
        )

    def _buffers(self, parameters: list[torch.Tensor], key: str) -> list[torch.Tensor]:
        for parameter in parameters:
            if key not in self.state[parameter]:
                self.state[parameter][key] = torch.zeros_like(parameter)
        return [self.state[parameter][key] for parameter in parameters]


def takes_muon(group: dict[str, Any]) -> list[bool]:
    return group.get("matrices") or [parameter.ndim == 2 for parameter in group["params"]]


def adamw_settings(group: dict[str, Any]) -> dict[str, Any]:
    """torch.optim.AdamW's arguments for the parameters of a Muon group that are not matrices."""
    ratio = group["adamw_lr_ratio"]
    return {
        "lr": group["lr"] * ratio,
        "weight_decay": group["weight_decay"] / ratio,
        "betas": group["adamw_betas"],
        "eps": group["adamw_eps"],
    }


def hidden_matrices(model: torch.nn.Module, parameters: Sequence[torch.Tensor] | None = None) -> list[bool]:
    """For each of `parameters` (all of the model's by default), whether it is a matrix but no embedding or head."""
    layers = [layer for layer in model.modules() if any(own.ndim >= 2 for own in layer.parameters(recurse=False))]
    outer: list[torch.nn.Module] = [
        layer for layer in layers if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag)
    ]
    if len(layers) > 1:
        outer.append(layers[-1])
    excluded = {parameter for layer in outer for parameter in layer.parameters(recurse=False)}
    chosen = model.parameters() if parameters is None else parameters
    return [each.ndim == 2 and not each.is_complex() and each not in excluded for each in chosen]


shardable.register(Muon, whole=takes_muon, listed=("matrices",))
