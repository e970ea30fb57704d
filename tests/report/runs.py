"""Runs with planted faults, written by the real aggregator and detectors from made-up figures."""

from pathlib import Path

import numpy as np

from raygrad import Run
from raygrad.stats.step import LOSS, Action, Clue
from raygrad.store import attempts
from tests.aggregation.steps import whole_step, write_run

STORED = Path(__file__).parent / "format-1"
RANKS = 3
# Markup for rich, a terminal, HTML, Jinja and plotly, and a mark that reverses the text after it.
HOSTILE = '[red]x[/]\x1b[2J</script><img src=x onerror="window.hit=1"><a href="http://localhost:9/">{{7*7}}&amp;\u202e'
SPELLED_OUT = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


def step(number, spike=None, nan=None, did=()):
    """`spike` and `nan` are the rank at fault, in the first parameter. `did` has (kind, what, rank) of the guard."""
    own = np.random.default_rng(number).lognormal(0, 0.05, (RANKS, 3))
    if spike is not None:
        own[spike, 0] *= 1000
    if nan is not None:
        own[nan, 0] = np.inf
    figures = whole_step(number, own)
    figures.per_rank[:, LOSS] = 1 + 1 / (number + 1)
    figures.clues = {} if nan is None else {nan: Clue(first_nonfinite=0)}
    figures.actions = [Action(kind, what, rank, "So it went.") for kind, what, rank in did]
    return figures


def written(folder, count=40, faults=(), state="finished", **options):
    """`faults` has the arguments of `step` by step."""
    write_run(folder, [step(number, **dict(faults).get(number, {})) for number in range(count)], RANKS, **options)
    if state != "running":
        attempts.end(folder, 0, state, count)
    return Run.open(folder)


def with_hostile_names(folder):
    shapes = {HOSTILE: [2, 2], "<b>b</b>": [2], "c": [2, 2]}
    return written(folder / "<i>[bold]run", faults={20: {"spike": 1}}, shapes=shapes)
