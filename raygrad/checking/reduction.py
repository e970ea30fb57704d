"""Whether the gradient that the ranks reduced is the mean of their own. It watches a real pass, and changes nothing."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from raygrad.checking.result import Finding, GradientCheckResult
from raygrad.checking.tensors import coarsest, real

_COMPRESSED = (torch.bfloat16, torch.float16)

# From a parameter and the mean of the ranks' own gradients: what this rank holds of the reduced one, and of that mean.
Reduced = Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]


def in_grad(parameter: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(mean) if parameter.grad is None else real(parameter.grad.to_dense()), mean


class OwnGradients:
    """Host copies of this rank's gradients, taken between the coming backward pass and their averaging."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters, self._copies = parameters, dict[str, Tensor]()
        for name, parameter in parameters.items():  # from earlier batches, in case this pass does not reach it
            self._copy(name, parameter)
        self._hooks = [
            one.register_post_accumulate_grad_hook(partial(self._copy, name)) for name, one in parameters.items()
        ]

    @torch.compiler.disable
    def _copy(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._copies[name] = parameter.grad.detach().to("cpu", copy=True)

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @torch.no_grad()
    def compare(
        self, reduced: Reduced, is_scaled: bool, wire_dtype: torch.dtype | None = None
    ) -> GradientCheckResult | None:
        """A collective, with the same result on all ranks. None if some rank's own gradient is not finite.

        If the loss `is_scaled`, the reduced gradient may also overflow on its way, which gives None too.
        """
        figures = torch.stack([self._measure(name, one, reduced) for name, one in self._parameters.items()])
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        if not (figures if is_scaled else figures[:, 0]).isfinite().all():
            return None
        findings = []
        for (name, parameter), row in zip(self._parameters.items(), figures.tolist(), strict=True):
            largest_own, error, mean, found, *beyond = row
            # A hook that compresses leaves values that the shorter dtype can hold.
            fitting = [dtype for dtype, is_beyond in zip(_COMPRESSED, beyond, strict=True) if not is_beyond]
            dtype = coarsest([parameter.dtype, wire_dtype or parameter.dtype, *fitting[:1]])
            limits, ranks = torch.finfo(dtype), dist.get_world_size()
            underflow = limits.tiny * limits.eps * ranks * math.sqrt(parameter.numel())
            allowed = max(limits.eps, 1e-6) * math.sqrt(ranks) * largest_own + underflow
            size = mean or largest_own or 1.0
            finding = partial(
                Finding, name, absolute_error=error, relative_error=error / size, tolerance=allowed / size
            )
            reason = f"the reduced gradient has norm {found:.4g}, and the mean of the ranks' own {mean:.4g}"
            findings.append(finding("passed") if error <= allowed else finding("failed", reason=reason))
        findings.sort(key=lambda one: -one.relative_error)
        result = GradientCheckResult(tuple(findings))
        text = "The reduced gradient is not the mean of the ranks' own. Look at DDP's comm hook, if there is one."
        return result if result.passed else GradientCheckResult(result.findings, explanation=text)

    def _measure(self, name: str, parameter: Tensor, reduced: Reduced) -> Tensor:
        own = self._copies.pop(name, None)
        own = real(torch.zeros_like(parameter) if own is None else own.to(parameter.device).to_dense())
        mean = own.to(torch.promote_types(own.dtype, torch.float32)).contiguous() / dist.get_world_size()
        dist.all_reduce(mean)
        found, expected = reduced(parameter, mean) or (mean.new_zeros(1),) * 2
        norms = [torch.linalg.vector_norm(one, dtype=torch.float64) for one in (own, found - expected, expected, found)]
        beyond = [(found.to(dtype) != found).any().double() for dtype in _COMPRESSED]
        return torch.stack([*norms, *beyond]).nan_to_num(math.inf, math.inf)  # a maximum may lose NaN
