"""Whether an analytic slope is that of a line. Neither yes nor no is said on weak evidence."""

import math
from dataclasses import dataclass

import torch

from raygrad.checking.config import GradientCheckConfig
from raygrad.checking.line import RUNG, Estimate, Line, Noise
from raygrad.checking.result import Finding, Status

LOOSEST = 0.05
_TIGHTEST = {torch.float64: 1e-5, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}

# An error, in uncertainties: what is put down to chance, what is not, and what needs no second look.
_CHANCE, _NO_CHANCE, _BEYOND_DOUBT = 3, 6, 300


@dataclass(frozen=True)
class Yardstick:
    """`size` is what errors are relative to, unless the measured slope is larger."""

    size: float
    relative: float
    loosest_relative: float
    absolute: float

    @classmethod
    def of(
        cls, size: float, largest: float, dtype: torch.dtype, config: GradientCheckConfig, floor: float | None = None
    ) -> "Yardstick":
        """A gradient far below the `largest` may be zero but for rounding, so it is measured against a part of that."""
        if config.absolute_tolerance is None:
            size = max(size, largest * (floor or torch.finfo(dtype).eps ** 0.25))
        given = config.relative_tolerance
        relative, loosest = (_TIGHTEST[dtype], LOOSEST) if given is None else (given, given)
        return cls(size, relative, loosest, config.absolute_tolerance or 0.0)

    def wanted(self, slope: float = 0.0) -> float:
        return self.absolute + self.relative * max(self.size, abs(slope))

    def loosest(self, slope: float) -> float:
        return self.absolute + self.loosest_relative * max(self.size, abs(slope))

    def finding(
        self, name: str, status: Status, error: float, allowed: float, slope: float = 0.0, reason: str = ""
    ) -> Finding:
        size = max(self.size, abs(slope)) or 1.0
        return Finding(name, status, error, error / size, allowed / size, reason)


def judge(name: str, line: Line, step: float, analytic: float, yardstick: Yardstick) -> Finding:
    if not math.isfinite(analytic):
        return Finding(name, "failed", math.inf, math.inf, reason="the gradient is not finite")
    slope = line.slope(step)
    error, wanted = abs(slope - analytic), yardstick.wanted(slope)
    if error + line.rounding(step) <= wanted or (analytic == 0 and line.is_flat(step) and line.is_flat(line.longest)):
        return yardstick.finding(name, "passed", error, wanted, slope)

    estimate, is_contradicted = _settle(line, step, analytic, yardstick)
    slope, uncertainty, _ = estimate
    error, loosest = abs(slope - analytic), yardstick.loosest(slope)
    allowed = yardstick.wanted(slope) + _CHANCE * uncertainty
    if not math.isfinite(uncertainty):
        return Finding(name, "undetermined", reason="the function is not finite near this point")
    if is_contradicted:
        return Finding(name, "undetermined", reason="short and long steps give different slopes")
    figures = f"analytic {analytic:.6g}, numeric {slope:.6g} ± {uncertainty:.1g}"
    if _refutes(estimate, analytic, yardstick, _NO_CHANCE):
        return yardstick.finding(name, "failed", error, allowed, slope, figures)
    if error <= min(allowed, loosest) and _CHANCE * uncertainty <= loosest:
        return yardstick.finding(name, "passed", error, min(allowed, loosest), slope)
    return Finding(name, "undetermined", reason=f"noise or a kink hides the slope: {figures}")


def _refutes(estimate: Estimate, analytic: float, yardstick: Yardstick, uncertainties: float) -> bool:
    return abs(estimate.slope - analytic) > yardstick.wanted(estimate.slope) + uncertainties * estimate.uncertainty


def _settle(line: Line, step: float, analytic: float, yardstick: Yardstick) -> tuple[Estimate, bool]:
    """The best estimate, and whether it refutes the analytic slope while other steps bear that out."""

    def suffices(estimate: Estimate) -> bool:
        is_close = abs(estimate.slope - analytic) + estimate.uncertainty <= yardstick.wanted(estimate.slope)
        is_sharp = _CHANCE * estimate.uncertainty <= yardstick.wanted(estimate.slope)
        return (is_close and is_sharp) or _refutes(estimate, analytic, yardstick, _BEYOND_DOUBT)

    for _ in range(3):
        estimate = line.search(step, suffices)
        if _refutes(estimate, analytic, yardstick, _CHANCE) and not suffices(estimate):
            estimate = line.with_scatter(estimate)
            if _refutes(estimate, analytic, yardstick, _CHANCE):
                estimate = line.with_kinks(estimate, analytic)
        if not _refutes(estimate, analytic, yardstick, _NO_CHANCE):
            return estimate, False
        error = abs(estimate.slope - analytic)
        least, usual = line.noise
        step = line.step_for(error / 30 * (usual / least if least else 1))
        if step < estimate.step / RUNG and abs(line.slope(step) - analytic) < error / 3 and not line.is_flat(step):
            if _NO_CHANCE * estimate.uncertainty < abs(estimate.slope):
                break
            line.longest, line.noise = estimate.step / RUNG, Noise(least, least)  # it was a ripple, not noise
        elif longer := _longer_step_that_agrees(line, estimate.step, analytic, error / 8):
            # A coarser dtype inside makes stairs.
            line.noise, step = Noise(least, max(usual, error * estimate.step)), longer
        else:
            return estimate, False
    return estimate, True


def _longer_step_that_agrees(line: Line, step: float, analytic: float, within: float) -> float | None:
    for longer in line.rungs(step, RUNG**2):
        # Far enough out, any bounded function has a slope near zero.
        if all(abs(line.slope(one) - analytic) < min(within, abs(analytic) / 8) for one in (longer, longer / 2)):
            return longer
    return None
