"""The callback that every Trainer gets inside `raygrad.launch`."""

from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from raygrad.callbacks.base import RunCallback
from raygrad.cluster import worker
from raygrad.errors import ConfigurationError


class Launched(RunCallback):
    """Gives the launch a run even without monitors, and tells the driver what the Trainer left."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        launched = worker.current()
        if (
            launched
            and stage == "fit"
            and (trainer.world_size, trainer.global_rank) != (launched.world_size, launched.rank)
        ):
            raise ConfigurationError(
                f"raygrad.launch started {launched.world_size} workers, but this Trainer's "
                f"{type(trainer.strategy).__name__} sees {trainer.world_size}, so they would not train together. "
                "Pass strategy=raygrad.ShardedStrategy() to the Trainer."
            )
        super().setup(trainer, pl_module, stage)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        launched, saver = worker.current(), trainer.checkpoint_callback
        path = getattr(saver, "last_model_path", "") or getattr(saver, "best_model_path", "")
        if launched and path:
            launched.outcome.checkpoint = Path(path)
