"""Stepping under a GradScaler: an overflow on one rank must skip the step, and lower the scale, on all."""

import warnings

import torch
from torch.optim import Optimizer

from raygrad import torch_private
from raygrad.optim.gradients import Gradients


def silence_scaler_warning() -> None:
    """`step` must be handed the scaler itself, or it could not tell it of another rank's overflow."""
    warnings.filterwarnings("ignore", "GradScaler is going to stop passing itself", FutureWarning)


def heed_scaler(optimizer: Optimizer, gradients: Gradients, scaler: torch.amp.GradScaler | None) -> None:
    """Set the gradients' `skip` and `divisor`, from `scaler` or from the attributes that torch's fused steps read."""
    scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if scaler is not None:
        findings = torch_private.scaler_findings(scaler, optimizer)
        if torch_private.is_unscaled(scaler, optimizer):
            nothing = torch.zeros((), device=gradients.device)
            overflow = sum((flag.to(gradients.device) for flag in findings.values()), nothing)
        elif not gradients.is_unscaled:
            scale = torch_private.loss_scale(scaler)
        findings.clear()
        findings[gradients.device] = gradients.agree_on_overflow(overflow).clone()
    elif overflow is not None:
        gradients.agree_on_overflow(overflow)
    if scale is not None:
        gradients.defer_division(scale)
