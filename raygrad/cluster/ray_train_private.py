"""Every private name of Ray Train that raygrad uses; apart from Ray's, since the relay must not import torch."""

from typing import Any

from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback


class SoleTrainer(TorchTrainer):  # type: ignore[misc, valid-type]
    """For a Ray that ends with this job. It needs no cleaner, which without a dashboard complains every second."""

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [callback for callback in callbacks if not isinstance(callback, PlacementGroupCleanerCallback)]
