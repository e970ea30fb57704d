"""How ranks agree that a phase of a migration went well on all of them."""

import traceback
from collections.abc import Callable
from typing import Any, Self, cast

import torch.distributed as dist

from raygrad.errors import MigrationError, RaygradError


class Voters:
    """The ranks of `group`, or this process alone. Every rank makes the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    @classmethod
    def on_host(cls, world_size: int) -> Self:
        """All ranks, in a new group that never waits for a GPU. A collective."""
        return cls(cast(dist.ProcessGroup, dist.new_group(backend="gloo")) if world_size > 1 else None)

    def gather[T](self, item: T) -> list[T]:
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item, group=self.group)
        return items

    def vote[T](self, phase: str, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it raised on any rank, MigrationError is raised on all, with one text."""
        result, failure, cause = None, None, None
        try:
            result = work()
        except Exception as error:
            failure = str(error) if isinstance(error, RaygradError) else f"{type(error).__name__}: {error}"
            # The frames hold the half-built state, which must go at once: memory may be what ran out.
            traceback.clear_frames(error.__traceback__)
            cause = error
        votes: list[tuple[Any, str | None]] = self.gather((result, failure))
        ranks_by_failure: dict[str, list[int]] = {}
        for rank, (_, text) in enumerate(votes):
            if text is not None:
                ranks_by_failure.setdefault(text, []).append(rank)
        if ranks_by_failure:
            reasons = (f"{self._name(ranks)}while {phase}: {text}" for text, ranks in ranks_by_failure.items())
            raise MigrationError("; ".join(reasons)) from cause
        return [result for result, _ in votes]

    def _name(self, ranks: list[int]) -> str:
        if len(ranks) == self.size:
            return ""
        return f"on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}, "
