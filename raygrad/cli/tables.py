"""A run's figures as tables for the terminal. Names go in as Text, so that none is read as markup."""

import math
from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from raygrad.run import Run


def layers(run: Run) -> Table:
    # A layer is a numbered block, or else a module at the top.
    names = dict.fromkeys(".".join(_up_to_number(name.split("."))) for name in run.parameters)
    rows = []
    for name in names:
        gradients, weights = run.gradients(name), run.weights(name)
        norms = gradients.average_norm, gradients.max_norm, gradients.explosion_count
        rows.append((name, weights.count, weights.std, weights.min, weights.max, *norms))
    return _table("Layers", ("layer", "weights", "std", "min", "max", "grad norm", "largest", "spikes"), rows)


def ranks(run: Run) -> Table:
    history = run.history("rank")
    recent = history[history["step"] > history["step"].max() - 100].groupby("rank").mean()
    rows = []
    for rank, mean in zip(recent.index.tolist(), recent.to_dict("records"), strict=True):
        gradients = run.gradients(rank=rank)
        times = (1000 * mean[f"{part}_seconds"] for part in ("data", "compute", "wait", "update"))
        rows.append((rank, mean["loss"], gradients.average_norm, gradients.max_norm, *times))
    header = ("rank", "loss", "own grad norm", "largest", "data ms", "compute ms", "wait ms", "update ms")
    return _table("Ranks, over the last 100 steps", header, rows)


def _up_to_number(path: list[str]) -> list[str]:
    return path[: next((depth + 1 for depth, part in enumerate(path[:-1]) if part.isdigit()), 1)]


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def _cell(value: object) -> Text:
    if isinstance(value, float):
        return Text("-" if math.isnan(value) else f"{value:.3g}")
    return Text(f"{value:,}" if isinstance(value, int) else str(value))
