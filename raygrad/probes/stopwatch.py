"""Where a step's time goes."""

import torch

from raygrad.probes import transfer
from raygrad.probes.transfer import Mark

Lap = tuple[int, Mark | None, Mark]  # the column of `StepFigures.per_rank` that it adds to, its start, its end


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: Mark | None = None
        self._laps: list[Lap] = []

    def lap(self, column: int) -> None:
        """Book the time since the last lap."""
        start, self._last = self._last, transfer.mark(self._device)
        self._laps.append((column, start, self._last))

    def lose_track(self) -> None:
        """Something else is taking time, validation say, so the next lap is unknown."""
        self._last = None

    def take(self) -> list[Lap]:
        laps, self._laps = self._laps, []
        return laps
