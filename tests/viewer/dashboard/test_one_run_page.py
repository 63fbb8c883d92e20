import csv
import gzip
import io
import json

import numpy as np
import pytest
from dashboards import chart, drag, names, settles, span, visit, write_run
from PIL import Image
from playwright.sync_api import expect

import layerglass
from layerglass.profiling import compare_profiles

# The heights of the highest pixels that are not grey, by column.
PEAKS = """canvas => {
    const {data, width, height} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const coloured = at => data[at + 3] > 30 && data[at + 2] - data[at] > 80;
    return Array.from({length: width}, (_, x) => {
        for (let y = 0; y < height; y++) if (coloured(4 * (y * width + x))) return 1 - y / height;
        return 0;
    });
}"""


def spikes_in(figure):
    high = np.array(figure.locator("canvas").first.evaluate(PEAKS)) > 0.7
    return int((high[1:] & ~high[:-1]).sum())


def downloaded(page, figure, choice):
    figure.get_by_role("button", name="Download").click()
    with page.expect_download() as download:
        figure.get_by_role("button", name=choice).click()
    return download.value.path().read_bytes()


def test_every_spike_of_one_step_is_on_screen_however_the_curve_is_shown(page, serve, tmp_path):
    values = np.random.default_rng(0).uniform(1, 1.1, 200_000)
    values[5003::9973] = 9
    visit(page, serve(write_run(tmp_path / "a", signal=values.tolist())), "run=a&tab=plots")
    settles(page, lambda: spikes_in(chart(page, "signal")), 20)
    with page.expect_response(lambda answer: '"trends":true' in (answer.request.post_data or "")):
        page.get_by_label("Smoothing").fill("1")
    settles(page, lambda: spikes_in(chart(page, "signal")), 20)
    page.get_by_role("button", name="Log scale").click()
    expect(chart(page, "signal").get_by_role("button", name="log")).to_have_attribute("aria-pressed", "true")
    settles(page, lambda: spikes_in(chart(page, "signal")), 20)


def test_zoom_and_cursor_are_linked_and_reach_single_points(page, serve, tmp_path):
    steps = range(1, 50_001)
    visit(page, serve(write_run(tmp_path / "a", rising=steps, falling=steps[::-1])), "run=a&tab=plots")
    rising, falling = chart(page, "rising"), chart(page, "falling")
    for _ in range(3):
        before = rising.get_attribute("data-span")
        drag(page, rising.locator(".chart-pointer"), (0.5, 0.5), (0.55, 0.5))
        expect(rising).not_to_have_attribute("data-span", before)
        low, high = span(chart(page, "rising"))
    settles(page, lambda: span(chart(page, "falling")), [low, high])
    assert 2 < high - low < 20
    rising.locator(".chart-pointer").hover()
    step = page.get_by_role("tooltip").locator("strong").inner_text().removeprefix("Step ")
    assert low < int(step.replace(",", "")) < high
    expect(page.get_by_role("tooltip").locator("b")).to_have_text(step)
    settles(page, lambda: max(falling.locator(".chart-pointer").evaluate(PEAKS)) > 0, True)  # The cursor's dot.
    page.get_by_role("button", name="Reset zoom").click()
    expect(falling).to_have_attribute("data-span", "1 50000")


def test_plots_go_by_epoch_and_time_and_are_downloaded(page, serve, sweep):
    visit(page, serve(sweep), "run=trial-7&tab=plots")
    expect(chart(page, "Update ratios").locator("figcaption span")).to_have_count(6)
    page.get_by_role("button", name="Epoch").click()
    settles(page, lambda: span(chart(page, "Loss")), pytest.approx([1 / 45, 8]))
    page.get_by_role("button", name="Time").click()
    run = layerglass.read_run(sweep / "trial-7")
    seconds = pytest.approx([np.ptp(run.times("val/accuracy"))], abs=1e-4)
    settles(page, lambda: np.diff(span(chart(page, "val/accuracy"))).tolist(), seconds)
    rows = csv.DictReader(io.StringIO(downloaded(page, chart(page, "Loss"), "CSV").decode()))
    assert [float(row["value"]) for row in rows if row["tag"] == "loss"] == run.scalar("loss")[1].tolist()
    picture = Image.open(io.BytesIO(downloaded(page, chart(page, "Loss"), "PNG")))
    assert (0, 114, 178, 255) in [colour for _, colour in picture.getcolors(2**24)]


def test_restarts_and_points_that_are_not_finite_are_marked(page, serve, tmp_path):
    write_run(tmp_path / "a", score=[1, 2, 3, 4])
    with layerglass.Run(tmp_path / "a") as run:
        run.restart(3)
        for step, value in ((3, 5), (4, np.inf)):
            run.log({"score": value}, step)
    page.add_init_script("""const pen = CanvasRenderingContext2D.prototype, write = pen.fillText; window.written = [];
        pen.fillText = function (...all) { written.push(all[0]); write.apply(this, all) }""")
    visit(page, serve(tmp_path), "run=a&tab=plots")
    pointer = chart(page, "score").locator(".chart-pointer")
    settles(page, lambda: {"restart", "NaN or Inf"} - set(page.evaluate("written")), set())
    pointer.hover(position={"x": pointer.bounding_box()["width"] - 14, "y": 22})
    expect(page.get_by_role("tooltip")).to_have_text("Step 4scoreInf")


def test_a_finding_leads_to_its_chart_and_its_histogram(page, serve, sweep):
    visit(page, serve(sweep), "run=trial-6")
    finding = page.get_by_role("region", name="Dead activations")
    expect(finding).to_contain_text("leaky ReLU")
    finding.get_by_role("link", name="Open the chart").click()
    expect(page.locator(".chart.wide")).to_have_attribute("aria-label", "Dead units")
    expect(page.locator(".chart.wide")).to_be_in_viewport()
    page.go_back()
    finding.get_by_role("link", name="Histogram").click()
    histogram = chart(page, "activations/body.1")
    expect(histogram.locator(".ridge")).to_have_count(19)
    expect(histogram).to_contain_text("step 360min 0 · mean 0 · max 0")
    page.get_by_role("button", name="Bands").click()
    histogram.locator("svg").hover(position={"x": 50, "y": 50})
    expect(histogram.locator("b")).to_have_text("step 1")


def test_a_finding_leads_to_its_layer_and_the_graph_follows_the_step(page, serve, sweep):
    run = layerglass.read_run(sweep / "trial-6")
    visit(page, serve(sweep), "run=trial-6")
    page.get_by_role("link", name="Show the layer").click()
    panel = page.locator(".side-panel")
    expect(panel).to_contain_text("body.1/relu")
    (since,) = (finding.step for finding in run.findings() if finding.kind == "dead_activations")
    expect(panel).to_contain_text(f"{100 * run.entry('dead/body.1', 'scalar', since):.3g}%")
    page.get_by_role("button", name="Gradient norms").click()
    page.get_by_role("complementary", name="Layers").get_by_title("head.weight").click()
    for position, step in ((1, 10), (3, 30)):
        page.get_by_role("slider").fill(str(position))
        expect(panel).to_contain_text(f"Gradient norms {run.entry('gradient_norm/head.weight', 'scalar', step):.2g}")
    page.get_by_placeholder("Search nodes").fill("max_pool")
    expect(page.locator(".result-count")).to_be_visible()  # Enter does nothing until the server has answered.
    page.keyboard.press("Enter")
    expect(panel).to_contain_text("body.2/max_pool")


def test_images_text_and_tensors_follow_their_sliders(page, serve, tmp_path):
    with layerglass.Run(tmp_path / "a") as run:
        for step in (10, 20):
            run.log_image("picture", np.zeros((step, 8), np.uint8), step)
            run.log_text("sample", f"<b>at {step}</b>", step)
            run.log_tensor("values", np.append(np.arange(119.0) * step, np.nan).reshape(2, 20, 3), step)
    visit(page, serve(tmp_path), "run=a&tab=images")
    for tab, last, first in (
        ("Images", "8 × 20", "8 × 10"),
        ("Text", "<b>at 20", "<b>at 10"),
        ("Tensors", "max 2,360", "max 1,180"),
    ):
        page.get_by_role("link", name=tab).click()
        expect(page.get_by_role("figure")).to_contain_text(last)
        page.get_by_role("slider").fill("0")
        expect(page.get_by_role("figure")).to_contain_text(first)
    page.get_by_label("Index on axis 0").fill("1")
    expect(page.locator(".run-tensor tbody td").first).to_have_text("600")
    expect(page.locator(".run-tensor tbody td").last).to_have_text("NaN")


def test_the_pipeline_and_the_checkpoints(page, serve, sweep):
    visit(page, serve(sweep), "run=trial-7&tab=data")
    expect(page.locator(".stage strong")).to_have_text(["Digits", "AddNoise", "RandomSampler", "DataLoader"])
    expect(page.get_by_role("region", name="AddNoise")).to_contain_text("std0.2")
    page.get_by_role("link", name="Checkpoints").click()
    saved = layerglass.training.list_checkpoints(sweep / "trial-7")
    expect(page.locator("tbody tr").first).to_contain_text(f"{saved[-1].metrics['val/accuracy']:.4g}")
    page.get_by_label("step 360").check()
    page.get_by_label("step 45").check()
    before, after = (saved[at].state()["model"]["head.weight"] for at in (0, -1))
    change = f"{100 * (after - before).norm() / before.norm():.3g}%"
    expect(page.get_by_role("row", name="head.weight")).to_contain_text(change)


def test_a_profile_is_shown_downloaded_and_compared(page, serve, sweep):
    profile = layerglass.read_run(sweep / "trial-7").profile()
    visit(page, serve(sweep), "run=trial-7&tab=profile")
    expect(page.locator(".run-phases dt")).to_contain_text(["Data", "Forward", "Backward", "Optimizer"])
    toggle = page.get_by_label("Open or close stem")
    if toggle.get_attribute("aria-expanded") == "false":
        toggle.click()
    expect(page.get_by_role("row", name="stem.0")).to_contain_text("Conv2d")
    page.get_by_role("button", name="Operators").click()
    expect(page.locator("tbody td").first).to_have_text(profile.operators[0].operator)
    page.get_by_role("button", name="On the graph").click()
    expect(page.locator(".legend select")).to_have_value("time")
    with page.expect_download() as download:
        page.get_by_role("link", name="Trace for Perfetto").click()
    assert json.loads(gzip.decompress(download.value.path().read_bytes()))["traceEvents"]
    visit(page, serve(sweep), "view=compare&runs=trial-7,trial-1&tab=profiles")
    headline = compare_profiles(profile, layerglass.read_run(sweep / "trial-1").profile()).headline
    expect(page.get_by_role("heading", name=headline)).to_be_visible()
    expect(page.get_by_role("row", name="body.0")).to_be_visible()


def test_what_was_not_logged_comes_with_the_line_that_logs_it(page, serve, tmp_path):
    visit(page, serve(write_run(tmp_path / "a", loss=[3, 2, 1])), "run=a")
    expect(page.get_by_role("listitem").filter(has_text="Does it overfit?")).to_contain_text('"val/loss"')
    lines = {"Histograms": "histogram", "Images": "log_image", "Graph": "log_graph", "Data": "batches("}
    for tab, line in (lines | {"Checkpoints": "CheckpointListener", "Profile": "ProfileListener"}).items():
        page.get_by_role("link", name=tab, exact=True).click()
        expect(page.locator(".state code")).to_contain_text(line)


@pytest.mark.parametrize("tool", ["tensorboard", "mindspore"])
def test_every_view_of_the_sample_logs_shows_what_they_hold(page, serve, samples, tool):
    runs = layerglass.training.read_runs(samples / tool)
    visit(page, serve(samples / tool))
    for fold in page.get_by_role("button", name="earlier attempt").all():
        fold.click()
    expect(names(page).get_by_role("link")).to_have_text([run.name for run in runs])
    page.get_by_role("link", name="Compare").first.click()
    chart(page, runs[0].tags()[-1])
    page.get_by_role("link", name="Lineage").click()
    expect(page.locator(".threads a")).to_have_count(len(runs))
    for run in runs:
        page.goto(f"{page.url.partition('#')[0]}#page=runs&run={run.name}")
        expect(page.get_by_role("heading", level=1)).to_have_text(run.name)
        expect(page.locator(".run-finding h2")).to_have_text([finding.title for finding in run.findings()])
        counts = {
            "Plots": (".chart-pointer", len(run.tags())),
            "Histograms": (".histogram:has(svg)", len(run.tags("histogram"))),
            "Images": ("figcaption:not(:empty)", len(run.tags("image"))),
            "Text": (".run-text:not(:empty)", len(run.tags("text"))),
            "Tensors": (".run-tensor", len(run.tags("tensor"))),
            "Graph": (".graph-view .legend", int(run.graph() is not None)),
            "Data": (".stage", len(run.lineage.get("pipeline", []))),
        }
        for tab, (selector, count) in counts.items():
            if count:
                page.locator(".runs-head").get_by_role("link", name=tab).last.click()
                expect(page.locator(selector), f"{run.name}: {tab}").to_have_count(count)
