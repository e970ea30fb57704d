"""What the benchmarks share: model shapes, interleaved timing and printing."""

import logging
import os
import platform
import statistics
import time
import warnings
from pathlib import Path

import torch


def gpt2_shapes(layers=12, width=768, vocabulary=50257, context=1024):
    """Parameter shapes by name, with the head tied to the embedding."""
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (context, width)}
    block = {
        "ln_1": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (4 * width, width),
        "mlp.c_proj": (width, 4 * width),
    }
    modules = {f"h.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    for name, shape in (modules | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


GPT2_124M = gpt2_shapes()
GPT2_1_5B = gpt2_shapes(layers=48, width=1600)


def random_tensors(shapes, dtype=torch.float32, device="cpu", std=0.02):
    """A seeded normal tensor for each of an iterable of shapes."""
    generator = torch.Generator(device).manual_seed(0)
    return [torch.empty(shape, device=device).normal_(0, std, generator=generator).to(dtype) for shape in shapes]


def time_interleaved(candidates, rounds=9, warmup=1, calls=1):
    """Median seconds a call for each of {name: function}.

    The candidates take turns, so that a change in the machine's load hits them alike. Each turn is `calls` calls in
    a row, and ends when the GPU, if one is in use, has finished.
    """
    seconds = {name: [] for name in candidates}
    for _ in range(warmup + rounds):
        for name, function in candidates.items():
            start = settled_clock()
            for _ in range(calls):
                function()
            seconds[name].append((settled_clock() - start) / calls)
    return {name: statistics.median(times[warmup:]) for name, times in seconds.items()}


def settled_clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def quiet_down():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # the actors get the other core


def hardware():
    """One line that names the machine and the versions."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"{cpu} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores, {gpu}, "
        f"torch {torch.__version__}, Python {platform.python_version()}"
    )


def print_table(title, header, rows):
    """Print a Markdown table. Floats get three significant digits, or all that stand before the point."""
    cells = [header, *([_format(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}\n")
    for row in (cells[0], ["-" * width for width in widths], *cells[1:]):
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)


def _format(cell):
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
    return str(cell)
