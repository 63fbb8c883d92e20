"""Whatever order the steps have, every point can be seen."""

import csv
import io
import math

import numpy as np
import pytest
from dashboards import Api, chart, drag, span, visit
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

import layerglass
from layerglass.viewer.dashboard import axes, histograms, layers
from layerglass.viewer.dashboard.downsampling import downsample, passes_of


def write(folder, points, tag="loss"):
    with layerglass.Run(folder) as run:
        for step, value in points:
            run.log({tag: value}, step)
    return folder


def drawn(api, **view):
    return api.post("curves", lines=[{"run": "a", "tag": "loss"}], **view).json[0]


@given(st.lists(st.tuples(st.integers(0, 30), st.floats()), min_size=1, max_size=120), st.integers(1, 6))
@settings(deadline=None)
def test_passes_hold_each_point_once_and_keep_their_extremes_when_thinned(points, columns):
    xs, values = (np.array(column, float) for column in zip(*points, strict=True))
    parts = passes_of(xs).parts
    assert sorted(at for part in parts for at in np.arange(len(xs))[part]) == list(range(len(xs)))
    for part in parts:
        assert (np.diff(xs[part]) >= 0).all()
        whole, kept = values[part], values[part][downsample(xs[part], values[part], columns).kept]
        assert np.isfinite(whole).all() == np.isfinite(kept).all()
        for extreme in (min, max):
            assert extreme(whole[np.isfinite(whole)], default=0) == extreme(kept[np.isfinite(kept)], default=0)


@pytest.mark.parametrize("epochs", [3, 30])
def test_a_spike_and_a_nan_of_an_early_pass_are_drawn_at_any_zoom_and_downloaded(tmp_path, epochs):
    points = [(step, 1.0 + epoch) for epoch in range(epochs) for step in range(1, 201)]
    points[76], points[77] = (77, 900.0), (78, math.nan)
    api = Api(write(tmp_path / "a", points).parent)
    assert None in api.rows()["a"]["spark"]["ys"]
    for view in ({}, {"low": 60, "high": 100}, {"axis": "time"}):
        passes = drawn(api, columns=8, **view)
        assert all(each["xs"] == sorted(each["xs"]) for each in passes)
        found = {pair for each in passes for pair in zip(each.get("steps", each["xs"]), each["ys"], strict=True)}
        assert found >= {(77, 900.0), (78, None)}
    assert {each["passes"] for each in drawn(api)} == {epochs}
    rows = list(csv.DictReader(io.StringIO(api.post("points", lines=[{"run": "a", "tag": "loss"}]).text)))
    np.testing.assert_array_equal([(int(row["step"]), float(row["value"])) for row in rows], points)


def test_each_pass_has_a_trend_of_its_own(tmp_path):
    api = Api(write(tmp_path / "a", [(step, level) for level in (1.0, 5.0) for step in range(100)]).parent)
    api.rows()
    assert [set(each["trend"]["ys"]) for each in drawn(api, columns=4, trends=True)] == [{1}, {5}]


def test_epochs_that_count_their_steps_anew_lie_side_by_side(tmp_path):
    with layerglass.Run(tmp_path) as run:
        for epoch, length in enumerate((5, 5, 4), 1):
            for step in range(1, length + 1):
                run.log({"loss": float(epoch)} | ({"epoch": epoch} if step == length else {}), step)
    log = layerglass.read_run(tmp_path)
    steps, epochs = log.scalar("loss")
    places = axes.axis_map(log, "epoch")(steps, log.times("loss"))
    assert ((epochs - 1 <= places) & (places <= epochs + 1e-6)).all()


def test_a_layer_shows_the_nan_that_a_repeat_of_its_step_follows(tmp_path):
    log = layerglass.read_run(write(tmp_path, [(5, 1.0), (7, math.nan), (7, 2.0), (2, 3.0)], "gradient_norm/w"))
    found = [layers.at_step(log, "gradient_norm", step) for step in (3, 6, 7)]
    np.testing.assert_array_equal([each["layers"][0]["value"] for each in found], [3, 1, math.nan])
    assert found[0]["steps"] == [2, 5, 7]


def write_histograms(folder):
    odd = {101: [0, math.nan], 202: [0, 50.0], 303: [-50.0, 1]}
    with layerglass.Run(folder) as run:
        for at in range(400):
            run.log_histogram("w", np.array(odd.get(at, [0, 1.0])), at % 250)
    return folder


def test_of_many_histograms_those_that_stand_out_are_shown_and_all_can_be_reached(tmp_path, monkeypatch):
    monkeypatch.setattr(histograms, "_READ_SECONDS", -1)  # One at each request.
    log, survey = layerglass.read_run(write_histograms(tmp_path)), histograms.HistogramRanges()
    assert [survey.selection(log, "w", 2)["unchecked"] for _ in range(2)] == [399, 398]
    monkeypatch.setattr(histograms, "_READ_SECONDS", 600)
    found = survey.selection(log, "w", 3)
    assert [each["position"] for each in found["steps"]] == [0, 101, 199, 202, 303, 399]
    assert (found["nonfinite_from"], found["unchecked"]) == (101, 0)
    assert [each["step"] for each in survey.selection(log, "w", 3, 249, 252)["steps"]] == [249, 0, 1]


def test_the_page_marks_the_one_histogram_with_a_nan_and_zooms_to_its_neighbours(page, serve, tmp_path):
    visit(page, serve(write_histograms(tmp_path / "a")), "run=a&tab=histograms")
    figure = chart(page, "w")
    for look in ("Ridges", "Bands"):
        page.get_by_role("button", name=look).click()
        expect(figure.locator(".cross")).to_have_count(1)
    figure.locator("svg.run-drawing").click()
    expect(figure).to_contain_text("160 of 400")
    figure.get_by_role("button", name="Show all").click()
    expect(figure).not_to_contain_text("160 of 400")


def test_the_pointer_reads_each_pass_and_each_value_at_a_repeated_step(page, serve, tmp_path):
    first, second = ([(step, level) for step in range(1, 11)] for level in (3.0, 2.0))
    write(tmp_path / "a", [*first, *second, (10, 40.0), (10, 2.0)])
    visit(page, serve(tmp_path), "run=a&tab=plots")
    figure = chart(page, "loss")
    expect(figure).to_contain_text("steps go back once")
    area = figure.locator(".chart-pointer")
    box = area.bounding_box()
    page.mouse.move(box["x"] + box["width"] - 13, box["y"] + 25)
    expect(page.get_by_role("tooltip").locator("div")).to_have_text(["loss · pass 240", "loss · pass 13"])
    drag(page, area, (0.4, 0.5), (0.7, 0.5))
    assert 1 < span(chart(page, "loss"))[0] < 10
    area.hover()
    expect(page.get_by_role("tooltip").locator("b")).to_have_text(["3", "2"])


def test_each_text_of_one_step_can_be_read(page, serve, tmp_path):
    with layerglass.Run(tmp_path / "a") as run:
        for step, text in ((5, "one"), (5, "two"), (1, "three")):
            run.log_text("sample", text, step)
    visit(page, serve(tmp_path), "run=a&tab=text")
    for position, text in reversed(list(enumerate(("one", "two", "three")))):
        page.get_by_role("slider").fill(str(position))
        expect(page.locator(".run-text")).to_have_text(text)
    expect(page.get_by_text("1 of 2 at this step")).to_be_visible()
