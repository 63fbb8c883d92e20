"""Nothing of the user's inputs, weights or activations can be read from a report, unless that was asked for."""

import base64
import dataclasses
import gzip
import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnx import helper, numpy_helper
from playwright.sync_api import expect
from viewing import Screen

import layerglass
from layerglass.base.redaction import is_setting, redacted_message, redacted_text
from layerglass.cli.diff import command
from layerglass.report.previews import preview_of
from layerglass.report.redaction import redacted_preview

CHANCE = np.random.default_rng(0)
COEFFICIENTS = CHANCE.normal(size=6).astype("f")
IMAGE = CHANCE.uniform(1, 255, (28, 28)).astype("f")


def model(path, nodes, x, **weights):
    ends = [helper.make_tensor_value_info(name, 1, shape) for name, shape in (("x", x.shape), ("y", None))]
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    graph = helper.make_graph(nodes, "m", ends[:1], ends[1:], stored)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def scaled(folder):
    """The difference of the two results is the input itself."""
    nodes = [helper.make_node("Mul", ["x", "c"], ["y"], "scale")]
    sides = [model(folder / f"{c}.onnx", nodes, IMAGE, c=np.float32(c)) for c in (1, 2)]
    return layerglass.diff(*sides, {"x": IMAGE}), IMAGE


def regressor(folder):
    def side(name, coefficients):
        settings = {"coefficients": coefficients.tolist(), "intercepts": [0.0], "post_transform": "NONE"}
        node = helper.make_node("LinearRegressor", ["x"], ["y"], "fit", domain="ai.onnx.ml", **settings)
        return model(folder / name, [node], x)

    x = CHANCE.normal(size=(64, 6)).astype("f")
    sides = side("golden.onnx", COEFFICIENTS), side("suspect.onnx", COEFFICIENTS[::-1])
    return layerglass.diff(*sides, {"x": x}), COEFFICIENTS


def clipped(folder):
    golden = model(folder / "golden.onnx", [helper.make_node("Abs", ["x"], ["y"])], IMAGE)
    nodes = [helper.make_node("Abs", ["x"], ["a"]), helper.make_node("Clip", ["a", "", "top"], ["y"])]
    suspect = model(folder / "suspect.onnx", nodes, IMAGE, top=np.float32(123.5))
    return layerglass.diff(golden, suspect, {"x": IMAGE}), IMAGE


class Gate(torch.nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, x):
        return self.act(x)


def recorded(folder):
    x = torch.tensor([[-1.2345678, 7.6543211]])
    for name, slope in (("golden", 0.0), ("suspect", 0.5)):
        with layerglass.capture(net := Gate(torch.nn.LeakyReLU(slope)), folder / name):
            net(x)
    return layerglass.diff(folder / "golden", folder / "suspect"), x.numpy()


def readable(content):
    """With the answers of a page unpacked."""
    text = content.decode(errors="replace") if isinstance(content, bytes) else html.unescape(content)
    if packed := re.search(r'id="answers">([^<]*)', text):
        return (
            text.partition("<iframe")[0] * ("<iframe" in text) + gzip.decompress(base64.b64decode(packed[1])).decode()
        )
    return text


def given_away(content, secrets):
    numbers = np.array([float(n) for n in re.findall(r"\d+\.\d{4,}", readable(content))])
    return [x for x in np.abs(secrets.ravel()) if np.isclose(numbers, x, rtol=1e-6, atol=0).any()]


def saved(report, path, **options):
    report.save(path, **options)
    return path.read_bytes()


@pytest.mark.parametrize("case", [scaled, regressor, clipped, recorded])
def test_no_form_of_a_report_holds_values_unless_they_are_asked_for(case, tmp_path):
    report, secrets = case(tmp_path)
    assert report.verdict == "diverged"
    assert given_away(saved(report, tmp_path / "full.html", with_values=True), secrets)
    report.save(tmp_path / "full.json", with_values=True)
    for each in (report, layerglass.Report.load(tmp_path / "full.json")):
        forms = {end: saved(each, tmp_path / f"r.{end}") for end in ("json", "html", "txt", "dot", "vis", "vis.db")}
        forms |= {"dict": json.dumps(each.to_dict()), "text": str(each), "cell": each._repr_html_()}
        forms["graph"] = layerglass.open_graph(each)._repr_html_()
        assert {form: found for form, content in forms.items() if (found := given_away(content, secrets))} == {}
        assert not re.search('"(heat|histograms|worst|mean)"', readable(forms["json"]) + readable(forms["html"]))


def test_the_command_leaves_values_out_unless_it_is_given_with_values(tmp_path):
    regressor(tmp_path)[0].save(full := tmp_path / "full.json", with_values=True)
    for options in ([], ["--with-values"]):
        printed = CliRunner().invoke(command, [str(full), "--json", "-o", str(tmp_path / "r.json"), *options]).stdout
        assert json.loads(printed)["holds_values"] == bool(options)
        assert len(given_away((tmp_path / "r.json").read_bytes(), COEFFICIENTS)) == 6 * bool(options)


def test_settings_stay_in_a_report(tmp_path):
    [culprit] = clipped(tmp_path)[0].to_dict()["culprits"]
    assert "above 123.5; the golden's goes from about 1 to about 300." in culprit["explanation"]
    assert culprit["cause"]["details"] == {"range": [1, 123.5], "seen": [1, 300]}
    stored = json.loads(saved(regressor(tmp_path)[0], tmp_path / "r.json"))
    [(_, attributes)] = stored["graph"]["overlays"]["attributes"]
    assert attributes == {"coefficients": "left out", "intercepts": "left out", "post_transform": "NONE"}


def test_a_released_report_opens_with_its_values_and_is_saved_without(tmp_path):
    old = shutil.copy(Path(__file__).parents[1] / "promises" / "stored" / "report-1.json", tmp_path)
    report = layerglass.Report.load(old)
    looks = json.loads(Path(old).read_bytes())["exhibit"]["looks"]
    assert looks[0][1]["worst"]
    assert json.loads(saved(report, tmp_path / "same.json", with_values=True))["exhibit"]["looks"] == looks
    [(_, look)] = json.loads(saved(report, tmp_path / "again.json"))["exhibit"]["looks"]
    assert look.keys() == {"statistics", "error", "redacted"}


@pytest.mark.parametrize("shape", [(), (7,), (127,), (28, 28), (1, 3, 224, 224), (4096, 1), (2, 5000)])
def test_the_picture_of_the_error_has_few_large_blocks_in_powers_of_ten(shape):
    golden = CHANCE.normal(size=shape).astype("f") * np.ones(shape, "f")
    look = redacted_preview(preview_of(np.asarray(golden + 0.03), np.asarray(golden)))
    cells = np.array(look["blocks"]["cells"]) if np.size(golden) >= 128 else np.zeros(0)
    assert ("blocks" in look) == bool(cells.size)
    assert cells.size <= min(64, np.size(golden) / 64)
    assert set(cells.ravel()) <= {0.01, 0.1}


def test_the_picture_shows_where_the_error_is():
    suspect = (golden := np.ones((64, 64), "f")).copy()
    suspect[56:, :8] = 2
    assert np.argwhere(preview_of(suspect, golden)["blocks"]["cells"]).tolist() == [[7, 0]]


def test_the_places_that_an_input_picks_are_not_listed(tmp_path):
    def side(name, reduction):
        node = helper.make_node("ScatterElements", ["table", "ids", "rows"], ["y"], reduction=reduction)
        nodes = [helper.make_node("Cast", ["x"], ["ids"], to=7), helper.make_node("Sin", ["x"], ["rows"]), node]
        return model(tmp_path / name, nodes, x, table=np.full((500, 4), 0.5, "f"))

    x = np.repeat(np.float32([[137], [402]]), 4, 1)
    report = layerglass.diff(side("golden.onnx", "add"), side("suspect.onnx", "mul"), {"x": x})
    pattern = "The error is confined to 2 of 500 channels or positions (137, 402), along axis 0 of [500, 4]."
    report.culprits[0] = dataclasses.replace(report.culprits[0], cause=None, pattern=pattern)
    assert report.to_dict()["culprits"][0]["pattern"] == pattern.replace(" (137, 402)", "")


def test_only_settings_count_as_settings():
    kept = {"epsilon": 1e-5, "strides": [2, 2], "mode": "nearest", "keepdim": True, "1": "-1", "dtype": "torch.int8"}
    data = {"scale": [0.5], "keys_int64s": [7], "classlabels_strings": ["a"], "value_float": 0.5, "0.1": 7, "0": "Ann"}
    assert {name for name, value in (kept | data).items() if is_setting(name, value)} == kept.keys()


@pytest.mark.parametrize(
    ("sentence", "wanted"),
    [
        ("they reach 2.57e+05, past 65504.", "they reach about 300000, past 65504."),
        ("from finite inputs that reach 12.3.", "from finite inputs that reach about 10."),
        (
            "covers -1.5 to 1.5, but the values go from -3.21 to 7.7.",
            "1.5, but the values go from about -3 to about 8.",
        ),
        ("clipped to the range from -0.25 to 0.25.", "from -0.25 to 0.25."),
        ("clipped to the range from -0.3127 to 0.21.", "from about -0.3 to about 0.2."),
        ("its argument eps is 0.001 where the golden has 1e-05.", "is 0.001 where the golden has 1e-05."),
        ("its argument w is [0.5, 0.7] where the golden has [0.7, 0.5].", "its argument w differs."),
    ],
)
def test_sentences_keep_settings_and_only_the_size_of_values(sentence, wanted):
    assert redacted_text(sentence).endswith(wanted)


def test_a_runtimes_message_keeps_shapes_and_loses_values():
    assert redacted_message("bad tensor([[3, 4]]) or [0.25, 1.5] for [1, 3], idx=812") == (
        "bad (left out) or (left out) for [1, 3], idx=(left out)"
    )


def test_a_graph_without_its_culprits_statistics_never_passes(tmp_path):
    x = torch.linspace(-1, 1, 256).reshape(2, 128)
    for name, slope in (("golden", 0.0), ("suspect", 0.5)):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(128, 128) for _ in range(6)] + [torch.nn.Linear(128, 8), torch.nn.LeakyReLU(slope)]
        with layerglass.capture(net := torch.nn.Sequential(*layers), tmp_path / name):
            net(x)
    layerglass.diff(tmp_path / "golden", tmp_path / "suspect").save(graph := tmp_path / "r.vis")
    assert layerglass.diff(graph).verdict == "diverged"
    again = layerglass.diff(graph, tolerance=0.01)
    assert again.verdict == "inconclusive"
    assert "--with-values" in again.headline


def test_the_live_page_shows_values_and_the_saved_page_says_that_it_has_none(show, page, tmp_path):
    report = scaled(tmp_path)[0]
    expect(show(report).panel.locator("table.worst")).to_be_visible()
    report.save(tmp_path / "r.html")
    panel = Screen(page, (tmp_path / "r.html").as_uri()).panel
    expect(panel.locator(".tensor-preview")).to_contain_text("were left out of this report")
    expect(panel.locator(".tensor-preview")).to_contain_text("Relative error, 28 rows × 28")
    expect(panel.locator("table.worst, svg.bins")).to_have_count(0)


def test_a_profile_in_a_cell_holds_no_attributes(tmp_path):
    regressor(tmp_path)
    assert not given_away(layerglass.profile(tmp_path / "golden.onnx")._repr_html_(), COEFFICIENTS)
