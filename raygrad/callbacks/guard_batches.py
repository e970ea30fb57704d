"""Keeping a step's batches until its verdict is read, and saving those that were at fault."""

import copy
import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from raygrad.callbacks import random_state
from raygrad.cluster import worker
from raygrad.log import logger
from raygrad.probes.batches import tensors_in
from raygrad.store import files

_MOST_FILES = 100  # for each rank and fit


class BatchKeeper:
    def __init__(self, rank: int, device: torch.device) -> None:
        self.of_this_step: list[dict[str, Any]] = []
        self._rank, self._device = rank, device
        self._files_left = _MOST_FILES

    def keep(self, batch: Any, batch_idx: int, epoch: int) -> None:
        """A copy, since `training_step` may change the batch."""
        if not self._files_left:
            return
        try:
            # deepcopy would take the whole storage of a view.
            clones = {id(tensor): tensor.detach().clone() for tensor in tensors_in(batch)}
            kept = {"batch": copy.deepcopy(batch, clones), "batch_idx": batch_idx, "epoch": epoch}
            self.of_this_step.append(kept | {"random_state": random_state.capture(self._device, ())})
        except Exception as error:
            self._give_up(error)

    def save(self, batches: list[dict[str, Any]], step: int, folder: Path) -> None:
        if not (self._files_left and batches):
            return
        self._files_left -= 1
        path, content = folder / "batches" / f"step-{step}-rank-{self._rank}.pt", io.BytesIO()
        try:
            torch.save(move_data_to_device(batches, torch.device("cpu")), content)
            worker.beside_run_folder(files.write_bytes, path, content.getvalue())
        except Exception as error:
            self._give_up(error)
        else:
            logger.info("The batch of step %d on rank %d is saved as %s", step, self._rank, path)

    def _give_up(self, error: Exception) -> None:
        self._files_left = 0
        logger.warning("SpikeGuard saves no more batches on rank %d: %r. Training goes on.", self._rank, error)
