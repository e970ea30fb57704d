"""Two gloo ranks: the time and the bytes that syncing gradients and updating add to a bare forward and backward.

    python -m benchmarks.bench_optimizer_ranks [loopback] [link] [small]

`link` joins two network namespaces by a 1 Gbit/s veth pair, and needs root and iproute2.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.common import gpt2_shapes, hardware, print_table, random_tensors
from raygrad import DistributedAdamW

GPT = list(gpt2_shapes(layers=6, width=512, vocabulary=11_264, context=512).values())
OURS, OURS_BF16, OURS_LOOP, OURS_DDP = (
    "raygrad, as under ShardedStrategy",
    "raygrad, bf16 gradients",
    "raygrad, no DDP wrapper",
    "raygrad under DDP",
)
DDP, ZERO, FSDP = "DDP + fused AdamW", "DDP + fused ZeroRedundancyOptimizer", "FSDP2 + fused AdamW"

# Title, shapes, rounds, candidates.
CASES = {
    "loopback": ("Loopback", GPT, 41, [OURS, OURS_BF16, OURS_LOOP, OURS_DDP, DDP, ZERO, FSDP]),
    "link": ("1 Gbit/s link", GPT, 5, [OURS, OURS_BF16, DDP, ZERO]),
    "small": ("Loopback, 2,000 tensors of 1,000 elements", [(1000,)] * 2000, 15, [OURS, OURS_LOOP, OURS_DDP, DDP]),
}


class Layer(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.weights = torch.nn.ParameterList(tensors)

    def forward(self, x):
        return sum(
            (weight.view(-1, weight.shape[-1]) @ x[: weight.shape[-1]]).square().sum() for weight in self.weights
        )


class Model(torch.nn.Module):
    """Uses each weight once, so that forward and backward are too short to hide the exchange behind."""

    def __init__(self, shapes):
        super().__init__()
        tensors = random_tensors(shapes)
        self.layers = torch.nn.ModuleList(Layer(tensors[start : start + 12]) for start in range(0, len(tensors), 12))

    def forward(self, x):
        return sum(layer(x) for layer in self.layers)


def make_step(name, shapes):
    """A function that takes one whole training step, with clipping."""
    model, x = Model(shapes), torch.randn(4096)
    if name == FSDP:
        for module in (*model.layers, model):
            fully_shard(module, reshard_after_forward=False)
    elif name in (DDP, ZERO, OURS_DDP):
        model = DistributedDataParallel(model)

    if name is None:
        optimizer = None
    elif name == ZERO:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, fused=True)
    elif name in (DDP, FSDP):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        dtype = torch.bfloat16 if name == OURS_BF16 else None
        optimizer = DistributedAdamW(model.parameters(), max_grad_norm=1.0, gradient_dtype=dtype)

    def step():
        loss = model(x)
        model.zero_grad()
        if name in (OURS, OURS_BF16):  # the two calls that ShardedStrategy makes
            optimizer.before_backward()
            loss.backward()
            optimizer.after_backward()
        else:
            loss.backward()
        if name in (DDP, ZERO, FSDP):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if optimizer:
            optimizer.step()

    return step


def run_rank(case, rank, folder):
    _, shapes, rounds, names = CASES[case]
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    steps = {name: make_step(name, shapes) for name in (None, *names)}
    interface = os.environ["GLOO_SOCKET_IFNAME"]
    samples = {name: [] for name in steps}
    for _ in range(2 + rounds):
        for name, step in steps.items():
            dist.barrier()
            sent, start = psutil.net_io_counters(pernic=True)[interface].bytes_sent, time.perf_counter()
            step()
            dist.barrier()
            seconds = time.perf_counter() - start
            samples[name].append((seconds, psutil.net_io_counters(pernic=True)[interface].bytes_sent - sent))
    medians = {
        name: [statistics.median(each) for each in zip(*rows[2:], strict=True)] for name, rows in samples.items()
    }
    bare = medians.pop(None)[0]
    if rank == 0:
        results = {name: (seconds - bare, sent) for name, (seconds, sent) in medians.items()}
        Path(folder, "results").write_text(json.dumps([bare, results]))
    dist.destroy_process_group()


def start_ranks(case, folder):
    def command(rank):
        return [sys.executable, "-m", __spec__.name, "--rank", case, str(rank), folder]

    if case != "link":
        return [subprocess.Popen(command(rank), env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for rank in (0, 1)]
    # Each waits in a namespace of its own, with no route out, until its end of the link is there.
    script = """echo; read _
        ip address add 10.0.0.$0/24 dev wire; ip link set wire up; ip link set lo up
        tc qdisc add dev wire root tbf rate 1gbit burst 256kb latency 20ms
        GLOO_SOCKET_IFNAME=wire exec "$@" """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ranks = [
        subprocess.Popen(["unshare", "--net", "bash", "-ec", script, str(rank + 1), *command(rank)], **pipes)
        for rank in (0, 1)
    ]
    for process in ranks:
        process.stdout.readline()
    first, second = (["name", "wire", "netns", str(process.pid)] for process in ranks)
    subprocess.run(["unshare", "--net", "ip", "link", "add", *first, "type", "veth", "peer", *second], check=True)
    for process in ranks:
        process.stdin.write(b"\n")
        process.stdin.close()
    return ranks


def report(case):
    title, shapes, _, _ = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        ranks = start_ranks(case, folder)
        try:
            if any(process.wait() for process in ranks):
                sys.exit("A rank failed.")
        finally:
            for process in ranks:
                process.kill()
        bare, results = json.loads(Path(folder, "results").read_text())
    peers = [name for name in (DDP, ZERO) if name in results]
    header = ["", "ms", *(f"times faster than {name}" for name in peers)]
    rows = [[name, 1e3 * s, *(results[peer][0] / s for peer in peers)] for name, (s, _) in results.items()]
    if case == "link":
        header += ["MB sent by a rank", "of ZeroRedundancyOptimizer's"]
        rows = [
            [*row, sent / 1e6, sent / results[ZERO][1]] for row, (_, sent) in zip(rows, results.values(), strict=True)
        ]
    millions = sum(torch.Size(shape).numel() for shape in shapes) / 1e6
    print_table(f"{title}: {millions:.0f}M parameters, less {1e3 * bare:.0f} ms of forward and backward", header, rows)


def main():
    print(hardware())
    for case in sys.argv[1:] or CASES:
        if case == "link" and os.geteuid() != 0:
            print("\nThe 1 Gbit/s link is not measured: making network namespaces needs root.")
        else:
            report(case)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_rank(sys.argv[2], int(sys.argv[3]), sys.argv[4])
    else:
        main()
