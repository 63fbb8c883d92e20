import json
import subprocess

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect
from viewed_files import stack
from viewing import BLUE, CULPRIT, LIGHT_BLUE, Screen, command

import layerglass
from layerglass.cli import main
from layerglass.report.previews import preview_of

FIRST, SECOND = "/layers.5/mlp/LeakyRelu", "/layers.9/mlp/LeakyRelu"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return stack(folder / "golden.onnx"), stack(folder / "suspect.onnx", faulty=(5, 9))


@pytest.fixture(scope="module")
def report(pair):
    return layerglass.diff(*pair)


def test_diff_view_opens_on_the_verdict_and_the_first_culprit_beside_the_golden(page, pair):
    with command("diff", *pair, "--view") as process:
        screen = Screen(page, process.url)
        expect(page.get_by_role("region", name="Verdict")).to_contain_text("Divergedlayers.5.mlp")
        assert (screen.bordered(0), screen.bordered(1)) == ({FIRST: BLUE}, {FIRST: LIGHT_BLUE})
        assert screen.is_in_sight(FIRST) and screen.is_in_sight(FIRST, 1)
        expect(screen.panel.get_by_role("row", name="alpha")).to_have_text("alpha0.50.125")
        introduced = screen.boxes()
        assert introduced[FIRST]["fill"] == introduced["layers.9"]["fill"] == CULPRIT
        assert introduced["layers.0–4"]["fill"] == introduced["layers.6–8"]["fill"] != CULPRIT
        screen.colour_by("Error accumulated")
        assert screen.boxes()["layers.0–4"]["fill"] != screen.boxes()["layers.6–8"]["fill"]
        screen.button("Next culprit").click()
        assert screen.bordered() == {SECOND: BLUE}
        page.close()
        process.terminate()
        assert process.wait(20) == 1


def test_a_degraded_build_is_red_and_leads_to_the_step_that_does_most_harm(show, page):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 100))
    model[2].weight.data *= 20
    model[2].bias.data += 280
    report = layerglass.diff(model, model, (torch.randn(64, 32),), suspect_dtype="bfloat16", max_kl=0.1)
    screen = show(report)
    verdict = page.locator(".verdict.danger")
    for words in ("Degraded", "KL divergence", "Same first choice"):
        expect(verdict).to_contain_text(words)
    verdict.get_by_role("button", name=report.contributors[0].module).click()
    assert list(screen.bordered()) == [report.contributors[0].node]


def test_the_chart_and_the_graph_follow_each_other(show, report, page):
    screen = show(report)
    marker, dots = page.locator(".chart-focus"), page.locator(".depth-chart circle")
    expect(dots).to_have_count(2)
    expect(page.locator(".depth-chart .noise")).to_be_visible()
    dots.last.click()
    assert screen.bordered() == {SECOND: BLUE}
    at_culprit = marker.bounding_box()["x"]
    assert at_culprit == pytest.approx(dots.last.bounding_box()["x"] + 4.5, abs=4)
    screen.click("layers.0–4")
    screen.boxes()
    assert marker.bounding_box()["x"] < at_culprit - 300


def test_a_culprit_shows_its_tensors_its_cause_and_the_proof(show, report, tmp_path):
    report.save(path := tmp_path / "report.json", with_values=True)
    stored = json.loads(path.read_text())
    stored["culprits"][0] |= {"pattern": "Only negative elements differ.", "proof": {"output_error": 0.03}}
    stored["culprits"][0]["cause"] = {"kind": "attribute", "text": "The slope is 0.5.", "details": {}}
    stored["proof"] = {"output_error": 0.0, "noise": 1e-6, "complete": True, "text": "Mended, the outputs agree."}
    path.write_text(json.dumps(stored))
    screen = show(path)
    for text in ("Cause. The slope is 0.5.", "Only negative elements differ.", "the output error is 3%"):
        expect(screen.panel).to_contain_text(text)
    expect(screen.panel.locator(".bins path")).to_have_count(2)
    expect(screen.panel.locator(".heat-map")).to_be_visible()
    suspect, golden = map(float, screen.panel.locator(".worst tbody tr").first.locator("td").all_inner_texts())
    assert suspect == pytest.approx(4 * golden, rel=1e-4)
    screen.tab("Findings")
    expect(screen.panel).to_contain_text("Mended, the outputs agree.")


def test_an_html_report_works_from_one_file_with_no_request(page, pair, tmp_path):
    path, asked = tmp_path / "report.html", []
    assert CliRunner().invoke(main, ["diff", *map(str, pair), "-o", str(path)]).exit_code == 1
    page.on("request", lambda request: asked.append(request.url))
    screen = Screen(page, path.as_uri())
    assert (screen.bordered(0), screen.bordered(1)) == ({FIRST: BLUE}, {FIRST: LIGHT_BLUE})
    screen.double_click("layers.0–4")
    screen.double_click("layers.2")
    screen.click("/layers.2/Add")
    expect(screen.panel).to_contain_text("float32 4×32")
    screen.go_to("/layers.11/mlp/MatMul")
    assert screen.bordered(1) == {"/layers.11/mlp/MatMul": LIGHT_BLUE}
    page.go_back()
    screen.boxes()
    assert [url for url in asked if not url.startswith(("data:", "blob:"))] == [path.as_uri()]


@pytest.mark.parametrize("name", ["report.vis", "report.vis.db"])
def test_a_report_that_was_saved_for_tb_graph_ascend_opens_at_its_culprit_too(show, report, tmp_path, name):
    report.save(tmp_path / name)
    screen = show(tmp_path / name)
    assert screen.bordered() == {FIRST: BLUE}
    assert screen.boxes()[FIRST]["fill"] == CULPRIT


def test_two_captures_show_data_flow_times_and_their_kept_tensors(show, tmp_path):
    import zoo

    (golden, inputs), (port, _) = zoo.build("mlp"), zoo.build("mlp")
    port[3].bias.data[17] += 5
    for name, module in (("golden", golden), ("suspect", port)):
        with layerglass.capture(module, tmp_path / name, "module", tensors=True):
            module(**inputs)
    screen = show(layerglass.diff(tmp_path / "golden", tmp_path / "suspect"))
    assert screen.bordered(1) == {"3": LIGHT_BLUE}
    screen.button("Trace upstream").click()
    assert "1" in screen.lit() and "4" not in screen.lit()
    screen.panel.locator(".section", has_text="Outputs").get_by_role("button", name="Show values").click()
    expect(screen.panel.locator(".worst tbody th").first).to_contain_text(", 17]")
    screen.colour_by("Time")
    expect(screen.panel.locator(".facts").first).to_contain_text("Time")
    assert "3" in show(tmp_path / "suspect").boxes()


def test_analyze_view_colours_by_support_and_filters(page, tmp_path):
    flawed = onnx.load(stack(path := tmp_path / "stack.onnx"))
    flawed.graph.node[36].op_type = "Frobnicate"
    onnx.save(flawed, path)
    with command("analyze", "-gm", path, "-o", tmp_path, "--view", stderr=subprocess.DEVNULL) as process:
        screen = Screen(page, process.url)
        screen.band("unsupported").click()
        screen.button("Next").click()
        assert screen.boxes()["/layers.7/mlp/LeakyRelu"]["fill"] == CULPRIT
        screen.tab("Node")
        expect(screen.panel).to_contain_text("Op is unsupported.")
        page.close()


def test_one_wrong_element_of_a_large_tensor_shows_in_the_heat_map_and_masks_spoil_no_histogram():
    golden = np.random.default_rng(0).normal(size=(3, 500, 700)).astype("f")
    golden[0, :5], golden[0, 5:9] = -np.inf, np.finfo("f").min
    suspect = golden.copy()
    suspect[2, 499, 3] += 9
    suspect[1, 0, 699] = np.nan
    look = preview_of(suspect, golden)
    assert [row["index"] for row in look["worst"]] == [[1, 0, 699], [2, 499, 3]]
    assert [cell for row in look["heat"]["cells"] for cell in row if cell] == ["inf", 9.0]
    assert look["low"] > -10 and look["statistics"][0]["nonFinite"] == 5 * 700 + 1
