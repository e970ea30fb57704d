"""`convert`, the gradient check and the demo, through each of their interfaces."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import raygrad
from benchmarks import turns
from benchmarks.bench_migration_cost import GPT2
from benchmarks.common import hardware, print_table, quiet_down, time_interleaved
from raygrad.demo.gpt import GPT

CONFIG = Path(__file__).parents[1] / "configs" / "gpt.yaml"


def python(*arguments, cwd=None):
    subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, check=True)


def converting(model, folder):
    source, output = folder / "adamw.pt", folder / "lion.pt"
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, source)
    copying = f"import torch; torch.save(torch.load({str(source)!r}), {str(output)!r})"
    ways = {
        "raygrad.convert": partial(raygrad.convert, source, "lion", output),
        "torch.load and torch.save": lambda: torch.save(torch.load(source), output),
        "raygrad convert": partial(python, "-m", "raygrad", "convert", source, "--to", "lion", "--output", output),
        "a program that loads and saves": partial(python, "-c", copying),
    }
    seconds = time_interleaved({name: lambda way=way: (way(), output.unlink()) for name, way in ways.items()}, 3)
    return {"MB": source.stat().st_size / 1e6} | seconds


def checking():
    batch = torch.randint(256, (16, 65))
    ways = {
        "a fit of one step": lambda: turns.fit(GPT(), batch, 1, [], accelerator="cpu"),
        "the same with GradientCheck": lambda: turns.fit(GPT(), batch, 1, [raygrad.GradientCheck()], accelerator="cpu"),
        "raygrad check": partial(python, "-m", "raygrad", "check", CONFIG),
        "a program that imports Lightning": partial(python, "-c", "import lightning"),
    }
    print_table("Checking the demo's GPT", ["", "s"], time_interleaved(ways, 1).items())


def main():
    quiet_down()
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        rows = {title: converting(model(), Path(name)) for title, model in (("demo", GPT), ("GPT-2 124M", GPT2))}
        print_table("AdamW to Lion, s", ["checkpoint", *rows["demo"]], [[key, *rows[key].values()] for key in rows])
        checking()
        demo = {"raygrad demo": partial(python, "-m", "raygrad", "demo", cwd=name)}
        print_table("The demo", ["", "s"], time_interleaved(demo, 1, warmup=0).items())


if __name__ == "__main__":
    main()
