"""Checking the gradients of some tensors at one point, by moving the tensors along lines."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raygrad.checking.config import GradientCheckConfig
from raygrad.checking.line import RUNG, Line, Noise
from raygrad.checking.result import Finding, worst
from raygrad.checking.tensors import Dice, coarsest, dot, norm, real, rms
from raygrad.checking.verdict import Yardstick, judge

GROUP = 16  # tensors that move together
_SAMPLES = (0.0, 1.0, 1.83, 3.11, 4.29, 4.97, 6.37)  # uneven, since rounding errors at even spaces form patterns


class Subject(NamedTuple):
    """`values` is a real view of a tensor that the loss reads. `scale` is its typical magnitude."""

    values: Tensor
    gradient: Tensor
    size: float
    scale: float
    fixed_row: int | None = None

    @classmethod
    def of(
        cls, tensor: Tensor, gradient: Tensor, scale: float | None = None, fixed_row: int | None = None
    ) -> "Subject":
        values, gradient = real(tensor.detach()), real(gradient)
        return cls(values, gradient, norm(gradient), (rms(values) if scale is None else scale) or 1.0, fixed_row)


Directions = Mapping[str, Tensor]


class Survey:
    """Directions are scaled so that an error in the slope estimates the L2 norm of the error in the gradient.

    Attributes:
        largest: The most that the loss changes when one tensor changes by its own scale, in a random direction.
        floor: The part of that below which a gradient counts as zero. By default the dtype sets it.
        gradients: Computes them all anew, if that can be done.
        gradient_dtype: That in which the gradients were computed, which limits the tolerance.
    """

    def __init__(
        self, loss: Callable[[], float], subjects: Mapping[str, Subject], config: GradientCheckConfig, dice: Dice
    ) -> None:
        self._loss, self.subjects, self._config, self._dice = loss, subjects, config, dice
        self.dtype = self.gradient_dtype = coarsest(one.values.dtype for one in subjects.values())
        self._eps = torch.finfo(self.dtype).eps
        self.at_zero = loss()
        self.floor: float | None = None
        self.gradients: Callable[[], Mapping[str, Tensor]] | None = None
        changes = (one.size * one.scale for one in subjects.values())
        self.largest = max(filter(math.isfinite, changes), default=0.0)

    def check(self, names: Sequence[str]) -> dict[str, Finding]:
        """Alike tensors are tried together, which settles them all in a few passes if they are right."""
        names = sorted(names, key=lambda name: self.subjects[name].size * self.subjects[name].scale)
        findings: dict[str, Finding] = {}
        for start in range(0, len(names), GROUP):
            group = names[start : start + GROUP]
            findings |= self.check_together(group) or {name: self.check_alone(name) for name in group}
        return findings

    def check_together(self, names: Sequence[str]) -> dict[str, Finding] | None:
        """Each tensor moves in inverse proportion to its tolerance, so that none can hide behind a larger one."""
        yardsticks = {name: self.yardstick(name) for name in names}
        if len(names) < 2 or self._config.step or not all(0 < one.wanted() < math.inf for one in yardsticks.values()):
            return None
        share = 0.0  # of the tolerance
        for number in range(1 + self._config.directions):
            directions = {
                name: self._direction(name, number).mul_(self._dice.weight() / yardsticks[name].wanted())
                for name in names
            }
            analytic = self._analytic(directions)
            with self._line(directions) as (line, reach):
                step = min(line.step_for(1 / 30), reach * self._eps ** (1 / 4))
                errors = ((abs(line.slope(one) - analytic), line.rounding(one)) for one in (step, step / RUNG**2))
                error = next((error for error, rounding in errors if error + rounding <= 1), None)
            if error is None:
                return None
            share = max(share, error)
        return {
            name: one.finding(name, "passed", share * one.wanted(), one.wanted()) for name, one in yardsticks.items()
        }

    def check_alone(self, name: str) -> Finding:
        findings = []
        for number in range(self.subjects[name].size == 0, 1 + self._config.directions):
            findings.append(self.check_along(name, self._direction(name, number), self.yardstick(name)))
            if findings[-1].status == "failed":
                break
        return worst(findings)

    def check_along(self, name: str, direction: Tensor, yardstick: Yardstick, scale: float | None = None) -> Finding:
        """`scale` is that of a single element that moves. It then gets the most accurate step, not the shortest."""
        directions = {name: direction}
        with self._line(directions, scale) as (line, reach):
            noise = line.noise.usual / (yardstick.size * reach) if yardstick.size else 0.0
            step = line.bounded(reach * min(max(noise, self._eps), 0.01) ** (1 / (self._config.stencil.order + 1)))
            if scale is None:  # the shorter the step, the fewer kinks it crosses
                step = min(step, line.step_for(yardstick.wanted() / 30))
            return judge(name, line, step, self._analytic(directions), yardstick)

    def yardstick(self, name: str, size: float | None = None, share: float = 1.0) -> Yardstick:
        """For a part of the tensor: its `size`, and the `share` of the tensor's floor that holds for it."""
        subject = self.subjects[name]
        size = subject.size if size is None else size
        return Yardstick.of(size, share * self.largest / subject.scale, self.gradient_dtype, self._config, self.floor)

    def _direction(self, name: str, number: int) -> Tensor:
        """First the gradient's own, along which a wrong factor shows best; then random ones."""
        subject = self.subjects[name]
        if number == 0 and 0 < subject.size < math.inf:
            direction = subject.gradient.to(torch.promote_types(subject.values.dtype, torch.float32)) / subject.size
        else:
            direction = self._dice.normal(subject.values)
        if subject.fixed_row is not None:
            direction[subject.fixed_row] = 0
        return direction

    def _analytic(self, directions: Directions) -> float:
        return sum(dot(self.subjects[name].gradient, direction) for name, direction in directions.items())

    @contextlib.contextmanager
    def _line(self, directions: Directions, scale: float | None = None) -> Iterator[tuple[Line, float]]:
        """With its reach: the step that moves some element by its tensor's scale."""
        peaks = {name: norm(direction, math.inf) or 1.0 for name, direction in directions.items()}
        reach = min((scale or self.subjects[name].scale) / peak for name, peak in peaks.items())
        unit = 1 / max(peaks.values())
        bounds = (16 * self._eps * reach if self._eps < 1e-6 else self._eps * reach, max(reach, unit) / 4)
        if self._config.step:
            bounds = (self._config.step * unit,) * 2
        noise = self.noise
        with self.moving(directions) as loss:

            def analytic_at(t: float) -> float:
                if math.isnan(loss(t)) or self.gradients is None:
                    return math.nan
                gradients = self.gradients()
                return sum(dot(real(gradients[name]), direction) for name, direction in directions.items())

            line = Line(loss, self.at_zero, noise, self._config.stencil, *bounds)
            line.analytic_at = analytic_at if self.gradients else None
            yield line, reach

    @contextlib.contextmanager
    def moving(self, directions: Directions) -> Iterator[Callable[[float], float]]:
        """Gives the loss as a function of the distance, and then puts the tensors back."""
        origins = {name: self.subjects[name].values.clone() for name in directions}

        def loss(t: float) -> float:
            for name, direction in directions.items():
                torch.add(origins[name], direction, alpha=t, out=self.subjects[name].values)
            try:
                value = self._loss()
            except (ArithmeticError, RuntimeError, ValueError):  # outside its domain
                return math.nan
            return value if math.isfinite(value) else math.nan

        try:
            yield loss
        finally:
            for name, origin in origins.items():
                self.subjects[name].values.copy_(origin)

    def is_overwritten(self, name: str) -> bool:
        """Whether computing the loss changes the tensor itself, as a clamp in place does."""
        subject = self.subjects[name]
        direction = self._dice.normal(subject.values) * subject.scale
        expected = torch.add(subject.values, direction, alpha=1e-3).to(subject.values.dtype)
        with self.moving({name: direction}) as loss:
            loss(1e-3)
            return not torch.equal(subject.values, expected)

    @cached_property
    def noise(self) -> Noise:
        """The rounding error of the loss. It is measured, since a kernel may be coarser inside than its dtype says."""
        noise = max(self._eps * max(abs(self.at_zero), self.largest) / 2, abs(self._loss() - self.at_zero))
        side = self._config.stencil.side
        names = sorted(self.subjects, key=lambda name: self.subjects[name].values.numel())
        directions = {}
        for name in names[: 4 * GROUP]:  # a move anywhere changes every rounding after it
            values, scale = self.subjects[name].values, self.subjects[name].scale
            direction = self._dice.normal(values) * values.abs().masked_fill(values == 0, scale)
            directions[name] = direction.abs() * side if side else direction
        with self.moving(directions) as loss:
            noise = max(noise, self._roughness(loss, min(64 * self._eps, max(self._eps, 1e-3))))
            if self.dtype == torch.float64:
                # float32's rounding shows at a wider spacing. So do kinks, but their roughness grows on with it.
                wide = self._roughness(loss, 1e-6)
                if wide > 10 * noise and self._roughness(loss, 3e-5) < 6 * wide:
                    return Noise(noise, wide)
        return Noise(noise, noise)

    def _roughness(self, loss: Callable[[float], float], spacing: float) -> float:
        values = np.array([0.0, *(loss(spacing * t) - self.at_zero for t in _SAMPLES[1:])])
        if not np.isfinite(values).all():
            return 0.0
        residuals = values - np.polynomial.Polynomial.fit(_SAMPLES, values, 2)(np.array(_SAMPLES))
        return math.hypot(*residuals) * 0.75  # 1.5 standard deviations, with four degrees of freedom
