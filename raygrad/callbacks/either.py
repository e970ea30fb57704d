"""Lightning comes as two packages with the same contents, and each Trainer accepts only its own package's classes."""

from typing import Any, Self

import lightning.pytorch
import pytorch_lightning


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
    """A callback for a Trainer of either package."""

    # Read by ShardedStrategy, which keeps the full all-reduce for callbacks that may touch `.grad`.
    leaves_gradients_alone = True


class Attendant(Callback):
    """One that the public callbacks add to their Trainer, and share."""

    def __reduce__(self) -> Any:
        """A copy has no part in the fit. A loader's worker gets one, if its dataset leads to the Trainer."""
        return type(self), ()

    @classmethod
    def added_to(cls, trainer: Any) -> Self:
        """The Trainer's callback of this class, which is put ahead of all others if it has none."""
        for callback in trainer.callbacks:
            if isinstance(callback, cls):
                return callback
        trainer.callbacks = [cls(), *trainer.callbacks]  # a new list, since Lightning is looping over the old one
        return cls.added_to(trainer)


def is_a(instance: object, *class_names: str) -> bool:
    """`isinstance` for one of Lightning's classes, from either package."""
    return any(parent.__name__ in class_names for parent in type(instance).__mro__)


def holds_whole_model(strategy: object) -> bool:
    """On every rank. DeepSpeed's is a DDPStrategy too."""
    return is_a(strategy, "SingleDeviceStrategy", "DDPStrategy") and not is_a(strategy, "DeepSpeedStrategy")
