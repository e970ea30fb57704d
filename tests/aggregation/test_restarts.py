"""The detectors go on from a checkpoint as if the run had never stopped."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from raygrad import Run
from raygrad.stats.step import DATA
from raygrad.store.attempts import Lineage
from tests.aggregation.steps import whole_step, write_run
from tests.health.test_detectors import noisy

STEPS = 70


def troubled(world_size):
    norms = noisy(STEPS, world_size)
    norms[15:, 1] *= 2
    norms[30:, :, 2] = 0
    norms[50:56, 0] = np.inf
    steps = [whole_step(step, own) for step, own in enumerate(norms)]
    for figures in steps[25:]:
        figures.per_rank[0, DATA] = 1
    return steps


def write_in_two(folder, before, after):
    series = write_run(folder, before, len(before[0].per_rank)).series
    write_run(folder, after, len(after[0].per_rank), lineage=Lineage(folder, 0, series))
    return Run(folder)


@settings(max_examples=12)
@given(st.integers(1, STEPS - 1), st.sampled_from([2, 3]))
def test_the_alerts_and_figures_are_the_same_wherever_it_stopped(tmp_path_factory, stop, world_size):
    steps, whole = troubled(world_size), Run(tmp_path_factory.mktemp("whole"))
    write_run(whole.folder, steps, world_size)
    resumed = write_in_two(tmp_path_factory.mktemp("resumed"), steps[:stop], steps[stop:])
    assert {alert.kind for alert in whole.alerts()} == {"outlier_rank", "vanishing", "straggler", "nonfinite"}
    assert resumed.alerts() == whole.alerts()
    pd.testing.assert_series_equal(resumed.history()["noise_scale"], whole.history()["noise_scale"])


def test_only_another_number_of_ranks_resets_the_baselines(tmp_path):
    before = [whole_step(step, own) for step, own in enumerate(noisy(30, 3))]
    for world_size, expected in (3, ["explosion"]), (2, []):
        after = [whole_step(30 + step, 50 * own) for step, own in enumerate(noisy(10, world_size))]
        run = write_in_two(tmp_path / str(world_size), before, after)
        assert [alert.kind for alert in run.alerts()] == expected
        assert len(run.gradients().norm_history) == 40
