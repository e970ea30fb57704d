import base64
import dataclasses
import json
import re

import numpy as np
import pytest

from benchmarks.synthetic_run import SPIKE, SyntheticRun
from raygrad import Run
from raygrad.report import curves, heat
from raygrad.stats import bins
from tests.aggregation.steps import whole_step, write_run
from tests.programs import wait_for
from tests.report import browser as browsing
from tests.report.browser import opened
from tests.report.runs import RANKS, SPELLED_OUT, STORED, step, with_hostile_names, written


@pytest.fixture(scope="module")
def browser():
    if not browsing.CHROMIUM:
        pytest.skip("the page is tested in Chromium, which is not installed")
    with browsing.chromium() as browser:
        yield browser


def data_in(path):
    def unpack(value):
        [(kind, text), *_] = value.items() or [(None, None)]
        return np.frombuffer(base64.b64decode(text), kind) if kind in ("int32", "float32") else value

    return json.loads(re.search('id="data">(.*?)</script>', path.read_text())[1], object_hook=unpack)


def cells(one):
    return one["values"].reshape(-1, len(one["edges"]) - 1)


def test_thinned_charts_keep_each_spike_and_agree_with_the_history(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "_MOST_POINTS", 100)
    monkeypatch.setattr(heat, "_MOST_LAYERS", 12)
    synthetic = SyntheticRun(steps=2950, tensors=24, ranks=4, incidents=3)
    synthetic.write(tmp_path)
    run = Run.open(tmp_path)
    data, steps = data_in(run.report()), run.history()

    line = data["curves"][1]["lines"][0]
    assert len(line["x"]) < 104
    assert set(synthetic.spikes) < set(line["x"])
    assert line["y"] == pytest.approx(steps["grad_norm"][line["x"]].to_numpy())

    ranks, parameters = run.history("rank"), run.history("parameter")
    layer_rows = parameters["parameter"].map(synthetic.names.index) // 2
    for one, table, rows, column, summary in [
        (data["layers"]["maps"][0], parameters, layer_rows, "grad_norm_max", "max"),
        (data["layers"]["maps"][1], parameters, layer_rows, "update_ratio", "max"),
        (data["ranks"]["maps"][0], ranks, ranks["rank"], "grad_norm", "max"),
        (data["ranks"]["maps"][2], ranks, ranks["rank"], "data_seconds", "mean"),
    ]:
        columns = np.searchsorted(one["edges"], table["step"], "right")
        expected = table[column].groupby([rows, columns]).agg(summary).unstack()
        np.testing.assert_allclose(cells(one), expected, rtol=1e-5)

    for flight, (at, (rank, index)) in zip(data["flights"].values(), synthetic.spikes.items(), strict=True):
        peers, moved = flight["peers"], flight["parameters"]
        assert (flight["rank"], peers["x"][peers["own"].argmax()]) == (rank, at)
        assert peers["most"].max() < peers["own"].max() / SPIKE * 3
        norms = cells(moved["maps"][0])
        assert moved["labels"][(norms[:, -1] / norms[:, 0]).argmax()] == synthetic.names[index]


@pytest.mark.parametrize("of", ["weights", "gradients"])
def test_histograms_agree_with_the_runs(of, tmp_path):
    run = Run.open(STORED)
    for entry, name in zip(
        data_in(run.report(tmp_path / "a.html"))["histograms"], [None, *run.parameters], strict=True
    ):
        chart = entry[of]
        assert chart["steps"] == [0, 30]
        for taken, shares in zip(chart["steps"], chart["shares"], strict=True):
            counts, edges = run.histogram(name, of=of, step=taken)
            positive = 2.0 ** (chart["low"] + np.arange(len(shares) // 2 + 1))
            expected, _ = np.histogram((edges[1:] + edges[:-1]) / 2, np.r_[-positive[::-1], positive], weights=counts)
            assert len(shares) < bins.BINS
            assert shares == pytest.approx(expected / counts.sum())


def test_a_scalers_overflow_is_not_drawn_as_a_fault(tmp_path):
    scaled = [dataclasses.replace(step(number, nan=0 if number == 3 else None), loss_scale=8) for number in range(9)]
    write_run(tmp_path, [*scaled, step(9, nan=1)], RANKS)
    data = data_in(Run(tmp_path).report())
    assert data["nonfinite"] == [[9, 9]]
    for grid, row in (("layers", 0), ("ranks", 1)):
        assert np.argwhere(np.isinf(cells(data[grid]["maps"][0]))).tolist() == [[row, 9]]


def test_two_optimizers_and_a_restart_on_fewer_ranks(tmp_path):
    def steps(first, end, ranks):
        return [
            dataclasses.replace(whole_step(number, np.full((ranks, 3), 1 + number % 2)), optimizer=number % 2)
            for number in range(first, end)
        ]

    write_run(tmp_path, steps(0, 8, 3), 3)
    write_run(tmp_path, steps(6, 10, 1), 1)
    data = data_in(Run(tmp_path).report())
    lines = {line["label"]: line["x"].tolist() for line in data["curves"][1]["lines"]}
    assert lines == {"optimizer 0": [0, 2, 4, 6, 8], "optimizer 1": [1, 3, 5, 7, 9]}
    assert np.isfinite(cells(data["ranks"]["maps"][0])).sum(axis=1).tolist() == [10, 6, 6]


def test_the_page_draws_everything_and_answers_the_mouse(browser, tmp_path):
    with opened(browser, Run.open(STORED).report(tmp_path / "report.html"), 1280) as page:
        assert "Exploding gradient on rank 1 at step 20." in page.inner_text("h1")
        assert page.locator(".plot").count() == page.locator(".plot:has(.trace, .hm image)").count() == 12
        assert "committed at step 30" in page.inner_text("#migrations")

        first_step = "document.querySelector('[data-curve=\"1\"] .plot').layout.xaxis.range[0]"
        box = page.locator("[data-curve='0'] .nsewdrag").first.bounding_box()
        page.mouse.move(box["x"] + box["width"] * 0.4, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 0.9, box["y"] + 50, steps=3)
        page.mouse.up()
        page.wait_for_function(f"() => {first_step} > 10")

        def is_reset_by_double_click():
            page.mouse.dblclick(box["x"] + 20, box["y"] + 50, delay=20)
            page.wait_for_timeout(500)
            return page.evaluate(first_step) < 0

        wait_for(is_reset_by_double_click, 30)  # a busy machine may take it for two clicks

        page.click("#incident-1 summary")
        page.locator("[data-curve='1']").scroll_into_view_if_needed()
        mark = page.locator("[data-curve='1'] .xy2 .point").first.bounding_box()
        page.mouse.click(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] - 1, delay=100)
        page.wait_for_selector("#incident-1[open]")

        page.click("#layers button:text('Weight std')")
        page.wait_for_function("() => document.querySelector('#layers .plot').data[0].colorscale === 'Viridis'")
        page.locator("#histograms").scroll_into_view_if_needed()
        page.select_option("select", "net.2.bias")
        page.wait_for_function("() => document.querySelector('[data-histogram]').data.at(-1).y.includes(1)")


def test_names_stay_text_and_a_phone_needs_no_sideways_scrolling(browser, tmp_path):
    with opened(browser, with_hostile_names(tmp_path).report(), 360, color_scheme="dark") as page:
        assert SPELLED_OUT in page.inner_text(".verdict")
        assert page.title().startswith("<i>[bold]run")
        assert "<b>b</b>" in page.locator("#layers .ytick").all_text_contents()
        page.locator("#layers .nsewdrag").hover(position={"x": 20, "y": 5}, force=True)
        assert SPELLED_OUT in page.locator("#layers .hovertext").text_content()
        assert page.locator("main img, main a, main script").count() == 0
        assert page.evaluate("[window.hit, document.documentElement.scrollWidth]") == [None, 360]


def test_a_run_whose_only_step_is_not_finite_is_drawn(browser, tmp_path):
    with opened(browser, written(tmp_path, 1, {0: {"nan": 1}}).report(), 800) as page:
        assert "has not recovered" in page.inner_text("h1")
        assert page.locator(".plot").count() == page.locator(".js-plotly-plot").count()
        assert "Magenta is not finite." in page.inner_text("#layers")
