"""A rank that stopped, and where each rank was last seen."""

from typing import NamedTuple

from raygrad.health.alert import Finding, some_ranks

FINISHED = "finished"

# Start-up, and compiling in the first step, may take this many timeouts.
_FIRST_STEP = 5
_ANSWER_SECONDS = 5.0  # a live process reports every second, even if its training thread hangs


class Place(NamedTuple):
    phase: str
    step: int
    epoch: int
    batch_idx: int
    # Training batches begun, and phases entered since. Ranks go through the same ones, so the least is furthest behind.
    progress: tuple[int, int]


class Silence:
    """Times are in seconds on any one clock."""

    def __init__(self, world_size: int, timeout: float) -> None:
        self._world_size = world_size
        self._timeout = timeout
        self._places: dict[int, Place] = {}
        self._heard: dict[int, float] = {}
        self._moved_at = 0.0
        self._stepped = False
        self._reported = False

    def hear(self, places: dict[int, Place], now: float) -> None:
        for rank, place in places.items():
            self._stepped |= place.progress[0] > 1
            if self._places.get(rank) != place:
                self._moved_at, self._reported = now, False
            self._places[rank], self._heard[rank] = place, now

    def all_finished(self) -> bool:
        return sum(place.phase == FINISHED for place in self._places.values()) == self._world_size

    def check(self, now: float) -> tuple[Finding, Place] | None:
        still = now - self._moved_at
        if self._reported or still < self._timeout * (1 if self._stepped else _FIRST_STEP):
            return None
        running = {rank: place for rank, place in self._places.items() if place.phase != FINISHED}
        if not running:
            return None
        self._reported = True

        deadline = max(self._heard.values()) - min(_ANSWER_SECONDS, still / 2)
        mute = [rank for rank in running if self._heard[rank] < deadline]
        least = min(place.progress for place in running.values())
        behind = sorted(mute or [rank for rank, place in running.items() if place.progress == least])
        seen: dict[str, list[int]] = {}
        for rank, place in sorted(self._places.items()):
            seen.setdefault(f"{place.phase}, step {place.step}", []).append(rank)
        detail = "Its process no longer answers. " if mute else ""
        detail += "Last seen: " + "; ".join(f"{some_ranks(ranks)} in {where}" for where, ranks in seen.items()) + "."
        all_alike = len(behind) == self._world_size > 1
        what = f"no progress for {still:.0f} s" + " on every rank" * all_alike
        return Finding("silent_rank", what, None if all_alike else behind[0], None, detail), running[behind[0]]
