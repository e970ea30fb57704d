"""Getting the orders that reach rank 0 to every rank at one step, with no rank waiting while there are none."""

from typing import Any

import torch
import torch.distributed as dist

from raygrad.migration.voting import Voters


class Mailbox[T]:
    """Each round starts a broadcast of how many orders there are, and reads the one that the round before started."""

    def __init__(self, voters: Voters) -> None:
        self.voters = voters
        self.orders: list[T] = []
        """On rank 0: those that the ranks have not been given yet."""
        self._count = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._broadcast: Any = None

    def round(self) -> list[T]:
        """Every rank calls this after each optimizer step, and gets the same orders."""
        if self.voters.size == 1:
            return self._take(len(self.orders))
        count = self._finish_broadcast()
        announced = self._take(count) if count else []
        self._count.fill_(len(self.orders))
        self._broadcast = dist.broadcast(self._count, group_src=0, group=self.voters.group, async_op=True)
        return announced

    def close(self) -> list[T]:
        """Every rank calls this once, and gets all that is left."""
        self._finish_broadcast()
        return self._take(len(self.orders))

    def _finish_broadcast(self) -> int:
        broadcast, self._broadcast = self._broadcast, None
        if broadcast is None:
            return 0
        broadcast.wait()  # over long since: the ranks have exchanged a step's gradients in the meantime
        return int(self._count)

    def _take(self, count: int) -> list[T]:
        taken, self.orders = self.orders[:count], self.orders[count:]
        return self.voters.gather(taken)[0]
