import dataclasses
import itertools
import os
import shutil
import time

import numpy as np
import pytest

from raygrad import Run
from raygrad.aggregation.messages import Delivery
from raygrad.aggregation.root import RunAggregator
from raygrad.guard import actions
from raygrad.health.silence import Place
from raygrad.stats.step import LOSS, combine
from raygrad.store import attempts, tables
from raygrad.store.manifest import Manifest
from tests.aggregation.steps import begin, finish, rank_step, write_run
from tests.report.runs import RANKS, step, written

SKIP = {"nan": 1, "did": [("skipped", "skipped a non-finite gradient", 1)]}
DROP = {"nan": 1, "did": [("rank_dropped", "left out the non-finite gradient", 1)]}
CLIP = {"spike": 2, "did": [("clipped", "clipped a gradient spike", 2)]}
ROLLBACK = {"did": [("rollback", actions.rollback("", 10).what, None)]}
STOP = {"did": [("stopped", "stopped training", None)]}
NAN = "Non-finite gradient on rank 1 at step 20."


def every(first, end, fault):
    return dict.fromkeys(range(first, end), fault)


@pytest.mark.parametrize(
    ("faults", "level", "headline"),
    [
        ({}, "healthy", "No alert in 40 steps."),
        ({20: {"spike": 2}}, "warning", "Exploding gradient on rank 2 at step 20."),
        ({20: {"nan": 1}}, "warning", NAN),
        (every(20, 40, {"nan": 1}), "failed", f"{NAN} The run has not recovered."),
        ({20: SKIP}, "recovered", f"{NAN} SpikeGuard skipped the step."),
        (every(20, 24, DROP), "recovered", f"{NAN} SpikeGuard left that rank out."),
        (every(20, 40, DROP), "warning", f"{NAN} SpikeGuard left that rank out. The fault has not gone away."),
        ({39: SKIP}, "recovered", "Non-finite gradient on rank 1 at step 39. SpikeGuard skipped the step."),
        ({20: CLIP}, "recovered", "Exploding gradient on rank 2 at step 20. SpikeGuard clipped the gradient."),
        (
            {9: CLIP | {"spike": None}},
            "recovered",
            "Gradient spike on rank 2 at step 9. SpikeGuard clipped the gradient.",
        ),
        ({20: SKIP, 21: ROLLBACK}, "recovered", f"{NAN} SpikeGuard skipped the step and rolled back."),
        (every(20, 24, SKIP), "recovered", f"{NAN} SpikeGuard skipped 4 steps."),
        ({20: {"nan": 1}, 21: ROLLBACK}, "recovered", f"{NAN} SpikeGuard rolled back."),
        ({8: ROLLBACK, 39: STOP}, "failed", "High loss at step 8. SpikeGuard rolled back and stopped the run."),
        (every(20, 39, SKIP) | {39: STOP}, "failed", f"{NAN} SpikeGuard skipped steps and stopped the run."),
        # What the guard did about one fault does not excuse another.
        ({20: SKIP, 35: {"spike": 0}}, "warning", "Exploding gradient on rank 0 at step 35."),
        ({20: {"spike": 2}, 22: SKIP}, "warning", "Exploding gradient on rank 2 at step 20."),
    ],
)
def test_the_verdict_says_what_where_when_and_what_the_guard_did(faults, level, headline, tmp_path):
    verdict = written(tmp_path, faults=faults).status().verdict
    assert (verdict.level, verdict.headline) == (level, headline)
    assert verdict.details[:1] == ([verdict.alert.message] if faults else [])


def test_a_lasting_fault_leaves_flight_records_for_later_ones(tmp_path):
    run = written(tmp_path, 150, every(10, 120, DROP) | {140: {"spike": 2}})
    assert run.flight_record(run.alerts()[-1])["step"].max() == 140
    assert len(tables.parts(tmp_path, "incidents")) == 2


def test_a_scalers_overflow_is_healthy(tmp_path):
    steps = [
        dataclasses.replace(step(number, nan=0 if number in (3, 9) else None), loss_scale=1024) for number in range(10)
    ]
    write_run(tmp_path, steps, RANKS)
    assert Run(tmp_path).status().verdict.level == "healthy"


def test_a_run_that_has_no_loss_did_not_diverge(tmp_path):
    steps = [step(number, nan=1 if number == 5 else None) for number in range(10)]
    for figures in steps:
        figures.per_rank[:, LOSS] = np.nan
    write_run(tmp_path, steps, RANKS)
    assert Run(tmp_path).status().verdict.details[1] == "Training went on for 4 more steps, all finite."


def test_a_fault_that_a_restart_went_back_before_is_gone(tmp_path):
    written(tmp_path, faults=every(20, 40, {"nan": 1}), state="failed")
    write_run(tmp_path, [step(number) for number in range(15, 30)], RANKS)
    status = Run(tmp_path).status()
    assert (status.verdict.headline, status.attempts, status.steps) == ("No alert in 30 steps.", 2, 30)


def test_bad_endings_are_named(tmp_path):
    run = written(tmp_path, state="running", pid=2**22 + 1)  # above any that Linux gives out
    assert (run.status().state, run.status().verdict.headline) == ("died", "The training process died after 40 steps.")
    attempts.end(tmp_path, 0, "failed", 40)
    assert str(run.status().verdict).startswith("FAILED: Training ended with an error after 40 steps.")


def test_a_hang_is_a_failure_until_the_run_goes_on(tmp_path):
    key = begin(tmp_path, RANKS, silence_timeout=2)
    aggregator = RunAggregator(key, clock=itertools.count().__next__)
    places = {rank: Place("backward", 3, 0, 3, (3, rank != 1)) for rank in range(RANKS)}
    for steps in ([step(0), step(1), step(2)], [], [], []):
        aggregator.add(Delivery(key, steps, places, RANKS))
    verdict = Run(tmp_path).status().verdict
    assert (verdict.level, verdict.headline) == ("failed", "No progress on rank 1 at step 3.")
    assert verdict.headline in Run(tmp_path).report().read_text()
    aggregator.add(Delivery(key, [step(3), step(4)], {}, RANKS))
    finish(aggregator, key, RANKS)
    assert Run(tmp_path).status().verdict.level == "warning"


def test_a_run_with_only_weights_says_so(tmp_path):
    steps = [
        combine([rank_step(number, rank, weights=(1 + (rank == 2 and number > 4), 1, 1)) for rank in range(RANKS)])
        for number in range(9)
    ]
    write_run(tmp_path, [dataclasses.replace(one, gradient=None, own_norms=None) for one in steps], RANKS)
    verdict = Run(tmp_path).status().verdict
    assert verdict.headline == "Replica drift on rank 2 at step 5."
    assert "No averaged gradient is recorded" in verdict.details[-1]
    assert verdict.headline in Run(tmp_path).report().read_text()


def test_a_quiet_run_on_another_host_is_not_called_healthy(tmp_path):
    run = written(tmp_path, state="running", host="far", started=time.time() - 9000)
    assert run.status().verdict.level == "healthy"
    [(_, part)] = tables.parts(tmp_path, "steps")
    os.utime(part, (0, time.time() - 7300))
    assert run.status().verdict.level == "warning"
    assert "2 h old" in run.status().verdict.details[0]


def test_a_run_without_figures_is_unknown(tmp_path):
    begin(tmp_path)
    assert str(Run(tmp_path).status().verdict) == "UNKNOWN: No step is recorded yet."
    manifest = Manifest.read(tmp_path)
    manifest.attempts[0].monitored = False
    manifest.write(tmp_path)
    assert Run(tmp_path).status().verdict.headline == "This run is not monitored."
    assert "not monitored" in Run(tmp_path).report().read_text()


@pytest.mark.parametrize(
    ("lost", "cause"),
    [("alerts", "its alert is not in the run folder"), ("ranks", "copy it again"), ("steps", "missing for 40 steps")],
)
def test_a_half_copied_folder_says_what_it_lacks(lost, cause, tmp_path):
    run = written(tmp_path, faults={20: {"nan": 1}})
    shutil.rmtree(tmp_path / lost)
    assert cause in str(run.status().verdict)
    assert cause in run.report().read_text()
