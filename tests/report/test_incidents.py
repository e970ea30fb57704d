"""An incident's subject is read from the words of the detectors and the guard, so these tests use the real ones."""

import math

import numpy as np
import pytest

from raygrad.guard import actions
from raygrad.guard.baseline import Baseline
from raygrad.guard.verdict import Outcome
from raygrad.report.incidents import gather
from raygrad.stats.step import Clue
from tests.aggregation.steps import rank_step, write_run


def outcome(norm, dropped=(), is_skipped=False):
    own, losses = np.array([norm]), np.ones(1)
    return Outcome(norm, Baseline().limits(1), 8, True, own, losses, list(dropped), not dropped, is_skipped, False)


def subjects(folder, figures):
    return [incident.what for incident in gather(write_run(folder, [rank_step(0, 0), figures]).alerts)]


@pytest.mark.parametrize(
    ("fault", "clues", "subject"),
    [
        ({"own": (np.inf, 1, 1)}, {0: Clue(forward_failed=True)}, "non-finite loss"),
        ({"own": (np.inf, 1, 1)}, {0: Clue(first_nonfinite=0)}, "non-finite gradient"),
        ({"averaged": (np.inf, 1, 1)}, {}, "non-finite gradient"),
        ({"weights": (np.inf, 1, 1)}, {}, "non-finite weights"),
    ],
)
def test_what_a_detector_found_not_finite_is_understood(fault, clues, subject, tmp_path):
    figures = rank_step(1, 0, **fault)
    figures.clues = clues
    assert subjects(tmp_path, figures) == [subject]


@pytest.mark.parametrize(
    ("done", "subject"),
    [
        (actions.of_step(outcome(100.0), {}, False), "gradient spike"),
        (actions.of_step(outcome(100.0, is_skipped=True), {}, False), "gradient spike"),
        (actions.of_step(outcome(math.inf, is_skipped=True), {}, False), "non-finite gradient"),
        (actions.of_step(outcome(1.0, dropped=[0]), {}, False), "non-finite gradient"),
        ([actions.stop_for_skips(outcome(100.0, is_skipped=True), 50)], "gradient spike"),
        ([actions.stop_for_skips(outcome(math.inf, is_skipped=True), 50)], "non-finite gradient"),
        ([actions.stop_for_rank_0(150)], "non-finite gradient"),
        ([actions.rollback("", 0)], "high loss"),
        ([actions.stop_for_rollbacks("", 3, 0)], "high loss"),
    ],
)
def test_what_only_the_guard_saw_is_understood(done, subject, tmp_path):
    figures = rank_step(1, 0)
    figures.actions = done
    assert subjects(tmp_path, figures) == [subject]
