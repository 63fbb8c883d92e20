"""Which layers to keep in higher precision."""

import dataclasses
import json
import logging

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import zoo
from click.testing import CliRunner
from locating.test_precision import Calibration, lowered
from onnxruntime import quantization as q
from torch import nn

import layerglass
from layerglass.cli import main
from layerglass.diagnosis.advice import shares
from layerglass.diagnosis.advice.choice import cheapest, growing_choices
from layerglass.runtimes.onnx.low_precision import Scheme
from layerglass.runtimes.onnx.recipes import OnnxRecipe

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def error_between(golden, suspect, inputs):
    session = ort.InferenceSession(golden)
    feeds = {described.name: x.numpy() for described, x in zip(session.get_inputs(), inputs.values(), strict=True)}
    (expected,), (found,) = session.run(None, feeds), ort.InferenceSession(suspect).run(None, feeds)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "kind"), [("vit", "dynamic"), ("vit", "float16"), ("vit", "4-bit"), ("cnn", "qdq"), ("cnn", "operators")]
)
def test_the_printed_code_halves_the_error(name, kind, tmp_path):
    model, inputs = zoo.build(name)
    golden = zoo.export(model, inputs, tmp_path / "modèle 'a'.onnx")
    suspect = lowered(kind, golden, inputs)
    report = layerglass.diff(golden, suspect, inputs, advise=True)
    advice = report.advice
    assert (advice["verified"], advice["reached"], report.notes) == (True, True, []), str(report)
    assert advice["weights_kept"] < advice["weights"] / 2
    assert sum(layer["share"] for layer in advice["layers"]) == pytest.approx(1)
    exec(advice["code"], {"reader": Calibration(golden, inputs)})
    assert error_between(golden, "mixed.onnx", inputs) <= 1.05 * advice["error_after"] <= advice["error_before"] * 0.525


class TwoBranches(nn.Module):
    """`faint` rounds badly, for one huge weight, but hardly reaches the output."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.faint, self.main, self.minor = (nn.Linear(64, 64, bias=False) for _ in range(3))
        self.faint.weight.data[0, 0] = 2

    def forward(self, x):
        return self.faint(x) / 1000 + self.main(x) + self.minor(x) / 3


@pytest.fixture
def branches(tmp_path):
    inputs = {"x": torch.from_numpy(zoo.normal(32, 64))}
    golden = zoo.export(TwoBranches(), inputs, tmp_path / "model.onnx")
    return golden, lowered("dynamic", golden, inputs), inputs


def test_layers_are_ranked_by_what_reaches_the_output(branches):
    report = layerglass.diff(*branches, advise=True)
    layers = report.advice["layers"]
    assert [layer["name"] for layer in layers] == ["/main/MatMul", "/minor/MatMul", "/faint/MatMul"]
    assert layers[0]["share"] == pytest.approx(0.9, abs=0.02)
    assert (max(layers, key=lambda layer: layer["error"]), report.advice["keep"]) == (layers[2], ["/main/MatMul"])


def test_settings_stay_as_they_are_where_others_gain_little(branches):
    advice = layerglass.diff(*branches, advise=True).advice
    assert (advice["changed"], advice["unchanged"], "per_channel=False" in advice["code"]) == ({}, None, True)


class LoudChannel(nn.Module):
    """One channel of `wide` sets the scale for all, and is then divided back to their size."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wide, self.gains = nn.Linear(64, 64, bias=False), torch.tensor([20.0] + [1.0] * 63)
        self.wide.weight.data *= self.gains[:, None]

    def forward(self, x):
        return self.wide(x) / self.gains


@pytest.fixture
def loud(tmp_path):
    inputs = {"x": torch.from_numpy(zoo.normal(32, 64))}
    golden = zoo.export(LoudChannel(), inputs, tmp_path / "model.onnx")
    return golden, lowered("dynamic", golden, inputs), inputs


def test_a_scale_per_channel_is_advised_where_it_spares_the_float_weights(loud):
    golden, _, inputs = loud
    report = layerglass.diff(*loud, advise=True)
    advice, plain = report.advice, report.advice["unchanged"]
    assert (advice["changed"], advice["keep"], advice["reached"]) == ({"per_channel": True}, [], True)
    assert (plain["keep"], plain["weights_kept"]) == (["/wide/MatMul"], 64 * 64)
    for choice in (advice, plain):
        exec(choice["code"], {})
        assert error_between(golden, "mixed.onnx", inputs) == pytest.approx(choice["error_after"], abs=1e-6)
    report.save("report.json")
    text = " ".join(CliRunner().invoke(main, ["diff", "report.json"]).stdout.split())
    assert "Quantize with per_channel=True. No more nodes need float32:" in text
    assert "With the suspect's own settings, keeping 1 node with 4,096 weights gives" in text


def test_settings_that_fail_to_build_leave_the_plain_advice(loud, monkeypatch):
    def refused(recipe):
        yield dataclasses.replace(recipe, settings=recipe.settings | {"no_such_setting": "True"})

    monkeypatch.setattr(OnnxRecipe, "finer", refused)
    advice = layerglass.diff(*loud, advise=True).advice
    assert (advice["changed"], advice["keep"], advice["verified"]) == ({}, ["/wide/MatMul"], True)


@pytest.mark.parametrize(
    ("dtype", "per_channel", "reduce_range", "expected"),
    [
        ("QInt8", False, False, [("True", "False"), ("True", "True")]),
        ("QInt8", True, False, [("True", "True")]),
        ("QInt8", False, True, [("True", "True")]),
        ("QInt8", True, True, []),
        ("QUInt8", False, False, [("True", "False")]),
    ],
)
def test_seven_bits_are_tried_only_where_sums_can_saturate(dtype, per_channel, reduce_range, expected):
    settings = {"weight_type": f"QuantType.{dtype}", "per_channel": str(per_channel), "reduce_range": str(reduce_range)}
    finer = OnnxRecipe(Scheme.DYNAMIC, settings, [], False, None, "cpu").finer()
    assert [(recipe.settings["per_channel"], recipe.settings["reduce_range"]) for recipe in finer] == expected


def test_a_second_round_keeps_what_the_first_kept(branches):
    golden, _, inputs = branches
    q.quantize_dynamic(golden, "first.onnx", weight_type=q.QuantType.QUInt8, nodes_to_exclude=["/main/MatMul"])
    advice = layerglass.diff(golden, "first.onnx", inputs, advise=True).advice
    assert (advice["keep"], advice["reached"]) == (["/minor/MatMul"], True)
    assert '"/minor/MatMul", "/main/MatMul"' in advice["code"]


def test_the_command_with_a_target_and_several_inputs(branches):
    golden, suspect, _ = branches
    for seed in (1, 2):
        np.save(f"{seed}.npy", zoo.normal(32, 64, seed=seed))
    arguments = ["diff", str(golden), str(suspect), "--input=1.npy", "--input=2.npy", "--target-error"]
    result = CliRunner().invoke(main, [*arguments, "0.001", "--json", "-o", "report.json"], catch_exceptions=False)
    advice = json.loads(result.stdout)["advice"]
    assert (advice["keep"], advice["error_after"] < 0.001) == (["/main/MatMul", "/minor/MatMul"], True)
    assert "Built and run" in CliRunner().invoke(main, ["diff", "report.json"]).stdout
    assert "already within 50%" in CliRunner().invoke(main, [*arguments, "0.5"]).stdout
    assert "give a relative error" in CliRunner().invoke(main, [*arguments, "-1"]).stderr


def test_without_the_float_file_the_advice_is_an_estimate(branches):
    _, suspect, inputs = branches
    report = layerglass.diff(TwoBranches(), suspect, inputs, advise=True)
    assert (report.advice["verified"], report.advice["keep"]) == (False, ["/main/MatMul"])
    assert "Estimated, not built" in str(report)
    assert report.advice["error_after"] == pytest.approx(report.output_error * 0.1**0.5, rel=0.1)


def test_nodes_with_no_names_cannot_be_excluded(branches):
    golden, _, inputs = branches
    model = onnx.load(golden)
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, golden)
    report = layerglass.diff(golden, lowered("dynamic", golden, inputs), inputs, advise=True)
    assert (report.advice["verified"], "needs a name" in report.notes[0]) == (False, True)


def test_a_pytorch_suspect_gets_modules():
    suspect = torch.ao.quantization.quantize_dynamic(TwoBranches(), {nn.Linear})
    assert layerglass.diff(TwoBranches(), suspect, {"x": zoo.normal(32, 64)}, advise=True).advice["keep"] == ["main"]


@pytest.mark.parametrize("name", ["moe", "decoder", "encoder"])
def test_routing_caches_and_masks_in_groups_of_layers(name, monkeypatch):
    monkeypatch.setattr(shares, "MOST_RUNS", 5)
    model, inputs = zoo.build(name)
    layers = layerglass.diff(model, model, inputs, suspect_dtype="bfloat16", advise=True).advice["layers"]
    assert len(layers) > 10
    assert all(0 < layer["share"] < 0.7 for layer in layers[:10])


def test_no_advice_unless_the_verdict_is_noise(branches):
    golden, suspect, inputs = branches
    report = layerglass.diff(golden, golden, inputs, advise=True)
    assert (report.advice, report.notes) == (None, ["No advice on precision: the models agree to float32 rounding."])
    assert "the golden is quantized" in layerglass.diff(suspect, golden, inputs, advise=True).notes[0]


def test_a_small_layer_that_finishes_the_job_beats_a_large_one_with_a_better_rate():
    layers = {frozenset("a"): 0.3, frozenset("b"): 0.6, frozenset("c"): 0.1}
    assert cheapest(layers, {"a": 10, "b": 100, "c": 30}, 0.62) == frozenset("ac")


def test_a_ladder_climbs_in_weights_and_stops_at_the_limit():
    layers = {frozenset("a"): 0.3, frozenset("b"): 0.6, frozenset("c"): 0.1}
    assert growing_choices(layers, {"a": 10, "b": 100, "c": 30}, 50) == [frozenset(), frozenset("a"), frozenset("ac")]
