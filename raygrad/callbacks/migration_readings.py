"""The loss and the gradient norm that a probation judges, taken without waiting for the device until it asks."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from raygrad.migration.groups import parameters_of
from raygrad.migration.pieces import dense_local, is_sharded
from raygrad.migration.voting import Voters
from raygrad.stats import record
from raygrad.stats.measure import measure_records

_HISTORY = 32


class Readings:
    def __init__(self, voters: Voters) -> None:
        self._voters = voters
        self._steps: deque[list[torch.Tensor]] = deque(maxlen=_HISTORY)
        self._batches: list[torch.Tensor] = []
        self._squares: torch.Tensor | None = None

    def note_batch(self, outputs: Any, stepped: bool) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if torch.is_tensor(loss) and loss.numel() == 1:
            self._batches.append(loss.detach())
        if stepped:
            self._steps.append(self._batches)
            self._batches = []

    def forget(self) -> None:
        self._steps.clear()

    def note_gradients(self, optimizer: Any, scaler: Any) -> None:
        """Before the step. Replicas are counted once each, which is a constant factor that the band cannot see."""
        records, scale = optimizer.gradient_records() if is_sharded(optimizer) else None, 1.0
        if records is None:
            gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
            records = measure_records([dense_local(gradient) for gradient in gradients])
            if scaler is not None and optimizer.defaults.get("fused"):  # it unscales in its step
                scale = scaler.get_scale()
        squares = record.squared_norm(records).sum() / scale**2
        overflowed = bool(records[:, record.NONFINITE].any())
        self._squares = squares if not overflowed else squares + (math.nan if scaler is None else math.inf)

    def recent_losses(self) -> list[float]:
        """A collective: each recent step's loss, averaged over its batches and the ranks."""
        by_rank = self._voters.gather([_mean(step) for step in self._steps])
        return [loss for step in zip(*by_rank, strict=True) if (loss := _mean(step)) is not None]

    def last_step(self, skipped: bool) -> tuple[float | None, float | None, bool]:
        """A collective: the loss, the norm, and whether all ranks skipped. A scaler's overflow gives no norm."""
        own = (_mean(self._steps[-1]), 0.0 if self._squares is None else float(self._squares), skipped)
        losses, squares, skips = zip(*self._voters.gather(own), strict=True)
        norm = math.sqrt(sum(squares))
        # Beside a finite gradient, a rank whose loss is not finite has been left out by a guard.
        counted = [loss for loss in losses if loss is not None and math.isfinite(loss) and math.isfinite(norm)]
        return _mean(counted or losses), None if math.isinf(norm) else norm, all(skips)


def _mean(values: Any) -> float | None:
    known = [float(value) for value in values if value is not None]
    return sum(known) / len(known) if known else None
