"""Which rank and parameter an exploding gradient came from."""

import numpy as np

from raygrad.health.alert import Finding, some_ranks
from raygrad.health.nonfinite import first_in_backward
from raygrad.health.peers import median
from raygrad.health.series import Verdict
from raygrad.stats.step import StepFigures

# A model has many parameters, each noisier than their sum, so one alone must also outdo the rest by this much.
_ALONE = np.log(30)


def find_explosion(figures: StepFigures, verdict: Verdict) -> Finding | None:
    parameters = slice(len(figures.members))
    whole = verdict.exploded[:, -1]
    alone = verdict.exploded[:, parameters]
    if alone.any():
        alone = alone & (verdict.jump[:, parameters] - median(verdict.jump[:, parameters].T).T > _ALONE)
    rows = np.flatnonzero(whole | alone.any(axis=1))
    if not len(rows):
        return None

    # Name the parameter where the backward pass first met the jump: those after it only inherit it.
    own_rows = rows[rows > 0]
    row = own_rows[verdict.severity[own_rows].max(axis=1).argmax()] if len(own_rows) else 0
    jumps = verdict.jump[row, parameters]
    suspects = verdict.exploded[row, parameters] if whole[row] else alone[row]
    parameter = first_in_backward(suspects & (jumps >= 0.6 * jumps[suspects].max(initial=0)), figures)
    column = -1 if whole[row] or parameter is None else parameter
    subject = "The whole gradient's" if column == -1 else "That parameter's"
    detail = f"{subject} norm is {verdict.norms[row, column]:.3g}"
    if (jump := verdict.jump[row, column]) > np.log(2):
        detail += f", {np.exp(jump):.3g} times its recent level"

    # Ranks that jumped nearly as far share the blame, even if they stayed under the threshold.
    alike = np.flatnonzero(verdict.jump[1:, column] > max(0.6 * jump, np.log(2))).tolist()
    involved = sorted({*alike, *(own_rows[verdict.exploded[own_rows, column]] - 1).tolist()})
    world_size = len(verdict.norms) - 1
    if world_size > 1 and len(involved) == world_size:
        advice = "Look at the rate and the last updates."
        return Finding("explosion", "exploding gradient on every rank", None, parameter, f"{detail}. {advice}")
    own = np.nan_to_num(verdict.norms[1:, column])
    if row == 0 and own.max() > 2 * (own.sum() - own.max()):
        involved = [int(own.argmax())]  # its own series is too noisy to tell, but it outweighs all the others
    if row == 0 and len(involved) != 1:
        return Finding("explosion", "exploding averaged gradient", None, parameter, f"{detail}.")
    rank = int(row) - 1 if row else involved[0]
    others = [other for other in involved if other != rank]
    also = f" It also jumped on {some_ranks(others)}." if others else ""
    return Finding("explosion", "exploding gradient", rank, parameter, f"{detail}. Look at that batch.{also}")
