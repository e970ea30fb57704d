"""Long-lived ranks, shared by the tests because starting one takes seconds."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
import traceback
from multiprocessing.connection import wait

import numpy as np
import torch
import torch.distributed as dist


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def forkserver():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning", "pytorch_lightning", "numba", "pandas", "pytest", "hypothesis"])
    return context


def _serve(rank, world_size, port, backend, pipe):
    # With these set, a Trainer in this process joins the group instead of starting ranks of its own.
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
    )
    if backend == "nccl":  # ranks can share a GPU if NCCL takes them for hosts
        os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    torch.seed()  # forked ranks would start alike
    np.random.seed()
    multiprocessing.set_start_method("spawn", force=True)
    dist.init_process_group(backend)
    modules = 0
    while call := pickle.loads(pipe.recv_bytes()):
        if len(sys.modules) > modules + 200:
            modules = len(sys.modules)
            gc.collect()
            gc.freeze()  # or each full collection looks through all of torch and Lightning
        try:
            function, args, kwargs = call
            pipe.send_bytes(pickle.dumps((True, function(*args, **kwargs))))
        except BaseException:
            pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
    gc.unfreeze()
    dist.destroy_process_group()


class Ranks:
    """`ranks.run(function, *args)` calls a module-level function on every rank and returns the results by rank."""

    def __init__(self, world_size, backend="gloo"):
        self.world_size, self._backend = world_size, backend
        self._pipes, self._processes = [], []

    def _start(self):
        # Forked ranks share one import. The pool of two keeps what they lack: hashes and addresses that differ by rank.
        context, port = multiprocessing.get_context("spawn") if self.world_size == 2 else forkserver(), free_port()
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.world_size, port, self._backend, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, *args, **kwargs):
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            results = {}
            while len(results) < self.world_size:
                for pipe in wait([pipe for pipe in self._pipes if pipe not in results]):
                    succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert succeeded, f"rank {self._pipes.index(pipe)} failed:\n{results[pipe]}"
            return [results[pipe] for pipe in self._pipes]
        except BaseException:
            self.close(patience=0)  # the other ranks may be stuck in a collective
            raise

    def close(self, patience=15):
        for pipe in self._pipes if patience else ():
            pipe.send_bytes(pickle.dumps(None))
        for process in self._processes:
            process.join(patience)
            process.kill()
            process.join()
        self._pipes, self._processes = [], []
