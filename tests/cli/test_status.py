import io
import json
import subprocess
import sys

import pytest
from rich.console import Console

from raygrad import Run
from raygrad.cli import status as command
from raygrad.cli.main import main
from raygrad.cli.status_view import render, render_to_fit
from raygrad.store import attempts
from tests.aggregation.steps import write_run
from tests.report.runs import HOSTILE, RANKS, SPELLED_OUT, STORED, step, with_hostile_names, written


def terminal(width, **options):
    return Console(file=io.StringIO(), width=width, **{"height": 40, **options})


def test_the_verdict_comes_first_and_nothing_heavy_is_imported():
    code = f"import sys, raygrad.cli.main as cli; cli.main(['status', {str(STORED)!r}]); print(*sys.modules)"
    *lines, modules = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert lines[0].split(maxsplit=1) == ["WARNING", "Exploding gradient on rank 1 at step 20."]
    titles = ["Figures", "Worst layers", "Ranks", "Alerts", "Migrations"]
    assert [title for line in lines for title in titles if line.startswith(title)] == titles
    assert not {"torch", "ray", "lightning", "numba", "pandas", "plotly"} & set(modules.split())


def test_json_is_strict_and_has_names_as_they_are(tmp_path, capsys):
    written(tmp_path, faults={39: {"nan": 1}}, shapes={HOSTILE: [2, 2], "b": [2], "c": [2]})
    main(["status", "--json", str(tmp_path)])
    status = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (status["verdict"]["level"], status["verdict"]["alert"]["parameter"]) == ("failed", HOSTILE)
    assert {figure["name"]: figure["latest"] for figure in status["figures"]}["grad_norm"] is None


def test_names_stay_text(tmp_path):
    console = terminal(400, force_terminal=True, color_system=None)
    console.print(render(with_hostile_names(tmp_path).status()))
    output = console.file.getvalue()
    assert output.count(SPELLED_OUT) == 3  # the verdict, the layer and the alert
    assert "<i>[bold]run" in output
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("width", [30, 47, 80])
def test_a_narrow_terminal_loses_columns_and_cuts_no_number(width, tmp_path):
    status, narrow, wide = written(tmp_path, faults={20: {"spike": 1}}).status(), terminal(width), terminal(300)
    for console in (narrow, wide):
        console.print(render(status))
    assert max(map(len, narrow.file.getvalue().splitlines())) <= width
    cut, whole = (
        next(line.split() for line in console.file.getvalue().splitlines() if line.startswith("a.weight"))
        for console in (narrow, wide)
    )
    assert len(cut) > 1
    assert cut == whole[: len(cut)]


@pytest.mark.parametrize("height", [24, 36])
def test_the_live_view_fits_the_screen(height):
    console = terminal(80, height=height)
    console.print(render_to_fit(Run.open(STORED).status(), console))
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= height
    assert lines[-1].startswith("adam -> lion")


@pytest.fixture
def live_run(tmp_path, monkeypatch):
    """Between readings it stands still, then has a fault, then ends."""
    written(tmp_path, 20, state="running")
    events = [
        lambda: None,
        lambda: write_run(tmp_path, [step(20), step(21, nan=2), step(22)], RANKS),
        lambda: attempts.end(tmp_path, 1, "finished", 23),
    ]
    monkeypatch.setattr(command, "sleep", lambda _: events.pop(0)())
    return str(tmp_path)


def test_watch_prints_each_change_until_the_run_ends(live_run, capsys):
    main(["status", live_run, "--watch", "--json"])
    readings = map(json.loads, capsys.readouterr().out.splitlines())
    seen = [(one["state"], one["steps"], one["verdict"]["level"]) for one in readings]
    assert seen == [("running", 20, "healthy"), ("running", 23, "warning"), ("finished", 23, "warning")]


def test_watch_in_a_terminal_redraws_and_leaves_the_last_view(live_run, monkeypatch):
    console = terminal(100, force_terminal=True, _environ={"TERM": "xterm"})
    monkeypatch.setattr(command, "Console", lambda: console)
    main(["status", live_run, "--watch"])
    live, after = console.file.getvalue().split("\x1b[?1049l")  # leaves the alternate screen
    assert live.index("HEALTHY") < live.index("WARNING")
    assert "█▄" in live
    assert "finished, 23 steps" in after


@pytest.mark.parametrize("name", ["status", "report"])
def test_a_bad_folder_ends_the_command_with_its_cause(name, tmp_path):
    written(tmp_path / "copy")
    (tmp_path / "copy/raygrad.json").rename(tmp_path / "file")
    for folder, content in {"empty": None, "newer": '{"format": 2}', "cut": '{"format": 1, "sha'}.items():
        (tmp_path / folder).mkdir()
        if content:
            (tmp_path / folder / "raygrad.json").write_text(content)
    for folder, cause in {
        "missing": "does not exist",
        "file": "is not a folder",
        "empty": "which is empty",
        "newer": "has format 2.*Upgrade",
        "cut": "is damaged.*unfinished copy",
        "copy": "has a run's tables but not its raygrad.json",
    }.items():
        with pytest.raises(SystemExit, match=cause):
            main([name, str(tmp_path / folder)])


def test_report_prints_its_path_and_replaces_nothing_but_html(tmp_path, capsys):
    run = written(tmp_path)
    main(["report", str(tmp_path)])
    assert capsys.readouterr().out == f"{tmp_path / 'report.html'}\n"
    for output, cause in [("raygrad.json", r"ends in \.html"), ("raygrad.json/a.html", "cannot be written")]:
        with pytest.raises(SystemExit, match=cause):
            main(["report", str(tmp_path), "--output", str(tmp_path / output)])
    assert run.status().steps == 40
