"""A module as it is, beside itself in a wider dtype.

Finite differences prove the wide one's gradient. Training uses the other's, which another kernel may compute.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from raygrad.checking.boundaries import Boundary, Taps
from raygrad.checking.config import GradientCheckConfig
from raygrad.checking.result import Finding
from raygrad.checking.tensors import Dice, name_of, norm, real, rms
from raygrad.checking.trial import Trial
from raygrad.checking.verdict import Yardstick

_SENSITIVITIES = 5  # how many times the effect of shaking the weights an error may be


class Twins:
    def __init__(self, native: Trial, wide: Trial, config: GradientCheckConfig, dice: Dice) -> None:
        self._native, self._wide, self._config, self._dice = native, wide, config, dice
        self._eps = torch.finfo(native.dtype).eps
        on_cpu = all(one.is_cpu for one in native.parameters.values())
        if not on_cpu or torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee"):  # type: ignore[attr-defined]
            self._eps = max(self._eps, 1e-3 if not on_cpu else 8e-3)  # float32 products may be taken in fewer bits
        self._largest = 0.0

    @contextlib.contextmanager
    def _quiet(self) -> Iterator[bool]:
        """Two dtypes draw different random numbers. Gives whether none are drawn, with dropout off if need be."""
        try:
            for trial in (self._native, self._wide):
                trial.loss()
                trial.is_quiet = trial.has_drawn()
                trial.forget_detached()
            self._native.loss()
            yield not self._native.has_drawn()
        finally:
            for trial in (self._native, self._wide):
                trial.is_quiet = False
                trial.forget_detached()

    def losses_differ(self, change: float) -> bool:
        """As they do if a kernel misreads the wider dtype. `change` is the scale on which the loss varies."""
        with self._quiet() as is_comparable:
            native, wide = self._native.loss(), self._wide.loss()
        within = max(1e-3, 10 * self._eps) * (abs(native) + change)
        return not math.isfinite(wide) or (is_comparable and abs(native - wide) > within)

    def compare(self) -> dict[str, Finding] | None:
        """None if the two cannot be given the same random numbers."""
        with self._quiet() as is_comparable:
            if not is_comparable:
                return None
            proven = self._wide.gradients()
            scales = {name: rms(one) or 1.0 for name, one in self._wide.parameters.items()}
            self._largest = max(norm(one) * scales[name] for name, one in proven.items())
            return self._compare(self._native.gradients, proven, scales)

    def last_wrong(self, boundaries: dict[str, Boundary]) -> str | None:
        with self._quiet():
            proven, native = Taps(self._wide, boundaries).gradients(), Taps(self._native, boundaries)
            findings = self._compare(
                native.gradients, proven, {key: one.scale or 1.0 for key, one in boundaries.items()}
            )
        return next((key for key in reversed(boundaries) if findings[key].status == "failed"), None)

    def _compare(
        self, gradients: Callable[[], dict[str, Tensor]], proven: Mapping[str, Tensor], scales: Mapping[str, float]
    ) -> dict[str, Finding]:
        found, dtype = gradients(), self._native.dtype
        errors = {name: norm(one - proven[name]) for name, one in found.items()}
        yardsticks = {
            name: Yardstick.of(norm(one), self._largest / scales[name], dtype, self._config)
            for name, one in proven.items()
        }
        allowed = {name: max(one.wanted(), max(2e-3, 4 * self._eps) * one.size) for name, one in yardsticks.items()}
        if any(errors[name] > allowed[name] for name in found):
            for name, sensitivity in self._sensitivities(gradients, found).items():
                allowed[name] += _SENSITIVITIES * sensitivity
        reason = f"its gradient in {name_of(dtype)} is not the one that is right in {name_of(self._wide.dtype)}"
        return {
            name: one.finding(name, "passed", errors[name], allowed[name])
            if errors[name] <= allowed[name]
            else one.finding(name, "failed", errors[name], allowed[name], reason=reason)
            for name, one in yardsticks.items()
        }

    def _sensitivities(
        self, gradients: Callable[[], dict[str, Tensor]], found: Mapping[str, Tensor]
    ) -> dict[str, float]:
        """What rounding can do to each gradient. The weights are shaken both ways, to cross any kink that is near."""
        weights = [real(one.detach()) for one in self._native.parameters.values()]
        origins, changes = [one.clone() for one in weights], dict.fromkeys(found, 0.0)
        shakes = [self._dice.normal(one).mul_(one) for one in weights]
        for size in (max(self._eps, 1e-5), -max(self._eps, 1e-5)):
            for one, origin, shake in zip(weights, origins, shakes, strict=True):
                torch.add(origin, shake, alpha=size, out=one)
            changes = {name: max(changes[name], norm(one - found[name])) for name, one in gradients().items()}
        for one, origin in zip(weights, origins, strict=True):
            one.copy_(origin)
        return changes
