"""The demo's launch: two workers train the GPT, one meets a fault, and halfway the driver asks for Lion."""

import contextlib
import math
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import raygrad
from raygrad.store.manifest import FILE_NAME, new_name

WORKERS = 2
FAULTY_RANK, FAULTY_LAYER = 1, "blocks.2.attn.qkv"


def fault_step(steps: int) -> int:
    return steps // 4


def train(steps: int, use_gpu: bool) -> None:
    import lightning as L  # here, since only the workers need it

    from raygrad.demo.fault import NaNInBackward
    from raygrad.demo.gpt import GPT
    from raygrad.demo.text import PythonSource

    warnings.filterwarnings("ignore", ".*does not have many workers")  # the text is in memory
    warnings.filterwarnings("ignore", ".*LeafSpec")  # between Lightning and torch
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        accelerator="gpu" if use_gpu else "cpu",
        strategy=raygrad.ShardedStrategy(),
        callbacks=[
            raygrad.GradientMonitor(histogram_interval=steps // 10),
            raygrad.WeightMonitor(update_interval=10, histogram_interval=steps // 10),
            raygrad.SpikeGuard(),
            raygrad.OptimizerMigration(),
            NaNInBackward(fault_step(steps), FAULTY_RANK, FAULTY_LAYER),
        ],
        gradient_clip_val=1.0,
        max_epochs=1,
        limit_train_batches=steps,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(GPT(), PythonSource())


def run(steps: int, storage_path: Path) -> raygrad.Run:
    import torch

    use_gpu, name = torch.cuda.device_count() >= WORKERS, new_name()
    threading.Thread(target=_ask_for_lion, args=(storage_path / name, steps // 2), daemon=True).start()
    raygrad.launch(
        partial(train, steps, use_gpu), num_workers=WORKERS, use_gpu=use_gpu, storage_path=storage_path, name=name
    )
    return raygrad.Run.open(storage_path / name)


def _ask_for_lion(folder: Path, step: int) -> None:
    """As anyone could from another shell. Rank 0 prints the report."""
    while not (folder / FILE_NAME).exists():
        time.sleep(0.02)
    with contextlib.suppress(raygrad.MigrationError):  # as after Ctrl-C; the launch says what has happened
        raygrad.Run.open(folder).migrate("lion", step=step, timeout=math.inf)
