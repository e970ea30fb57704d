"""The statistics kernel beside its peers: python -m benchmarks.bench_statistics [SECTION ...]"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import torch

from benchmarks.common import GPT2_1_5B, GPT2_124M, gpt2_shapes, hardware, print_table, random_tensors, time_interleaved
from raygrad import measure
from raygrad.stats.histogram import histogram
from raygrad.stats.measure import measure_records


def eager_figures(tensor):
    values = tensor[tensor.isfinite()].float()
    std, mean = torch.std_mean(values, correction=0)
    return mean, std, *values.aminmax(), (values.abs() < 1e-8).sum(), values.norm(), tensor.numel() - len(values)


def unmasked_figures(values):
    """What a tuned eager version would do for finite tensors: the same figures, but wrong once one is NaN."""
    return *torch.std_mean(values, correction=0), *values.aminmax(), (values.abs() < 1e-8).sum()


def masked_figures(values):
    """The same figures with no data-dependent shape, so that torch.compile can fuse them."""
    finite = values.isfinite()
    count = finite.sum()
    mean = values.where(finite, 0).sum() / count
    m2 = (values - mean).where(finite, 0).square().sum()
    low, high = values.where(finite, torch.inf).min(), values.where(finite, -torch.inf).max()
    return count, mean, m2, low, high, (values.abs() < 1e-8).sum()


def lightning_grad_norm(tensors):
    from lightning.pytorch.utilities import grad_norm

    module = torch.nn.ParameterList(tensors)
    for parameter, tensor in zip(module, tensors, strict=True):
        parameter.grad = tensor
    return lambda: grad_norm(module, 2)


def wandb_watch(tensors):
    """The function that wandb.watch calls for each tensor, logging to nowhere: no run starts."""
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
    import wandb
    from wandb.integration.torch.wandb_torch import TorchHistory

    wandb.run = SimpleNamespace(_log=lambda *_, **__: None)
    history = TorchHistory()
    return lambda: [history.log_tensor_stats(tensor, "name") for tensor in tensors]


def peers(device):
    tensors = random_tensors(GPT2_124M.values(), device=device)
    named, flat = dict(zip(GPT2_124M, tensors, strict=True)), torch.cat([tensor.flatten() for tensor in tensors])
    compiled = torch.compile(masked_figures)
    quick = {
        "measure_records": lambda: measure_records(tensors),
        "raygrad.measure": lambda: measure(named),
        "sum() of each tensor": lambda: [tensor.sum() for tensor in tensors],
        "Lightning grad_norm (norms only)": lightning_grad_norm(tensors),
        "torch.compile, one flat buffer": lambda: compiled(flat),
        "raygrad's histogram": lambda: histogram(tensors),
    }
    slow = {
        "Eager torch, no NaN handling": lambda: [unmasked_figures(tensor) for tensor in tensors],
        "Eager torch, same figures": lambda: [eager_figures(tensor) for tensor in tensors],
        "wandb.watch's statistics": wandb_watch(tensors),
    }
    seconds = time_interleaved(quick) | time_interleaved(slow, rounds=3)
    rows = [(name, 1e3 * value, value / seconds["measure_records"]) for name, value in seconds.items()]
    print_table(f"GPT-2 124M in fp32 on {device}", ["Work", "ms", "Times measure_records"], rows)


def varied_inputs(device):
    def gpt2(dtype=torch.float32):
        return random_tensors(GPT2_124M.values(), dtype, device)

    def with_nan(tensor):
        tensor.view(-1)[::1000] = torch.nan
        return tensor

    yield "GPT-2 124M, fp32", gpt2()
    yield "bf16", gpt2(torch.bfloat16)
    yield "fp16", gpt2(torch.float16)
    yield "fp64", gpt2(torch.float64)
    yield "Half zeros", [tensor.relu_() for tensor in gpt2()]
    yield "Mean 1000", [tensor.add_(1000) for tensor in gpt2()]
    yield "A NaN in every 1,000", [with_nan(tensor) for tensor in gpt2()]
    yield "Unaligned views", [tensor.view(-1)[1:] for tensor in gpt2()]
    yield "One tensor of 268M", random_tensors([(1 << 18, 1024)], device=device)
    yield "5,000 tensors of 100", random_tensors([(100,)] * 5000, device=device)
    yield "52 tensors, 0.5M in all", random_tensors(gpt2_shapes(4, 96, 256, 128).values(), device=device)
    kernels = random_tensors([(128, 128, 3, 3)] * 200, device=device)
    yield "200 channels-last kernels", [kernel.to(memory_format=torch.channels_last) for kernel in kernels]
    if device == "cuda":
        yield "GPT-2 1.5B, fp32", random_tensors(GPT2_1_5B.values(), device=device)
    yield "GPT-2 1.5B, bf16", random_tensors(GPT2_1_5B.values(), torch.bfloat16, device)


def beside_sum(tensors):
    work = {"ours": lambda: measure_records(tensors), "sum": lambda: [tensor.sum() for tensor in tensors]}
    seconds = time_interleaved(work, calls=3)
    return 1e3 * seconds["ours"], 1e3 * seconds["sum"], seconds["ours"] / seconds["sum"]


def cpu_inputs():
    rows = [(name, *beside_sum(tensors)) for name, tensors in varied_inputs("cpu")]
    print_table("Other inputs on cpu", ["Input", "measure_records, ms", "sum(), ms", "Ratio"], rows)


def device_and_host_seconds(function, calls=20):
    """The calls queue behind other work, as in a training step, so that the GPU never waits for the host."""
    function()
    busy = torch.ones(8192, 8192, device="cuda")
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(20):
        busy @ busy
    start.record()
    began = time.perf_counter()
    for _ in range(calls):
        function()
    host = time.perf_counter() - began
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / calls, host / calls


def gpu():
    source, target = torch.empty(2, 1 << 30, dtype=torch.uint8, device="cuda")
    bandwidth = 2 * source.nbytes / device_and_host_seconds(lambda: target.copy_(source))[0]
    rows = []
    for name, tensors in varied_inputs("cuda"):
        device, host = device_and_host_seconds(lambda tensors=tensors: measure_records(tensors))
        floor = sum(tensor.nbytes for tensor in tensors) / bandwidth
        rows.append((name, 1e3 * device, 1e3 * floor, device / floor, 1e3 * host))
    header = ["Input", "GPU, ms", "One read, ms", "Ratio", "Host, ms"]
    print_table(f"measure_records on cuda; a copy moves {bandwidth / 1e9:,.0f} GB/s", header, rows)
    peers("cuda")


def start_up():
    code = (
        "import time, torch; start = time.perf_counter(); "
        "import raygrad; raygrad.WeightStats.of(torch.ones(9)); print(time.perf_counter() - start)"
    )
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        rows = [
            (name, float(subprocess.check_output([sys.executable, "-c", code], env=environment)))
            for name in ("Empty", "Filled")
        ]
    print_table("From importing raygrad to the first result, on cpu", ["Numba's cache", "s"], rows)


def main():
    sections = {"peers": lambda: peers("cpu"), "inputs": cpu_inputs, "start": start_up}
    if torch.cuda.is_available():
        sections["gpu"] = gpu
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; all by default")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"cannot run {', '.join(unknown)} here; choose from {', '.join(sections)}")
    torch.set_num_threads(arguments.threads)
    print(f"{hardware()}, {arguments.threads} thread(s)")
    for name in arguments.sections or sections:
        sections[name]()


if __name__ == "__main__":
    main()
