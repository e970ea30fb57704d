import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raygrad import Run
from raygrad.aggregation.messages import Delivery, Poll
from raygrad.aggregation.node import NodeAggregator
from raygrad.aggregation.root import RootAggregator, RunAggregator
from raygrad.health.silence import Place
from tests.aggregation.steps import begin, finish, rank_step

STEPS = 4


def place(step, progress=0, phase="forward"):
    return Place(phase, step, 0, step, (step + 1, progress))


@settings(max_examples=20)
@given(st.permutations([rank for rank in range(4) for _ in range(STEPS)]), st.booleans())
def test_the_result_is_the_same_in_whatever_order_ranks_deliver_and_with_repeats(tmp_path_factory, order, repeat):
    run = begin(tmp_path_factory.mktemp("run"), world_size=4)
    root, nodes, reached = RootAggregator(), [NodeAggregator(), NodeAggregator()], [0] * 4
    for rank in order:
        step, reached[rank] = reached[rank], reached[rank] + 1
        figures = rank_step(step, rank, own=(3 + step, 4, rank), averaged=(0, 3, 4), loss=rank)
        delivery = Delivery(run, [figures], {rank: place(step)}, 2, urgent=step == STEPS - 1)
        if merged := nodes[rank % 2].add(delivery):
            for _ in range(1 + repeat):
                root.add(merged)
    finish(root, run, 4)

    opened = Run(run.folder)
    assert opened.history()[["step", "ranks", "loss", "grad_norm"]].to_numpy().tolist() == [
        [step, 4, 1.5, 5] for step in range(STEPS)
    ]
    for rank in range(4):
        assert list(opened.gradients(rank=rank).norm_history) == pytest.approx(
            [np.linalg.norm([3 + step, 4, rank]) for step in range(STEPS)]
        )
    assert opened.gradients("a", rank=2).norm_history[0] == 5


def test_a_step_that_lacks_a_rank_keeps_the_others_figures_and_has_no_sums(tmp_path):
    run = begin(tmp_path, world_size=2)
    aggregator = RunAggregator(run)
    aggregator.add(Delivery(run, [rank_step(0, 0), rank_step(1, 0), rank_step(1, 1)], {}, 2))
    assert "did not reach" in finish(aggregator, run, 2).trouble
    history = Run(tmp_path).history()
    assert history[["loss", "grad_norm", "weight_norm"]].isna().to_numpy().tolist() == [[True] * 3, [False] * 3]
    assert (len(Run(tmp_path).gradients(rank=0).norm_history), Run(tmp_path).dropped_steps) == (2, 1)


def test_two_runs_on_one_root_never_mix(tmp_path):
    root, runs = RootAggregator(), [begin(tmp_path / name) for name in "ab"]
    for step in range(3):
        for loss, run in enumerate(runs):
            root.add(Delivery(run, [rank_step(step, 0, loss=loss)], {}, 1))
    root.close()
    assert [Run(run.folder).history()["loss"].tolist() for run in runs] == [[0] * 3, [1] * 3]


def test_later_steps_get_a_row_a_window_with_its_extremes(tmp_path):
    run = begin(tmp_path, first_step=998)
    aggregator = RunAggregator(run)
    steps = [rank_step(step, 0, own=(1, 1, 1)) for step in range(998, 1150)]
    steps[50] = rank_step(1048, 0, own=(101, np.inf, 0.5), weights=(-7, 9, 1))
    aggregator.add(Delivery(run, steps, {}, 1))
    finish(aggregator, run)

    rows = Run(tmp_path).history("parameter").set_index(["step", "parameter"])
    assert rows["steps"].xs("a.bias", level=1).to_dict() == {998: 1, 999: 1, 1099: 100, 1149: 50}
    window = rows.loc[1099, ["grad_norm", "grad_norm_min", "grad_norm_max", "weight_min", "weight_max", "weight_mean"]]
    assert window.to_numpy().tolist() == [[2, 1, 101, -7, 1, 1], [1, 1, np.inf, 1, 9, 1], [0.995, 0.5, 1, 1, 1, 1]]
    assert len(Run(tmp_path).history()) == 152


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def pass_time(aggregator, run, clock, seconds, places):
    alerts = []
    for _ in range(seconds):
        clock.now += 1
        aggregator.add(Delivery(run, [], places, 3))
        alerts += aggregator.poll(Poll(run)).alerts
    return alerts


def test_pandas_reads_a_live_run(tmp_path):
    run, clock = begin(tmp_path), Clock()
    aggregator = RunAggregator(run, clock)
    for step in range(3):
        aggregator.add(Delivery(run, [rank_step(step, 0)], {}, 1))
        pass_time(aggregator, run, clock, 2, {})
        assert pd.read_parquet(tmp_path / "steps")["grad_norm"].tolist() == [3] * (step + 1)


def test_an_open_window_is_on_disk_and_is_not_left_there_twice(tmp_path):
    run, clock = begin(tmp_path, first_step=1000), Clock()
    aggregator = RunAggregator(run, clock)
    for end, expected in ((1030, [30]), (1060, [60]), (1110, [100, 10])):
        aggregator.add(Delivery(run, [rank_step(step, 0) for step in range(1000, end)], {}, 1))
        pass_time(aggregator, run, clock, 2, {})
        assert pd.read_parquet(tmp_path / "parameters").query("parameter == 'a.bias'")["steps"].tolist() == expected


def test_a_rank_that_sends_no_steps_is_waited_for_only_once(tmp_path):
    run, clock = begin(tmp_path, 2), Clock()
    aggregator = RunAggregator(run, clock)
    aggregator.add(Delivery(run, [rank_step(0, 0)], {}, 2))
    assert not aggregator.poll(Poll(run, series_after=0)).answered
    pass_time(aggregator, run, clock, 30, {})
    aggregator.add(Delivery(run, [rank_step(1, 0)], {}, 2))
    assert aggregator.poll(Poll(run, series_after=1)).answered


def test_a_rank_whose_process_stopped_is_named_once_even_if_it_was_ahead(tmp_path):
    run, clock = begin(tmp_path, 3, silence_timeout=30), Clock()
    aggregator = RunAggregator(run, clock)
    places = {0: place(7, 1), 1: place(7, 2, "backward"), 2: place(7, 1)}
    assert pass_time(aggregator, run, clock, 1, places) == []
    [alert] = pass_time(aggregator, run, clock, 100, {0: places[0], 2: places[2]})
    assert (alert.kind, alert.rank, alert.node, alert.step) == ("silent_rank", 1, "node-1", 7)
    assert "no longer answers. Last seen: ranks 0, 2 in forward, step 7; rank 1 in backward" in alert.message


def test_the_aggregators_own_pause_and_a_slow_first_step_are_not_silence(tmp_path):
    run, clock = begin(tmp_path, 3, silence_timeout=30), Clock()
    aggregator = RunAggregator(run, clock)
    assert pass_time(aggregator, run, clock, 100, dict.fromkeys(range(3), place(0))) == []
    assert pass_time(aggregator, run, clock, 1, dict.fromkeys(range(3), place(1))) == []
    clock.now += 1000
    assert pass_time(aggregator, run, clock, 5, dict.fromkeys(range(3), place(1))) == []
    [alert] = pass_time(aggregator, run, clock, 30, dict.fromkeys(range(3), place(1)))
    assert alert.rank is None
