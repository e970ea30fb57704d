import dataclasses
import html
import shutil

import pandas as pd
import pytest

from raygrad import Run, RunFolderError
from raygrad.store import tables
from tests.report.runs import SPELLED_OUT, STORED, with_hostile_names, written


def test_the_figures_are_those_of_the_history_and_the_worst_come_first(tmp_path):
    run = written(tmp_path, 130, {90: {"spike": 2}})
    status, steps, ranks = run.status(), run.history(), run.history("rank")
    for figure in status.figures:
        column = steps[figure.name].dropna()
        assert (figure.latest, max(figure.trend)) == (column.iloc[-1], column.max())

    recent = ranks[ranks["step"] >= 30].groupby("rank")
    for rank in status.ranks:
        expected = recent.mean().loc[rank.rank]
        assert (rank.loss, rank.grad_norm, rank.wait_seconds) == pytest.approx(
            tuple(expected[["loss", "grad_norm", "wait_seconds"]])
        )
        assert rank.max_grad_norm == recent["grad_norm"].max()[rank.rank]
    for layer in status.layers:
        gradients = run.gradients(layer.name)
        assert (layer.grad_norm, layer.max_grad_norm) == (gradients.average_norm, gradients.max_norm)
        assert layer.weights == run.weights(layer.name)
    assert (status.layers[0].name, status.ranks[0].rank) == ("a.weight", 2)


def test_in_a_notebook_names_stay_text(tmp_path):
    run = with_hostile_names(tmp_path)
    for shown in (run, run.status().verdict, run.status().layers[0], *run.alerts()):
        page = shown._repr_html_()
        assert SPELLED_OUT in html.unescape(page)
        assert not any(markup in page for markup in ("</script", "<img", "<a ", "<i>", "<b>b", "\x1b", "\u202e"))


def test_a_stored_run_of_format_1_opens_whole(tmp_path):
    """The folder is from a real run. If this fails, folders that users have would fail too: do not rewrite it."""
    run = Run.open(STORED)
    assert (run.world_size, run.dropped_steps) == (2, 0)
    assert run.parameters == ["net.0.weight", "net.0.bias", "net.2.weight", "net.2.bias"]
    assert [len(run.history(by)) for by in ("step", "rank", "parameter")] == [40, 80, 160]

    [alert] = run.alerts()
    assert dataclasses.astuple(alert)[:3] == ("explosion", 20, 1)
    flight = run.flight_record(alert)
    assert len(flight) == 21 * 3 * 4
    assert tuple(flight.loc[flight["grad_norm"].idxmax(), ["step", "rank"]]) == (20, 1)
    [migration] = run.migrations()
    assert (migration.status, migration.from_kind, migration.to_kind, migration.step) == (
        "committed",
        "adam",
        "lion",
        30,
    )

    assert list(run.gradients().norm_history) == pytest.approx(run.history()["grad_norm"].tolist())
    assert run.gradients("net.2", rank=1).explosion_count == 1
    assert run.weights().count == run.weights(rank=1).count == run.histogram()[0].sum() == 49
    assert run.histogram("net.0", of="gradients", step=25)[0].sum() == 40
    assert run.status().verdict.headline == "Exploding gradient on rank 1 at step 20."
    assert "Migration from adam to lion" in run.report(tmp_path / "report.html").read_text()


def test_each_damaged_file_is_named_or_not_needed(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    named = set()
    for path in [path for path in folder.rglob("*.*") if path.is_file()]:
        whole = path.read_bytes()
        for part in (b"", whole[: len(whole) // 2]):
            path.write_bytes(part)
            try:
                Run.open(folder).report(tmp_path / "report.html")
            except RunFolderError as error:
                assert f"{path} is damaged" in str(error)
                named.add(path.relative_to(folder).parts[0])
        path.write_bytes(whole)
    assert named == {"raygrad.json", "latest", "migrations", *tables.SCHEMAS}


def test_stray_files_among_a_tables_parts(tmp_path):
    run = written(tmp_path, faults={20: {"spike": 1}})
    [(_, part)] = tables.parts(tmp_path, "alerts")
    shutil.copy(part, part.with_stem(f"{part.stem} (1)"))
    assert len(run.alerts()) == 1
    pd.DataFrame({"step": [1]}).to_parquet(part)
    with pytest.raises(RunFolderError, match="not a part of the alerts table"):
        run.status()
