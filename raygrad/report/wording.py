"""Numbers and counts as they are written for people."""

import math


def number(value: float) -> str:
    """A missing figure is a dash. Infinity stands for a NaN or an infinity, as it does in the run folder."""
    if not math.isfinite(value):
        return "-" if math.isnan(value) else "not finite"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e6 else f"{value:.3g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def series(items: list[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
