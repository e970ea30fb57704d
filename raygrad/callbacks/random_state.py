"""One rank's random generators, in a form that loads with weights_only=True."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from raygrad.lightning_private import WRAPPED_SAMPLER

RandomState = dict[str, Any]

# The last two lead through Lightning's DistributedSamplerWrapper.
_WAYS_TO_GENERATORS = ("generator", "batch_sampler", "sampler", "dataset", WRAPPED_SAMPLER)


def capture(device: torch.device, loaders: Sequence[Any]) -> RandomState:
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, keys.tolist(), *rest),  # type: ignore[attr-defined]
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "loaders": [generator.get_state() for loader in loaders for generator in _generators(loader)],
    }


def restore(state: RandomState, device: torch.device, loaders: Sequence[Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
    generators = (generator for loader in loaders for generator in _generators(loader))
    for generator, saved in zip(generators, state["loaders"], strict=False):
        generator.set_state(saved)


def changed(before: RandomState, after: RandomState) -> set[str]:
    """Which of the global generators."""
    names = {name for name in ("python", "numpy") if before[name] != after[name]}
    return names if torch.equal(before["torch"], after["torch"]) else names | {"torch"}


def _generators(owner: object) -> Iterator[torch.Generator]:
    for name in _WAYS_TO_GENERATORS:
        part = getattr(owner, "__dict__", {}).get(name)
        if isinstance(part, torch.Generator):
            yield part
        elif part is not None and (name != "dataset" or isinstance(owner, DataLoader | Sampler)):
            yield from _generators(part)
