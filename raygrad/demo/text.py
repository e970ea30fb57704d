"""Text that every machine with Python has: the source of its standard library."""

import sysconfig
from pathlib import Path

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader


def passages(length: int) -> Tensor:
    """[passages, length] bytes."""
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, length, length).long()


class PythonSource(L.LightningDataModule):
    def __init__(self, batch_size: int = 16, context: int = 64) -> None:
        super().__init__()
        self.batch_size, self.context = batch_size, context

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(passages(self.context + 1), self.batch_size, shuffle=True)  # type: ignore[arg-type]
