"""What raygrad's public callbacks share: a Trainer's callbacks all write to one run."""

import os
from pathlib import Path
from typing import Any, override

import torch
from lightning.pytorch import LightningModule, Trainer

from raygrad.callbacks.either import Callback
from raygrad.callbacks.session import Session
from raygrad.errors import NotRecordedError
from raygrad.run import Run

_LONGEST_PATH = 4096


class RunCallback(Callback):
    session: Session

    def __init__(self) -> None:
        # In shared memory: under ddp_spawn and ddp_fork the user holds the one copy of this callback that never trains.
        self._folder = torch.zeros(_LONGEST_PATH, dtype=torch.uint8, device="cpu").share_memory_()

    @property
    def run(self) -> Run:
        """The run of the current fit, or of the last."""
        folder = self._folder.numpy().tobytes().rstrip(b"\0")
        if not folder:
            raise NotRecordedError(f"This {type(self).__name__} has no run yet: one begins when training starts.")
        return Run(Path(os.fsdecode(folder)))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.session = Session.of(trainer)
            self.session.on_begin(self._remember)

    def _remember(self, folder: Path) -> None:
        self._folder.numpy()[:] = bytearray(os.fsencode(folder).ljust(_LONGEST_PATH, b"\0"))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}
