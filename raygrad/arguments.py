"""Checks of arguments, each of which returns the value that it was given, and the arguments of users' functions."""

import inspect
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any

from raygrad.errors import ConfigurationError


def number(name: str, value: float, least: float = 0, above: float | None = None) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (value >= least if above is None else value > above)):
        bound = f"of at least {least}" if above is None else f"above {above}"
        raise ConfigurationError(f"{name}={value!r} cannot work: give a number {bound}.")
    return float(value)


def count(name: str, value: int | None) -> int | None:
    return None if value is None else required_count(name, value, otherwise=", or None")


def required_count(name: str, value: int, least: int = 1, otherwise: str = "") -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ConfigurationError(f"{name}={value!r} cannot work: give a whole number of at least {least}{otherwise}.")
    return value


def function(name: str, value: Callable[[Any], Any] | None, takes: str) -> Callable[[Any], Any] | None:
    if value is not None and not callable(value):
        raise ConfigurationError(f"{name}={value!r} cannot work: give a function that takes {takes}.")
    return value


def taken_by(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Its annotations may name what only a type checker imports."""
    if sys.version_info < (3, 14):  # see target-version in pyproject.toml
        return inspect.signature(function).parameters
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
