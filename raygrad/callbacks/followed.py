"""The Trainer's optimizers as the monitors last saw them. A migration replaces one, and unfreezing may add a group."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


@dataclass
class Followed:
    optimizer: Optimizer
    indices: list[int | None]  # of its parameters among the module's; None for one that the module did not have
    members: NDArray[np.bool_]  # for each of the module's parameters
    hooks: list[RemovableHandle]

    @classmethod
    def of(
        cls,
        optimizer: Optimizer,
        indices: list[int | None],
        parameters: int,
        before_step: Callable[..., object],
        after_step: Callable[..., None] | None,
    ) -> "Followed":
        members = np.zeros(parameters, bool)
        members[[index for index in indices if index is not None]] = True
        hooks = [optimizer.register_step_pre_hook(before_step)]  # type: ignore[arg-type]
        if after_step:
            hooks.append(optimizer.register_step_post_hook(after_step))
        return cls(optimizer, indices, members, hooks)

    def is_still(self, optimizer: Optimizer) -> bool:
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        return optimizer is self.optimizer and size == len(self.indices)

    def unhook(self) -> None:
        for hook in self.hooks:
            hook.remove()
