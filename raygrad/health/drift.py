"""Weights that should be equal on several ranks, and are not."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from raygrad.health.alert import Finding, some_ranks
from raygrad.stats import record
from raygrad.stats.record import Floats
from raygrad.stats.step import WeightCopy, first_replicas

_EXACT = [record.COUNT, record.MIN, record.MAX, record.ZEROS]
_KERNEL_ERROR = 2e-5


class Drift:
    def __init__(self, alike_hardware: bool, replicated: NDArray[np.bool_]) -> None:
        self._replicated = replicated
        # Different processors sum in different orders, and then equal weights give only nearly equal sums.
        self._tolerance = 0 if alike_hardware else _KERNEL_ERROR
        self._drifting = False
        self._before: list[WeightCopy] = []

    def check(self, copies: list[WeightCopy]) -> Finding | None:
        before, self._before = self._before, copies
        was_drifting, self._drifting = self._drifting, False
        if len(copies) < 2:
            return None
        records = np.stack([copy.records for copy in copies])
        first = first_replicas(copies)
        differs = self._differ(records, records[first, np.arange(first.shape[1])]) & self._replicated
        self._drifting = bool(differs.any())
        if was_drifting or not self._drifting:
            return None

        affected = differs.any(axis=0)
        parameter = int(affected.argmax())
        replicas = np.flatnonzero(first[:, parameter] == first[differs[:, parameter].argmax(), parameter])
        held = {rank: records[index, parameter] for index in replicas for rank in copies[index].ranks}
        strays = self._strays(held, parameter, before)
        others = int(affected.sum()) - 1
        detail = f"So do {others} more parameters. " if others else ""
        detail += "Look for code that changes weights or gradients on some ranks only, or for a faulty device."
        if not strays:
            what = f"weights that differ between {some_ranks(sorted(held))}"
            return Finding("replica_drift", what, None, parameter, detail)
        also = f" They also differ on {some_ranks(strays[1:])}." if strays[1:] else ""
        return Finding("replica_drift", "weights that differ from their replicas", strays[0], parameter, detail + also)

    def _differ(self, a: Floats, b: Floats) -> np.ndarray:
        scale = np.sqrt(record.squared_norm(a) / np.maximum(a[..., record.COUNT], 1))
        return (
            (a[..., _EXACT] != b[..., _EXACT]).any(axis=-1)
            | (np.abs(a[..., record.MEAN] - b[..., record.MEAN]) > self._tolerance * scale)
            | (np.abs(a[..., record.M2] - b[..., record.M2]) > 2 * self._tolerance * a[..., record.M2])
        )

    def _strays(self, held: dict[int, Floats], parameter: int, before: list[WeightCopy]) -> list[int]:
        """The ranks that the majority outvotes or, with no majority, the one that clearly moved furthest."""
        votes = Counter(row.tobytes() for row in held.values())
        common = np.frombuffer(votes.most_common(1)[0][0])
        strays = sorted(rank for rank, row in held.items() if self._differ(common, row))
        if 2 * len(strays) < len(held):
            return strays
        past = {rank: copy.records[parameter] for copy in before for rank in copy.ranks}
        if not held.keys() <= past.keys():
            return []
        moves = sorted((_distance(row, past[rank]), rank) for rank, row in held.items())
        return [moves[-1][1]] if moves[-1][0] > 2 * moves[-2][0] else []


def _distance(a: Floats, b: Floats) -> float:
    figures = record.figures(np.stack([a, b]))
    distance = sum(abs(float(np.diff(figures[name])[0])) for name in ("mean", "std", "min", "max"))
    return distance if a[record.COUNT] == b[record.COUNT] else np.inf
