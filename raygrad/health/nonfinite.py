"""Where values that are not finite began."""

import numpy as np
from numpy.typing import NDArray

from raygrad.health.alert import Finding, some_ranks
from raygrad.stats import record
from raygrad.stats.record import Floats
from raygrad.stats.step import StepFigures


def is_overflow(figures: StepFigures) -> bool:
    """Whether an infinite gradient now would be a loss scaler's routine probing. At scale 1 it has nowhere to go."""
    return (figures.loss_scale or 0) > 1 and not any(clue.forward_failed for clue in figures.clues.values())


def in_gradients(figures: StepFigures, averaged_norms: Floats) -> Finding | None:
    if is_overflow(figures):
        return None
    clues = {
        rank: clue for rank, clue in figures.clues.items() if clue.forward_failed or clue.first_nonfinite is not None
    }
    earliest = min((clue.micro_batch for clue in clues.values()), default=0)
    clues = {rank: clue for rank, clue in clues.items() if clue.micro_batch == earliest}
    # A failed forward pass comes first: a layer that spans ranks can hand its NaN to the others' backward pass.
    if ranks := sorted(rank for rank, clue in clues.items() if clue.forward_failed):
        module = clues[ranks[0]].module
        detail = "It arose in the forward pass, " + (
            f"first in the output of {module}."
            if module is not None
            else "so look at that batch. GradientMonitor(replay_nonfinite=True) names the module."
        )
        return _began_on(ranks, figures, "non-finite loss", None, detail)
    if ranks := sorted(clues):
        detail = "The loss was finite, so it arose in the backward pass, at or just after this layer."
        return _began_on(ranks, figures, "first non-finite gradient", clues[ranks[0]].first_nonfinite, detail)
    if (parameter := first_in_backward(np.isinf(averaged_norms), figures)) is not None:
        return Finding("nonfinite", "non-finite averaged gradient", None, parameter, "No one rank showed it.")
    return None


def in_weights(figures: StepFigures, known: Floats) -> Finding | None:
    """`known` is each parameter's count of such values a step ago: a constant mask of -inf is no fault."""
    worse = [(copy, copy.records[:, record.NONFINITE] > known) for copy in figures.weights]
    worse = [(copy, parameters) for copy, parameters in worse if parameters.any()]
    if not worse:
        return None
    ranks = sorted(rank for copy, _ in worse for rank in copy.ranks)
    detail = "Look at the gradients, the rate and the optimizer's epsilon."
    return _began_on(ranks, figures, "non-finite weights after the update", int(worse[0][1].argmax()), detail)


def first_in_backward(chosen: NDArray[np.bool_], figures: StepFigures) -> int | None:
    """Of the chosen parameters, the one that the backward pass reached first."""
    if not chosen.any():
        return None
    order = np.arange(len(chosen))[::-1]
    if figures.backward_order is not None:
        order = np.concatenate([figures.backward_order, order])
    return int(order[chosen[order].argmax()])


def _began_on(ranks: list[int], figures: StepFigures, what: str, parameter: int | None, detail: str) -> Finding:
    if len(ranks) == len(figures.per_rank) > 1:
        return Finding("nonfinite", f"{what} on every rank", None, parameter, detail)
    also = f" The same happened on {some_ranks(ranks[1:])}." if ranks[1:] else ""
    return Finding("nonfinite", what, ranks[0], parameter, detail + also)
