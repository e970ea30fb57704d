"""Keeping a rank from talking to the others, which compute the loss a different number of times."""

from typing import Any

from raygrad.checking.torch_private import TorchDispatchMode
from raygrad.errors import CollectiveError


class Alone(TorchDispatchMode):
    """Raises in place of any collective.

    Attributes:
        refused: The name of the first.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.refused: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            self.refused = self.refused or func.name().rpartition(":")[2].strip("_")
            raise CollectiveError(f"{self.refused} cannot run during a gradient check.")
        return func(*args, **(kwargs or {}))
