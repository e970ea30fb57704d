"""torch.distributed for a launch's workers.

They join it themselves: with Ray's TorchTrainer the driver and the controller would each import torch first, and an
embedded Ray's ranks would listen on every interface.
"""

import os

import psutil
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero


def join_group(use_gpu: bool, meeting_file: str | None) -> int | None:
    """Returns the index of this worker's GPU. The ranks of an embedded Ray meet through a file, others by TCP."""
    if not use_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or the Trainer would take GPUs that Ray has not given it
    import torch
    import torch.distributed as dist

    context, address = ray.train.get_context(), ray.util.get_node_ip_address()
    rank, world_size, index = context.get_world_rank(), context.get_world_size(), None
    if use_gpu:
        from ray.train.torch import get_device

        torch.cuda.set_device(index := get_device().index)
    interface = next((name for name, its in psutil.net_if_addrs().items() if address in (a.address for a in its)), "")
    store: dist.Store
    if meeting_file:
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        store, port = dist.FileStore(meeting_file, world_size), 0
    else:
        if interface:  # gloo's own choice follows the host's name, which often stands for loopback
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        server = dist.TCPStore(address, 0, world_size, is_master=True, wait_for_workers=False) if rank == 0 else None
        address, port = broadcast_from_rank_zero(server and (address, server.port))
        store = server or dist.TCPStore(address, port, world_size)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(context.get_local_rank()),
        NODE_RANK=str(context.get_node_rank()),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
    )
    dist.init_process_group("nccl" if use_gpu else "gloo", store=store, rank=rank, world_size=world_size)
    return index
