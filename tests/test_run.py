import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raygrad import NotRecordedError, Run, RunFolderError
from raygrad.store import files, tables
from tests.aggregation.steps import rank_step, write_run


def steps(first, end, loss=1.0):
    return [rank_step(step, 0, loss=loss) for step in range(first, end)]


@settings(max_examples=15)
@given(st.integers(1, 260), st.integers(0, 1000))
def test_gradient_statistics_are_those_of_the_norms(tmp_path_factory, count, seed):
    norms = np.random.default_rng(seed).choice([0, 1e-9, 0.5, 1, 2, 30, np.inf, np.nan], count)
    norms[0] = 1
    folder = tmp_path_factory.mktemp("run")
    write_run(folder, [rank_step(step, 0, own=(norm, 1, 1)) for step, norm in enumerate(norms)], explosion_threshold=10)

    statistics, finite = Run(folder).gradients("a.weight"), norms[np.isfinite(norms)]
    assert (list(statistics.norm_history), statistics.norm_history.maxlen) == (finite[-100:].tolist(), 100)
    fields = json.loads(statistics.to_json())
    assert fields.pop("norm_history") == finite[-100:].tolist()
    assert fields == pytest.approx(
        {
            "average_norm": finite[-100:].mean(),
            "recent_variance": finite[-100:].var(),
            "max_norm": finite.max(),
            "min_norm": finite.min(),
            "explosion_count": (norms > 10).sum(),
            "vanishing_count": (norms < 1e-7).sum(),
            "nonfinite_count": np.isinf(norms).sum(),
        }
    )


def test_of_a_replayed_step_the_last_attempt_counts(tmp_path):
    write_run(tmp_path, [*steps(0, 8, loss=0), rank_step(8, 0, own=(1e6, 1, 1))])
    assert len(Run(tmp_path).alerts()) == 1
    write_run(tmp_path, steps(5, 7, loss=1))
    write_run(tmp_path, steps(3, 6, loss=2))
    for by in ("step", "rank"):
        assert Run(tmp_path).history(by)["loss"].tolist() == [0, 0, 0, 2, 2, 2]
    assert (len(Run(tmp_path).history("parameter")), Run(tmp_path).alerts()) == (18, [])


def test_a_long_table_is_split_into_parts(monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "_PART_BYTES", 110)
    write_run(tmp_path, steps(0, 1))
    writer = tables.TableWriter(tmp_path, "incidents", 0)
    for step in range(10):
        writer.append({"step": [step], "rank": [None], "parameter": ["a"], "grad_norm": [1.0]})
        writer.flush()
    assert len(tables.parts(tmp_path, "incidents")) == 3
    assert tables.read(tmp_path, "incidents", Run(tmp_path)._manifest)["step"].to_pylist() == list(range(10))


def test_parts_stay_in_order_past_a_thousand_attempts(tmp_path):
    attempts = [99, 101, 999, 1000]
    for attempt in attempts:
        files.write_bytes(tables.path_of(tmp_path, "steps", attempt, 0), b"")
    assert [attempt for attempt, _ in tables.parts(tmp_path, "steps")] == attempts


def test_open_finds_the_newest_run_below_a_folder(tmp_path):
    for name in ("z", "logs [é]/raygrad_runs/a"):
        write_run(tmp_path / name, steps(0, 1))
    assert Run.open(tmp_path).folder == Run.open(str(tmp_path / "logs [é]")).folder == tmp_path / name
    assert Run.open(tmp_path / "z").folder == tmp_path / "z"


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [(None, "no run in"), ("", "damaged"), ("[]", "not a raygrad manifest"), ('{"format": 99}', "Upgrade raygrad")],
)
def test_a_folder_that_is_no_run_names_the_cause(manifest, cause, tmp_path):
    if manifest is not None:
        (tmp_path / "raygrad.json").write_text(manifest)
    with pytest.raises(RunFolderError, match=cause):
        Run.open(tmp_path)
    with pytest.raises(RunFolderError, match="does not exist"):
        Run.open(tmp_path / "missing")


def test_a_damaged_table_is_named(tmp_path):
    write_run(tmp_path, steps(0, 1))
    [(_, path)] = tables.parts(tmp_path, "steps")
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(RunFolderError, match=path.name):
        Run(tmp_path).history()


def test_questions_with_no_answer_say_what_there_is(tmp_path):
    write_run(tmp_path, steps(0, 1))
    run = Run(tmp_path)
    for question, answer in [
        (lambda: run.gradients("a.wieght"), "a.weight"),
        (lambda: run.weights("a.w"), "no parameter or module"),
        (lambda: run.weights(rank=1), "0 to 0"),
        (lambda: run.gradients(optimizer=1), "under optimizer 1"),
        (lambda: run.weights(optimizer=1), "under optimizer 1"),
        (lambda: run.histogram(), "histogram_interval"),
    ]:
        with pytest.raises(NotRecordedError, match=answer):
            question()
    with pytest.raises(ValueError, match="'parameter'"):
        run.history("layer")
