"""What the public dataclasses share: conversion to JSON, and display."""

import dataclasses
import enum
import html
import json
import math
from collections import deque
from pathlib import Path
from typing import Any

_MOST_ITEMS = 8


class Value:
    """A dataclass that converts to strict JSON, in which a number that is not finite is null."""

    def to_dict(self) -> dict[str, Any]:
        return {name: _plain(item) for name, item in self._fields().items()}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """For IPython's text, which is also how it shows the values in a list."""
        for number, line in enumerate(str(self).splitlines()):
            if number:
                printer.break_()
            printer.text(printable(line))

    def _repr_html_(self) -> str:
        left = 'style="text-align:left;padding-right:1em"'
        rows = "".join(
            f"<tr><th {left}>{name}</th><td {left}>{html.escape(printable(_shown(item)))}</td></tr>"
            for name, item in self._fields().items()
            if item is not None and _shown(item)
        )
        caption = f"<caption {left}><b>{type(self).__name__}</b></caption>"
        return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{rows}</table>'


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer a terminal or reorder the text around it."""
    return text if text.isprintable() else "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def _plain(item: Any) -> Any:
    if isinstance(item, float):
        return item if math.isfinite(item) else None
    if isinstance(item, enum.Enum):
        return item.value
    if isinstance(item, Value):
        return item.to_dict()
    if isinstance(item, Path):
        return str(item)
    if isinstance(item, list | tuple | deque):
        return [_plain(element) for element in item]
    if isinstance(item, dict):
        return {key: _plain(element) for key, element in item.items()}
    return item


def _shown(item: Any) -> str:
    if isinstance(item, float):
        return f"{item:.4g}"
    if isinstance(item, list | tuple | deque):
        texts = [_shown(element) for element in item]
        if len(texts) > _MOST_ITEMS:
            texts[_MOST_ITEMS // 2 : -_MOST_ITEMS // 2] = [f"... {len(texts) - _MOST_ITEMS} more ..."]
        return ", ".join(texts)
    return f"{item:,}" if type(item) is int else str(item)
