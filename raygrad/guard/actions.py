"""What SpikeGuard says that it did."""

import math
from collections.abc import Mapping

from raygrad.guard.verdict import Outcome
from raygrad.stats.step import Action

_MOST_RANKS = 8  # that get an alert of their own for one step
_LASTING = 100  # a rank that is left out of this many steps in a row is then named once in as many


def of_step(outcome: Outcome, drops_before: Mapping[int, int], has_lasted: bool) -> list[Action]:
    """`drops_before` gives the steps in a row, up to this one, from which each rank was left out."""
    actions = []
    if "rank_dropped" in outcome.kinds:
        others = len(outcome.own) - len(outcome.dropped)
        detail = {
            0: "Each bucket took the mean of the ranks that were finite in it.",
            1: "The step went on with the other rank's gradient.",
        }.get(others, f"The step went on with the mean of the other {others} ranks.")
        for rank in outcome.dropped:
            if (drops := drops_before.get(rank, 0) + 1) < _LASTING or drops % _LASTING == 0:
                lasting = f" That is {drops} steps in a row." if drops > 1 else ""
                actions.append(Action("rank_dropped", "left out the non-finite gradient", rank, detail + lasting))
        del actions[_MOST_RANKS:]
    for kind in {"skipped", "clipped"}.intersection(outcome.kinds):
        effect = "Weights and optimizer state are as they were." if outcome.is_skipped else "It was cut to that level."
        effect += " It has lasted so long that the level is now learnt anew." if outcome.sets_level(has_lasted) else ""
        detail = f"{_size(outcome)} {effect}".lstrip()
        actions.append(Action(kind, f"{kind} {_fault(outcome)}", outcome.culprit, detail))
    return actions


def rollback(reason: str, step: int) -> Action:
    return Action("rollback", f"went back to the weights of step {step}", None, f"{reason} The data goes on forward.")


def stop_for_skips(outcome: Outcome, skips: int) -> Action:
    if math.isfinite(outcome.norm):
        advice = (
            f"{_size(outcome)} If that is the new normal, resume: the level is then learnt anew. "
            "action='clip' goes on through such a change, and rollback= undoes steps that did harm."
        )
    elif all(map(math.isfinite, outcome.losses)):
        advice = "The loss is finite, so look at the backward pass."
    else:
        advice = "The loss is not finite either, so look at the data and the weights."
    detail = f"{skips} steps in a row were skipped, the last for {_fault(outcome)}. {advice}"
    return Action("stopped", "stopped training", outcome.culprit, detail)


def stop_for_rank_0(drops: int) -> Action:
    detail = (
        f"Rank 0 was left out of {drops} steps in a row, and all ranks take their running statistics from it, so those "
        "have stood still. Look at its device and its data."
    )
    return Action("stopped", "stopped training", 0, detail)


def stop_for_rollbacks(reason: str, rollbacks: int, step: int) -> Action:
    detail = (
        f"{reason} Going back did not help, {rollbacks} times in a row. The checkpoint has the weights of step {step}: "
        "look at the learning rate and the data before you resume."
    )
    return Action("stopped", "stopped training", None, detail)


def in_words(action: Action, step: int) -> str:
    """Where there is no alert to say it."""
    return f"step {step}: {action.what}{'' if action.rank is None else f' on rank {action.rank}'}. {action.detail}"


def _fault(outcome: Outcome) -> str:
    return "a gradient spike" if math.isfinite(outcome.norm) else "a non-finite gradient"


def _size(outcome: Outcome) -> str:
    if not math.isfinite(outcome.norm):
        return ""
    return f"The norm was {outcome.norm:.4g}, where its recent level is {outcome.limits.level:.4g}."
