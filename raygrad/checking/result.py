"""What a check found."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from raygrad.values import Value, printable

Status = Literal["passed", "undetermined", "failed"]

_WORST_FIRST = ("failed", "undetermined", "passed")
_MOST_SHOWN = 8


@dataclass(frozen=True)
class Finding(Value):
    """The verdict on one parameter or one element. `tolerance` is the relative error that was allowed."""

    name: str
    status: Status
    absolute_error: float = math.nan
    relative_error: float = math.nan
    tolerance: float = math.nan
    reason: str = ""

    def __str__(self) -> str:
        figures = f"relative error {self.relative_error:.2g}, tolerance {self.tolerance:.2g}"
        parts = [self.reason, figures * math.isfinite(self.relative_error)]
        return f"{self.name}: {'; '.join(filter(None, parts))}"


def worst(findings: Iterable[Finding]) -> Finding:
    return min(findings, key=lambda one: (_WORST_FIRST.index(one.status), -one.tolerance, -one.relative_error))


@dataclass(frozen=True, repr=False)
class GradientCheckResult(Value):
    """The outcome of a check. It is true only if it passed.

    Attributes:
        findings: One for each parameter or element, the likeliest culprit first.
        dtype: That in which the finite differences were taken.
        place: The module in whose own code the error enters: "" for the root, None if unknown or outside all modules.
        explanation: The same in words.
        notes: What was done otherwise than usual, and why.
        evaluations: How often the function or the loss was computed.
    """

    findings: tuple[Finding, ...]
    dtype: str | None = None
    place: str | None = None
    explanation: str = ""
    notes: tuple[str, ...] = ()
    evaluations: int = 0

    @classmethod
    def unknown(cls, name: str, reason: str) -> "GradientCheckResult":
        return cls((Finding(name, "undetermined", reason=reason),))

    @property
    def status(self) -> Status:
        return worst(self.findings).status if self.findings else "undetermined"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def failures(self) -> list[str]:
        return [one.name for one in self.findings if one.status == "failed"]

    @property
    def undetermined(self) -> list[str]:
        return [one.name for one in self.findings if one.status == "undetermined"]

    @property
    def max_absolute_error(self) -> float:
        return self._largest("absolute_error")

    @property
    def max_relative_error(self) -> float:
        return self._largest("relative_error")

    @property
    def tolerance(self) -> float:
        """The loosest relative tolerance that any finding needed."""
        return self._largest("tolerance")

    def _largest(self, field: str) -> float:
        values = (getattr(one, field) for one in self.findings)
        return max((value for value in values if not math.isnan(value)), default=math.nan)

    def _fields(self) -> dict[str, Any]:
        derived = "status passed failures undetermined max_absolute_error max_relative_error tolerance"
        return {name: getattr(self, name) for name in derived.split()} | super()._fields()

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        precision = f" in {self.dtype}" if self.dtype else ""
        if self.passed:
            figures = f"worst relative error {self.max_relative_error:.2g}, tolerance {self.tolerance:.2g}"
            lines = [f"Gradient check passed: {len(self.findings)} checked{precision}, {figures}."]
        else:
            counts = {"wrong": len(self.failures), "undetermined": len(self.undetermined)}
            tally = " and ".join(f"{count} {word}" for word, count in counts.items() if count)
            lines = [f"Gradient check {self.status.upper()}: {tally} of {len(self.findings)}{precision}."]
        shown = [one for status in _WORST_FIRST[:2] for one in self.findings if one.status == status]
        lines += [self.explanation, *(f"  {one.status:<12} {one}" for one in shown[:_MOST_SHOWN])]
        lines += [f"  and {len(shown) - _MOST_SHOWN} more"] * (len(shown) > _MOST_SHOWN)
        return "\n".join(map(printable, filter(None, [*lines, *self.notes])))


def across_ranks(results: Sequence[GradientCheckResult]) -> GradientCheckResult:
    """The worst rank's result, which says so if others did better."""
    result = min(results, key=lambda one: _WORST_FIRST.index(one.status))
    alike = [str(rank) for rank, one in enumerate(results) if one.status == result.status]
    if len(alike) == len(results):
        return result
    note = f"This is the result of {len(alike)} of the {len(results)} ranks: {', '.join(alike[:_MOST_SHOWN])}."
    return replace(result, notes=(*result.notes, note))
