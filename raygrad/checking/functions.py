"""Checking a function of tensors or arrays, element by element where that is cheap."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raygrad.checking.config import GradientCheckConfig
from raygrad.checking.precision import Precision, full_float32
from raygrad.checking.result import Finding, GradientCheckResult, worst
from raygrad.checking.snapshot import Snapshot
from raygrad.checking.survey import Subject, Survey
from raygrad.checking.tensors import Dice, coarsest, is_differentiable, name_of, norm, real
from raygrad.checking.trial import backpropagate
from raygrad.checking.wrapped import Function, as_tensor
from raygrad.errors import ConfigurationError

MOST_ELEMENTS = 512  # that are checked one by one
_SPREAD = 0.1  # of further points around the given one, relative to each value
_NOISES = 3  # how many times the gradient's own rounding an error must be


def check_function(
    function: Function, derivative: Any, config: GradientCheckConfig, is_scalar: bool = False
) -> GradientCheckResult:
    """`derivative` is the gradient or Jacobian, a function that gives it, or None for autograd's."""
    if config.points > 1 and not (derivative is None or callable(derivative)):
        raise ConfigurationError(
            f"points={config.points} needs the gradient as a function, not as values at one point."
        )
    dice, findings = Dice(config.seed), dict[str, Finding]()
    state = function.snapshot()
    try:
        with torch.inference_mode(False), torch.enable_grad(), full_float32():
            for number in range(config.points):
                values = [one.clone() for one in function.point.values()]  # with the strides that were given
                for one in map(real, values) if number else ():
                    one.mul_(dice.normal(one).mul_(_SPREAD).exp_())  # signs stay, and with them most domains
                result = _Point(function, values, state, config, dice, is_scalar).check(derivative)
                for finding in result.findings:
                    findings[finding.name] = worst([finding, findings.get(finding.name, finding)])
    finally:
        state.restore()
    ordered = sorted(findings.values(), key=lambda one: -one.absolute_error if one.status == "failed" else math.inf)
    notes = [f"Not checked, as they require no gradient: {', '.join(function.constants)}."] * bool(function.constants)
    return replace(result, findings=tuple(ordered), notes=tuple(notes), evaluations=function.evaluations)


def gradient_function(function: Function, config: GradientCheckConfig, with_weights: bool) -> Function:
    """Autograd's gradient as a function of the inputs and, if asked, of the gradient that reaches the output."""
    state = function.snapshot()
    try:
        output = function(*function.point.values()).detach()
    finally:
        state.restore()
    if not with_weights:
        _require_scalar(output)

    def gradient(*values: Tensor) -> tuple[Tensor, ...]:
        inputs = [one if one.requires_grad else one.requires_grad_() for one in values[: len(function.point)]]
        output = function(*inputs)
        _require_graph(output)
        weights = values[-1].to(output.dtype) if with_weights else None
        return torch.autograd.grad(output, inputs, weights, create_graph=True, materialize_grads=True)

    point = function.point | ({"grad_output": Dice(config.seed).weights(output)} if with_weights else {})
    derived = Function(gradient, tuple(point.values()), list(point))
    derived.constants, derived.held = function.constants, function.held
    return derived


def _require_scalar(output: Tensor) -> None:
    if output.numel() != 1:
        raise ConfigurationError(f"The function returns {output.numel()} numbers, not one. Use check_vector_function.")


def _require_graph(output: Tensor) -> None:
    if not output.requires_grad:
        raise ConfigurationError("Autograd cannot follow the function from its input. Give the gradient yourself.")


def _unless_rounding(finding: Finding, noise: Tensor, name: str, dtype: torch.dtype) -> Finding:
    """`noise` is that of the input called `name`. The finding is on all of it, or on one element."""
    size = norm(noise) if finding.name == name else norm(noise, math.inf)
    if finding.status != "failed" or finding.absolute_error > _NOISES * size:
        return finding
    reason = f"rounding in {name_of(dtype)} may explain it: {finding.reason}"
    return Finding(finding.name, "undetermined", reason=reason)


class _Point:
    """The outputs are summed with random weights, which keeps an error in any entry of the Jacobian."""

    def __init__(
        self,
        function: Function,
        values: list[Tensor],
        state: Snapshot,
        config: GradientCheckConfig,
        dice: Dice,
        is_scalar: bool,
    ) -> None:
        self._function, self._values, self._state, self._config, self._dice = function, values, state, config, dice
        self._output = self._evaluate(values).detach()
        if is_scalar:
            _require_scalar(self._output)
        self._weights = torch.ones_like(self._output) if self._output.numel() == 1 else dice.weights(self._output)

    def _evaluate(self, values: Sequence[Tensor], precision: Precision | None = None) -> Tensor:
        self._state.restore()
        with precision or contextlib.nullcontext(), np.errstate(all="ignore"):
            return self._function(*values)

    def check(self, derivative: Any) -> GradientCheckResult:
        if not self._output.isfinite().all():
            return GradientCheckResult.unknown("the function", "it is not finite at this point")
        gradients, gradient_dtype = self._analytic(derivative, self._values)
        values, precision = self._widest()
        named = zip(self._function.point, values, gradients, strict=True)
        subjects = {name: Subject.of(one, gradient) for name, one, gradient in named}

        def loss() -> float:
            return torch.dot(self._evaluate(values, precision).detach().double(), self._weights.double()).item()

        survey = Survey(loss, subjects, self._config, self._dice)
        survey.gradient_dtype = coarsest([gradient_dtype, survey.dtype])
        survey.largest = max(survey.largest, self._change_nearby(survey))
        if survey.gradient_dtype == torch.float64:
            survey.floor = 1e-7  # an element is cheap to resolve, even that far below the largest
        findings = {name: list(self._check_input(survey, name)) for name in subjects}
        can_repeat = derivative is None or callable(derivative)
        if can_repeat and any(one.status == "failed" for some in findings.values() for one in some):
            for name, noise in zip(subjects, self._noise_in(gradients, derivative, survey.gradient_dtype), strict=True):
                findings[name] = [_unless_rounding(one, noise, name, survey.gradient_dtype) for one in findings[name]]
        return GradientCheckResult(tuple(one for some in findings.values() for one in some), name_of(survey.dtype))

    def _noise_in(self, gradients: list[Tensor], derivative: Any, dtype: torch.dtype) -> list[Tensor]:
        """What rounding can do to the analytic gradients: their change when each input moves by its last bit."""
        shaken = [one.clone() for one in self._values]
        for one in map(real, shaken):
            one.mul_(1 + self._dice.normal(one).sign() * torch.finfo(dtype).eps)
        others = gradients
        with contextlib.suppress(ArithmeticError, RuntimeError, ValueError):  # outside its domain
            others, _ = self._analytic(derivative, shaken)
        return [(real(one) - real(other)).nan_to_num(0, 0, 0) for one, other in zip(gradients, others, strict=True)]

    def _analytic(self, derivative: Any, point: list[Tensor]) -> tuple[list[Tensor], torch.dtype]:
        return self._autograd(point) if derivative is None else self._given(derivative, point)

    def _autograd(self, point: list[Tensor]) -> tuple[list[Tensor], torch.dtype]:
        leaves = [one.clone().requires_grad_() for one in point]
        output = self._evaluate(leaves)
        if not self._function.gives_tensors:
            _require_graph(output)
        return backpropagate(output @ self._weights, leaves), coarsest(one.dtype for one in (*leaves, output))

    def _given(self, derivative: Any, point: list[Tensor]) -> tuple[list[Tensor], torch.dtype]:
        self._state.restore()
        given = self._function.call(derivative, point) if callable(derivative) else derivative
        parts = given if len(self._values) > 1 and isinstance(given, list | tuple) else [given]
        parts = [as_tensor(one, "The analytical gradient").detach() for one in parts]
        outputs, gradients = self._output.numel(), []
        for part, values in zip(parts, self._values, strict=False):
            trailing = part.shape[part.ndim - values.ndim :]
            is_shaped = trailing == values.shape or part.shape[-1:] == (values.numel(),) or part.ndim == 0
            if part.numel() == outputs * values.numel() and is_shaped and part.is_complex() == values.is_complex():
                rows = real(part).reshape(outputs, -1).to(values.device, torch.float64)
                gradients.append((self._weights.to(rows) @ rows).view(real(values).shape))
        if not len(gradients) == len(parts) == len(self._values):
            wanted = [(*[outputs] * (outputs > 1), *one.shape) for one in self._values]
            raise ConfigurationError(
                f"The analytical gradient has the shape {', '.join(str(tuple(one.shape)) for one in parts)}, "
                f"where this function and input need {', '.join(map(str, wanted))}."
            )
        return gradients, coarsest(one.dtype for one in (*parts, *self._values) if is_differentiable(one))

    def _widest(self) -> tuple[list[Tensor], Precision | None]:
        """In float64, if the function gives the same there."""
        precision = Precision(torch.float64, {})
        wide = [one.to(precision.widen(one.dtype)) for one in self._values]
        eps = torch.finfo(coarsest(one.dtype for one in (*self._values, self._output) if is_differentiable(one))).eps
        with contextlib.suppress(Exception):  # whatever a kernel raises for a dtype that it lacks
            if norm(self._evaluate(wide, precision) - self._output) <= max(1e-4, 4 * eps) * (norm(self._output) + eps):
                return wide, precision
        return self._values, None

    def _change_nearby(self, survey: Survey) -> float:
        """A scale for the gradient where it is zero, as at a minimum."""
        side = self._config.stencil.side or 1
        directions = {name: self._dice.normal(one.values).abs() * one.scale for name, one in survey.subjects.items()}
        with survey.moving(directions) as loss:
            change = abs(loss(side * 1e-3) - survey.at_zero) / 1e-3
        # All elements have moved the same way, so their effects add up, where a gradient's size is their L2 norm.
        return change / math.sqrt(sum(map(Tensor.numel, directions.values()))) if math.isfinite(change) else 0.0

    def _check_input(self, survey: Survey, name: str) -> Iterator[Finding]:
        count = survey.subjects[name].values.numel()
        if count <= MOST_ELEMENTS:
            yield from (self._check_element(survey, name, index) for index in range(count))
        elif (whole := survey.check_alone(name)).status != "failed":
            yield whole
        else:
            element = self._check_element(survey, name, self._find_element(survey, name))
            yield from [element, whole] if element.status == "failed" else [whole]

    def _check_element(self, survey: Survey, name: str, index: int) -> Finding:
        subject = survey.subjects[name]
        place = tuple(map(int, np.unravel_index(index, subject.values.shape)))
        direction = torch.zeros_like(subject.values)
        direction[place] = 1
        peak = norm(subject.gradient, math.inf) / subject.size if 0 < subject.size < math.inf else 1.0
        yardstick = survey.yardstick(name, abs(subject.gradient[place].item()), peak)
        finding = survey.check_along(name, direction, yardstick, abs(subject.values[place].item()) or subject.scale)
        return replace(finding, name=f"{name}{list(place)}" if place else name)

    def _find_element(self, survey: Survey, name: str) -> int:
        """Of a large input whose gradient is wrong, by halving."""
        subject = survey.subjects[name]
        if not math.isfinite(subject.size):
            return int((~subject.gradient.isfinite()).flatten().nonzero()[0])
        low, high = 0, subject.values.numel()
        while high - low > 1:
            middle, direction = (low + high) // 2, self._dice.weights(subject.values)
            direction.view(-1)[:low], direction.view(-1)[middle:] = 0, 0
            yardstick = survey.yardstick(name, norm(subject.gradient.flatten()[low:middle]))
            is_wrong = survey.check_along(name, direction, yardstick).status == "failed"
            low, high = (low, middle) if is_wrong else (middle, high)
        return low
