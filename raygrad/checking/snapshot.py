"""Noting what a forward pass might change, and putting it back."""

import copy
import functools
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Anything larger is taken for data, which is only read. Parameters and buffers are covered at any size.
_MOST_ITEMS, _MOST_ELEMENTS = 10_000, 1 << 22

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]


class Snapshot:
    """Of the global random generators, and of what the roots hold: attributes, containers, arrays and generators.

    Attributes:
        tensors: Those that it came across, by id. Their values are not noted.
    """

    def __init__(self, *roots: object, devices: Iterable[torch.device] = ()) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._scripted: list[tuple[nn.Module, str, Any]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._generators: list[_Accessors] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
            (torch.get_rng_state, torch.set_rng_state),
        ]
        for device in {device for device in devices if device.type != "cpu"}:
            backend = torch.get_device_module(device)
            accessors = backend.get_rng_state, backend.set_rng_state
            self._generators.append(tuple(functools.partial(one, device=device) for one in accessors))  # type: ignore[arg-type]
        waiting, seen = list(roots), set()
        while waiting:
            if id(item := waiting.pop()) not in seen:
                seen.add(id(item))
                waiting += self._note(item)
        self._states = [get() for get, _ in self._generators]

    def _note(self, item: Any) -> Iterable[object]:
        """Returns what lies within."""
        if isinstance(item, Tensor):
            if not nn.parameter.is_lazy(item) and item.numel() <= _MOST_ELEMENTS:
                self.tensors[id(item)] = item
        elif isinstance(item, dict | list | set | deque | tuple) and not isinstance(item, nn.Module):
            if len(item) <= _MOST_ITEMS:
                if not isinstance(item, tuple):
                    self._containers.append((item, dict(item) if isinstance(item, dict) else list(item)))
                return item.values() if isinstance(item, dict) else item
        elif isinstance(item, np.ndarray):
            if item.size <= _MOST_ELEMENTS and item.flags.writeable:
                self._arrays.append((item, item.copy()))
        elif accessors := _accessors_of(item):
            self._generators.append(accessors)
        elif isinstance(item, nn.Module):
            self.tensors |= {id(one): one for one in (*item.parameters(recurse=False), *item.buffers(recurse=False))}
            if isinstance(item, torch.jit.ScriptModule):  # its attributes live in C++
                named = (*item.named_parameters(recurse=False), *item.named_buffers(recurse=False))
                self._scripted += [(item, name, one) for name, one in (*named, ("training", item.training))]
                return item.children()
            return [vars(item)]
        elif _is_the_users(item.__class__) and hasattr(item, "__dict__"):
            return [vars(item)]
        return ()

    def restore(self, stand_ins: Mapping[int, Tensor] | None = None) -> None:
        """In place, so that whoever else holds a container sees it restored. `stand_ins` replace tensors, by id."""
        for container, content in self._containers:
            if not (container or content):
                continue
            if isinstance(container, dict):
                content = {key: stand_ins.get(id(one), one) for key, one in content.items()} if stand_ins else content
                # Written only if changed, as some dicts refuse to be.
                if list(container) != list(content) or any(container[key] is not one for key, one in content.items()):
                    container.clear()
                    for key, one in content.items():
                        container[key] = one
            else:
                content = [stand_ins.get(id(one), one) for one in content] if stand_ins else content
                if list(map(id, container)) != list(map(id, content)):
                    container.clear()
                    (container.update if isinstance(container, set) else container.extend)(content)
        for module, name, one in self._scripted:
            setattr(module, name, stand_ins.get(id(one), one) if stand_ins else one)
        for array, values in self._arrays:
            np.copyto(array, values)
        self.restore_generators()

    def restore_generators(self) -> None:
        for (_, put), state in zip(self._generators, self._states, strict=True):
            put(state)

    def has_drawn(self) -> bool:
        """Whether random numbers were drawn since `restore`."""
        return not all(_same(get(), state) for (get, _), state in zip(self._generators, self._states, strict=True))


def _accessors_of(item: Any) -> _Accessors | None:
    if isinstance(item, torch.Generator | np.random.RandomState):
        return item.get_state, item.set_state
    if isinstance(item, np.random.Generator):
        return lambda: copy.deepcopy(item.bit_generator.state), functools.partial(setattr, item.bit_generator, "state")
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return item.getstate, item.setstate
    return None


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(map(_same, first.values(), second.values()))
    return all(map(_same, first, second)) if isinstance(first, tuple) else np.array_equal(first, second)


@functools.cache
def _is_the_users(kind: type) -> bool:
    """A library's objects, such as a Trainer or a logger, may be in use by other threads and are left alone."""
    if kind is types.SimpleNamespace or kind.__module__ == "__main__":
        return not issubclass(kind, type)
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_ours = kind.__module__.partition(".")[0] == "raygrad"
    return file is not None and not (file.startswith(_LIBRARIES) or is_ours or issubclass(kind, type))
