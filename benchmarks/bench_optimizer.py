"""One rank: DistributedAdamW's step beside torch's, on the CPU and on a GPU where there is one.

python -m benchmarks.bench_optimizer
"""

import torch

from benchmarks.common import GPT2_1_5B, GPT2_124M, hardware, print_table, random_tensors, time_interleaved
from raygrad import DistributedAdamW

# A read of the gradient for its norm; then reads of weight, gradient and both moments, and writes of three.
FLOOR_BYTES = 32


def make_steps(shapes, device, clip, default):
    """The candidates share weights and gradients, so that 1.5B parameters fit a GPU of 80 GB."""
    parameters = [torch.nn.Parameter(tensor) for tensor in random_tensors(shapes, device=device)]
    for parameter, gradient in zip(parameters, random_tensors(shapes, device=device), strict=True):
        parameter.grad = gradient
    limit = [1.0]  # sinks, since torch clips in place and each step should have to clip

    def torch_step(optimizer):
        limit[0] *= 0.999
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, limit[0])
        optimizer.step()

    def our_step():
        limit[0] *= 0.999
        if clip:
            ours.max_grad_norm = limit[0]
            ours.after_backward()
            ours.gradient_records()
        ours.step()

    ours, fused = DistributedAdamW(parameters), torch.optim.AdamW(parameters, fused=True)
    ours.measure_steps = clip
    steps = {"DistributedAdamW": our_step, "fused AdamW": lambda: torch_step(fused)}
    if default:
        plain = torch.optim.AdamW(parameters)
        steps["default AdamW"] = lambda: torch_step(plain)
    return steps


def copy_bandwidth():
    source = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_interleaved({"copy": lambda: target.copy_(source)}, calls=10)["copy"]


def report(title, shapes, device, clip, default=True, calls=1):
    seconds = time_interleaved(make_steps(shapes, device, clip, default), rounds=7, warmup=2, calls=calls)
    ours = seconds["DistributedAdamW"]
    rows = [[name, 1e3 * each, each / ours] for name, each in seconds.items()]
    if device == "cuda" and clip:
        floor = FLOOR_BYTES * sum(torch.Size(shape).numel() for shape in shapes) / copy_bandwidth()
        rows.append([f"the floor of {FLOOR_BYTES} bytes a parameter", 1e3 * floor, floor / ours])
    print_table(f"{title}, {device}, {'with' if clip else 'no'} clipping", ["", "ms", "times ours"], rows)


def main():
    print(hardware())
    torch.set_num_threads(1)
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        for clip in (False, True):
            report("2,000 tensors of 1,000 elements", [(1000,)] * 2000, device, clip, default=False, calls=10)
        report("GPT-2 124M", list(GPT2_124M.values()), device, clip=True, calls=20 if device == "cuda" else 1)
    if not torch.cuda.is_available():
        print("\nThe fused Triton step is not measured: there is no GPU.")
    elif torch.cuda.get_device_properties().total_memory < 70e9:
        print("\nGPT-2 1.5B is not measured: it needs a GPU of 80 GB.")
    else:
        report("GPT-2 1.5B", list(GPT2_1_5B.values()), "cuda", clip=True, calls=5)


if __name__ == "__main__":
    main()
