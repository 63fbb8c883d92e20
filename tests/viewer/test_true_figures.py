"""A report in the page says what the terminal says, beside the right node."""

import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect
from viewed_files import FAULTY, comparison, stack, write_vis
from viewing import LIGHT_BLUE, Screen, command

import layerglass
from layerglass.base.printing import percent
from layerglass.drawing.wording import amount
from layerglass.report.contributors import harm_text

CULPRIT = "/layers.5/mlp/LeakyRelu"
BROKEN_LINES = """() => [...document.querySelectorAll(".numbers td:not(.setting), .number")].filter((element) => {
    const range = document.createRange();
    range.selectNodeContents(element);
    return new Set([...range.getClientRects()].map((rect) => Math.round(rect.top))).size > 1;
}).map((element) => element.textContent)"""
CUT_OFF = """() => [...document.querySelectorAll("body, .workbench, .verdict p, .top-bar, .bench-tools, .tensor")]
    .filter((element) => element.scrollWidth > element.clientWidth + 1).map((element) => element.className)"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return stack(folder / "golden.onnx"), stack(folder / "suspect.onnx", faulty=(5,))


@pytest.fixture(scope="module")
def report(pair):
    return layerglass.diff(*pair)


@pytest.fixture(scope="module")
def int8(pair):
    from onnxruntime.quantization import quantize_dynamic

    # With all 8 bits, one layer really saturates on x86 without VNNI.
    quantize_dynamic(pair[0], path := pair[0].with_name("int8.onnx"), reduce_range=True)
    return layerglass.diff(pair[0], path, max_error=1e-6)


def test_an_error_reads_as_it_does_in_the_terminal(show, report, tmp_path):
    errors = [1.02, 1.63, 0.995, 0.9949, 0.125, 0.0245, 0.052, 0.001, 0.00099996, 4.6e-6, 1e-12, 0.0, 1.125, 123.456]
    stored = json.loads(report.to_stored())
    stored["culprits"] = [stored["culprits"][0] | {"node": f"n{at}", "error": error} for at, error in enumerate(errors)]
    (path := tmp_path / "report.json").write_text(json.dumps(stored))
    screen = show(path)
    screen.tab("Findings")
    expect(screen.panel.locator(".culprit-card .muted")).to_contain_text([f"Introduces {percent(e)};" for e in errors])


def test_no_number_breaks_across_lines_in_a_narrow_panel(show, page, tmp_path):
    document = comparison()
    for side, mean in (("NPU", "4.967054e-09"), ("Bench", "-9.934108e-09")):
        for slot in document[side]["node"][FAULTY]["output_data"].values():
            slot |= {"Mean": mean, "requires_grad": "True"}
    page.set_viewport_size({"width": 1280, "height": 800})
    screen = show(write_vis(tmp_path / "graphs" / "compare.vis", document))
    expect(screen.panel.locator(".tensor .mono").first).to_have_text("float32 4×6")
    expect(screen.panel.get_by_title("-9.934108e-09")).to_have_text("-9.934e-9")
    assert page.evaluate(BROKEN_LINES) == page.evaluate(CUT_OFF.replace(".verdict p, ", "")) == []


def test_a_quantized_product_and_its_partner_lead_to_each_other_and_show_one_error(show, int8, page):
    screen = show(int8, at="#node=/layers.3/mlp/MatMul_quant")
    error = screen.panel.locator(".facts div", has_text="Error introduced")
    expect(error).to_contain_text("%")
    figure = error.text_content()
    for name in ("/layers.3/mlp/MatMul", "/layers.3/mlp/MatMul_quant"):
        page.keyboard.press("x")
        expect(screen.panel.locator(".node-name")).to_have_text(name)
        expect(error).to_have_text(figure)


def test_the_harmful_steps_keep_the_reports_figures_and_the_chart_tells_bars_apart(show, int8, page):
    screen = show(int8)
    screen.colour_by("Parameters")
    told = [f"{s.node}Harm {harm_text(s.harm, s.measure)} · Own error {percent(s.error)}" for s in int8.contributors]
    assert len(told) == 5
    expect(screen.panel.locator(".contributors button")).to_contain_text(told)
    bars = page.locator(".depth-chart .bar").evaluate_all(
        "(bars) => bars.map((bar) => ({...bar.getBoundingClientRect().toJSON(), fill: bar.getAttribute('fill')}))"
    )
    tall = sorted(bars, key=lambda bar: -bar["height"])[:12]
    assert tall[-1]["height"] > 15 and len({bar["fill"] for bar in tall}) > 2
    page.mouse.click(tall[0]["x"] - 4, tall[0]["y"] + 5)
    expect(screen.selected()).to_contain_text("MatMul_quant")


def test_a_harmful_step_that_only_reads_weights_is_drawn_with_the_terminals_figure(show, page, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(stack(golden := tmp_path / "golden.onnx", layers=2))
    table = np.random.default_rng(0).normal(0, 1, (8, 32)).astype("f")
    table[7, 0] = 150  # It sets the scale of the whole table.
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (table, np.arange(4)), ("table", "positions")))
    for node in model.graph.node:
        node.input[:] = ["placed" if name == "x" else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Add", ["x", "rows"], ["placed"], "/embed/Add"))
    model.graph.node.insert(0, onnx.helper.make_node("Gather", ["table", "positions"], ["rows"], "/embed/Gather"))
    onnx.save(model, golden)
    quantize_dynamic(golden, suspect := tmp_path / "int8.onnx")
    report = layerglass.diff(golden, suspect, max_error=1e-3)
    worst = report.contributors[0]
    assert (report.verdict, worst.node) == ("degraded", "/embed/Gather")
    screen = show(report)
    expect(screen.panel.locator(".contributors b")).to_have_text([step.node for step in report.contributors])
    screen.panel.locator(".contributors button").first.click()
    expect(screen.panel.locator(".contributor")).to_contain_text(f"Own error {percent(worst.error)}")
    expect(screen.panel.locator(".facts div", has_text="Error introduced")).to_contain_text(percent(worst.error))
    assert screen.bordered(1) == {worst.node: LIGHT_BLUE}


def test_a_steps_own_error_is_told_apart_from_what_it_introduces(show, int8, tmp_path):
    stored = json.loads(int8.to_stored())
    stored["contributors"][0]["error"] = 0.14
    (path := tmp_path / "report.json").write_text(json.dumps(stored))
    screen = show(path, at=f"#node={int8.contributors[0].node}")
    introduced = screen.panel.locator(".facts div", has_text="Error introduced").locator("dd").inner_text().strip()
    for text in ("Own error 14%", f"The error introduced, {introduced}, is"):
        expect(screen.panel.locator(".contributor")).to_contain_text(text)


def test_a_count_and_a_shape_read_alike_in_the_graph_and_in_the_panel(show, tmp_path):
    weight = onnx.numpy_helper.from_array(np.zeros((384, 1540), "f"), "w")
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [2, size]) for name, size in (("x", 384), ("y", 1540)))
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", "xw", "y", "product")], "g", [x], [y], [weight])
    onnx.save(onnx.helper.make_model(graph), path := tmp_path / "wide.onnx")
    screen = show(path)
    expect(screen.panel.locator(".entry-list small").first).to_have_text("input · float32 2×384")
    screen.click("product")
    expect(screen.panel.locator(".facts").first).to_have_text(
        f"Parameters{amount(384 * 1540, 'x').removesuffix(' xs')}"
    )


def test_nan_has_a_row_of_its_own_in_the_chart(show, page, tmp_path):
    document = comparison(fault=None)
    for slot in document["NPU"]["node"][FAULTY]["output_data"].values():
        slot |= dict.fromkeys(("Max", "Min", "Mean", "Norm"), "nan")
    show(write_vis(tmp_path / "graphs" / "compare.vis", document))
    expect(page.locator(".tick text").first).to_have_text("NaN or Inf")
    row, dot = page.locator(".tick path").first.bounding_box(), page.locator(".depth-chart circle").bounding_box()
    assert dot["y"] + dot["height"] / 2 == pytest.approx(row["y"], abs=2)


def test_every_node_of_a_saved_report_has_its_settings_and_the_picture_has_the_cause(show, report, page, tmp_path):
    report.save(path := tmp_path / "report.json")
    screen = show(path, at="#node=/layers.2/mlp/LeakyRelu")
    expect(screen.panel.get_by_role("row", name="alpha")).to_have_text("alpha0.1250.125")
    with page.expect_download() as svg:
        screen.button("SVG").click()
    assert report.culprits[0].cause.text in "".join(ElementTree.parse(svg.value.path()).getroot().itertext())


def test_a_number_that_was_computed_from_the_data_is_not_saved_as_a_setting(tmp_path):
    import torch

    class Scaled(torch.nn.Module):
        def forward(self, x):
            return torch.softmax(x * x.tolist()[0][0], 1)

    layerglass.diff(Scaled(), Scaled(), (torch.full((2, 40), 0.734375),)).save(path := tmp_path / "report.json")
    settings = [found for _, found in json.loads(path.read_text())["graph"]["overlays"]["attributes"]]
    assert any(found.get("dim") == "1" for found in settings)
    assert "734375" not in path.read_text()


def test_a_reshape_before_a_culprit_goes_with_its_like_and_does_not_share_the_blame(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(36, 40, bias=False))
    weight = onnx.numpy_helper.from_array(-model[2].weight.detach().numpy().T, "w")
    chain = [("Tanh", "x", "t"), ("Flatten", "t", "f"), ("MatMul", "fw", "y")]
    x, y = (onnx.helper.make_tensor_value_info(name, 1, shape) for name, shape in (("x", [2, 6, 6]), ("y", [2, 40])))
    graph = onnx.helper.make_graph([onnx.helper.make_node(*each, each[0]) for each in chain], "g", [x], [y], [weight])
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path := tmp_path / "port.onnx")
    report = layerglass.diff(model, path, (torch.randn(2, 6, 6),))
    pairs = report.side_by_side
    partners = {pairs.golden.nodes[own].scope: report.graph.nodes[to].op for own, to in pairs.suspect_of.items()}
    assert partners == {("0",): "Tanh", ("1",): "Flatten", ("2",): "MatMul"}


def test_diff_view_shows_both_sides_of_a_wrong_weight(page, pair, tmp_path):
    model = onnx.load(pair[0])
    weight = onnx.numpy_helper.to_array(model.graph.initializer[4]).copy()
    weight[7, 9] += 3
    model.graph.initializer[4].CopyFrom(onnx.numpy_helper.from_array(weight, "w4"))
    onnx.save(model, suspect := tmp_path / "suspect.onnx")
    with command("diff", pair[0], suspect, "--view") as process:
        weights = Screen(page, process.url).panel.locator(".section", has_text="w4").last
        weights.get_by_role("button", name="Show values").click()
        row = weights.locator(".worst tbody tr")
        expect(row.locator("th")).to_have_text("[7, 9]")
        assert np.allclose(np.array(row.locator("td").all_inner_texts(), float), weight[7, 9] - [0, 3], atol=1e-4)
        page.close()


@pytest.mark.parametrize("language", ["en", "zh"])
def test_a_report_is_readable_on_a_phone(show, report, page, language):
    page.set_viewport_size({"width": 390, "height": 844})
    screen = show(report)
    if language == "zh":
        screen.button("中文").click()
    expect(page.locator(".pane")).to_have_count(1)
    expect(screen.panel.locator(".culprit-card")).to_be_visible()
    assert screen.is_in_sight(CULPRIT) and screen.panel.bounding_box()["width"] > 360
    assert page.evaluate(CUT_OFF) == page.evaluate(BROKEN_LINES) == []
