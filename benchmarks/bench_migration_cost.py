"""What a migration costs on GPT-2 124M: the pause, beside a training step and a restart, and the extra memory."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import raygrad
from benchmarks.common import hardware, print_table
from raygrad.migration.registry import adapter_named
from raygrad.optim.handover import shard_in_place

PAIRS = ("adamw:lion", "adamw:sgd", "adamw:nadam", "adamw:adafactor", "adamw:muon", "sgd:adamw")
TOKENS = 256
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class GPT2(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(50257, 768), torch.nn.Embedding(1024, 768)
        layers = (torch.nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True) for _ in range(12))
        self.blocks, self.head = torch.nn.Sequential(*layers), torch.nn.Linear(768, 50257, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        hidden = self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
        return torch.nn.functional.cross_entropy(self.head(hidden)[0], tokens[0].roll(-1))


def seconds(function):
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    function()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_bytes(function):
    """The most that torch's allocator holds during the call, beyond what it held before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return function(), torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return result, changes.cumsum(0).max().item()


def restart(model, optimizer, folder):
    """Save, start Python, import torch and Lightning, build the model and load: no cluster, data or warm-up."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if ranks > 1:
        optimizer.consolidate_state_dict()
    if rank == 0:
        torch.save((model.state_dict(), optimizer.state_dict()), Path(folder, "run.pt"))
    if ranks > 1:
        dist.barrier()
    command = ["--load", folder, "--rank", str(rank), "--ranks", str(ranks)]
    subprocess.run([sys.executable, "-m", __spec__.name, *command], check=True)


def load(folder, rank, ranks):
    import lightning  # noqa: F401

    if ranks > 1:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{folder}/restarted", rank=rank, world_size=ranks)
    weights, state = torch.load(Path(folder, "run.pt"))
    model = GPT2().to(DEVICE, weights["head.weight"].dtype)
    model.load_state_dict(weights)
    (raygrad.DistributedAdamW if ranks > 1 else torch.optim.AdamW)(model.parameters()).load_state_dict(state)
    if ranks > 1:
        dist.barrier()
    os._exit(0)  # a restarted run would go on, and not tear down


def masters(optimizer):
    return [piece.master for piece in getattr(optimizer, "pieces", ()) if piece.master is not None]


def measure(pairs, dtype, folder):
    torch.manual_seed(0)
    model, tokens = GPT2().to(DEVICE, getattr(torch, dtype)), torch.randint(50257, (1, TOKENS), device=DEVICE)
    sharded, optimizers, rows = dist.is_initialized(), {}, []

    def step(optimizer):
        optimizer.zero_grad()
        model(tokens).backward()
        optimizer.step()

    for source in dict.fromkeys(("adamw", *(pair.split(":")[0] for pair in pairs))):
        adapter = adapter_named(source)
        fused = {"fused": True} if "fused" in adapter.arguments() else {}
        optimizer = adapter.optimizer_class(model.parameters(), lr=1e-5, **fused, **adapter.defaults)
        step(optimizers.setdefault(source, shard_in_place(optimizer) if sharded else optimizer))
    one_step = min(seconds(lambda: step(optimizers["adamw"])) for _ in range(2))
    restarting = seconds(lambda: restart(model, optimizers["adamw"], folder))
    for pair in pairs:
        source, target = pair.split(":")

        def switch(source=source, target=target):
            return raygrad.migrate(optimizers[source], target, model=model)[0]

        pause = statistics.median(seconds(switch) for _ in range(3))
        new, peak = peak_bytes(switch)
        state = sum(value.nbytes for entry in new.state.values() for value in entry.values())
        shared = {master.data_ptr() for master in masters(optimizers[source])}
        state += sum(master.nbytes for master in masters(new) if master.data_ptr() not in shared)
        del new
        rows.append(
            [f"{source} to {target}", pause, pause / one_step, restarting / pause, state / 1e6, (peak - state) / 1e6]
        )
    header = ["Switch", "Pause, s", "In steps", "Restart over pause", "New state, MB", "Peak beyond it, MB"]
    if not sharded or dist.get_rank() == 0:
        print(hardware())
        print_table(
            f"A step on {TOKENS} tokens: {one_step:.2f} s. Save, restart and load: {restarting:.1f} s.", header, rows
        )


def on_rank(rank, ranks, folder, pairs, dtype):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    measure(pairs, dtype, folder)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", default=PAIRS)
    parser.add_argument("--ranks", type=int, default=1, help="above 1, the optimizers are sharded over gloo")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="of the weights")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--load", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        load(arguments.load, arguments.rank, arguments.ranks)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.ranks == 1:
            measure(arguments.pairs, arguments.dtype, folder)
        else:
            settings = (arguments.ranks, folder, arguments.pairs, arguments.dtype)
            torch.multiprocessing.spawn(on_rank, settings, arguments.ranks)


if __name__ == "__main__":
    main()
