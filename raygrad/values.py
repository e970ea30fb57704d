"""What the public dataclasses share: conversion to JSON."""

import dataclasses
import enum
import json
import math
from collections import deque
from typing import Any


class Value:
    """A dataclass that converts to strict JSON, in which a number that is not finite is null."""

    def to_dict(self) -> dict[str, Any]:
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

    def to_json(self) -> str:
        return json.dumps(self.to_dict())


def _plain(item: Any) -> Any:
    if isinstance(item, enum.Enum):
        return item.value
    if isinstance(item, float) and not math.isfinite(item):
        return None
    if isinstance(item, list | tuple | deque):
        return [_plain(element) for element in item]
    if isinstance(item, dict):
        return {key: _plain(element) for key, element in item.items()}
    return item
