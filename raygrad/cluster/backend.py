"""torch.distributed for the workers of an embedded Ray, kept off the network."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import torch.distributed as dist
from ray.train.torch import TorchConfig


@dataclass
class LocalTorchConfig(TorchConfig):
    """Ranks meet through a file. Ray's own way opens torch's TCP store, which listens on every interface."""

    scratch: str = ""

    @property
    def backend_cls(self) -> type:
        return _LocalBackend


class _LocalBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: LocalTorchConfig) -> None:
        path = f"{backend_config.scratch}/ranks-{uuid.uuid4().hex}"  # anew for each restart
        worker_group.execute(_join_group, backend_config.backend, path)


def _join_group(backend: str, path: str) -> None:
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(context.get_local_rank()),
        NODE_RANK="0",
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
    )
    dist.init_process_group(backend, store=dist.FileStore(path, world_size), rank=rank, world_size=world_size)
