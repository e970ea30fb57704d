"""Where the tests' Trainers train: on the CPU and gloo, or with TEST_DEVICE=cuda on one GPU and NCCL."""

import os

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision

DEVICE = os.environ.get("TEST_DEVICE", "cpu")


def placement():
    """The Trainer's options for this process's group. On the GPU each rank poses as a host, since they share it."""
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    return {"accelerator": DEVICE, "devices": 1} | {"devices" if DEVICE == "cpu" else "num_nodes": world_size}


def scaled_fp16(*arguments, **options):
    """Lightning's plugin, with a GradScaler of these arguments."""
    return MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, *arguments, **options))
