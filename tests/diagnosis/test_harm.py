"""Which steps do the outputs most harm, and why."""

import logging

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import zoo
from diagnosis.test_advice import LoudChannel, TwoBranches
from locating.test_precision import lowered
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import layerglass
from layerglass.diagnosis.harm import contributors
from layerglass.diagnosis.harm.injection import Injector
from layerglass.diagnosis.harm.places import Place
from layerglass.diagnosis.harm.ranking import most_harmful
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.pipeline import diagnose
from layerglass.runtimes.onnx.model import OnnxModel


@pytest.fixture(autouse=True)
def quiet_and_seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def normal(*shape):
    return {"x": torch.from_numpy(zoo.normal(*shape))}


def first_cause(report):
    assert report.verdict == "degraded", str(report)
    cause = report.contributors[0].cause
    assert cause, str(report)
    assert cause.details["after"] < cause.details["before"] / 3
    assert cause.text in " ".join(str(report).split())
    return cause.kind


def test_a_large_error_that_does_not_reach_the_output_comes_last(tmp_path):
    inputs = normal(32, 64)
    golden = zoo.export(TwoBranches(), inputs, tmp_path / "model.onnx")
    steps = layerglass.diff(golden, lowered("dynamic", golden, inputs), inputs).contributors
    assert [step.module for step in steps] == ["main", "minor", "faint"]
    assert max(steps, key=lambda step: step.error) is steps[2]
    assert [step.cause for step in steps] == [None] * 3


@pytest.mark.parametrize(("name", "kind"), [("vit", "dynamic"), ("vit", "4-bit"), ("cnn", "qdq"), ("cnn", "operators")])
def test_all_errors_put_back_give_the_suspects_outputs(name, kind, tmp_path):
    model, inputs = zoo.build(name)
    golden = zoo.export(model, inputs, tmp_path / "model.onnx")

    def check(log, report):
        recorded = log.replay.suspect.trace.outputs()
        injector = Injector(log.exact.suspect, recorded)
        for output, tensor in injector.run(injector.rounding(injector.sizes)).items():
            assert np.linalg.norm(tensor - recorded[output]) < 0.01 * report.output_error * np.linalg.norm(tensor)
        return "checked"

    models = OnnxModel(golden, None), OnnxModel(lowered(kind, golden, inputs), None)
    assert diagnose(*models, inputs, Options(adviser=check)) == "checked"


def test_a_large_healthy_model_is_not_run_again(monkeypatch):
    monkeypatch.setattr(contributors, "_GLANCE", 1000)
    monkeypatch.setattr(Injector, "run", None)
    model, inputs = zoo.build("mlp")
    report = layerglass.diff(model, model, inputs, suspect_dtype="bfloat16")
    assert {step.harm for step in report.contributors} == {None}
    assert "Steps with the largest rounding errors" in str(report)


def test_the_worst_of_a_thousand_places_are_found_in_few_runs():
    chance = np.random.default_rng(0)
    places = [Place(step, [step], chance.uniform(0.001, 0.01)) for step in range(1000)]
    harms = chance.uniform(0, 1e-4, 1000)
    harms[[7, 400, 401]] = 1, 3, 2
    runs = []

    def harm_of(group):
        runs.append(group)
        return sum(harms[place.step] for place in group)

    found = most_harmful(places, harm_of, 3, lambda: True)
    assert [place.step for place in sorted(found, key=found.get)[-3:]] == [7, 401, 400]
    assert len(runs) < 50


def classifier():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 100))
    model[4].weight.data *= 30
    return model.eval()


@pytest.mark.parametrize("kind", ["qdq", "operators"])
def test_calibration_on_larger_data_is_the_cause_and_comes_first_in_the_advice(kind, tmp_path):
    inputs = normal(64, 32)
    golden = zoo.export(classifier(), inputs, tmp_path / "model.onnx")
    report = layerglass.diff(golden, lowered(kind, golden, {"x": inputs["x"] * 20}), inputs, advise=True)
    assert (first_cause(report), report.advice["recalibrate"]) == ("calibration", True)
    assert str(report).index("Calibrate again first") < str(report).index("nodes_to_exclude")
    report.save("report.json")
    assert layerglass.Report.load("report.json").contributors == report.contributors
    sound = layerglass.diff(golden, lowered(kind, golden, inputs), inputs, max_kl=1e-9)
    assert (sound.verdict, "alibrat" in str(sound)) == ("degraded", False)


def test_a_range_that_cuts_off_a_few_large_values_is_too_narrow(tmp_path):
    inputs = normal(64, 32)
    golden = zoo.export(nn.Linear(32, 32), inputs, tmp_path / "model.onnx")
    suspect = lowered("qdq", golden, inputs)
    inputs["x"][0] *= 30
    report = layerglass.diff(golden, suspect, inputs)
    assert (first_cause(report), "too narrow" in report.contributors[0].cause.text) == ("calibration", True)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 8)

    def forward(self, x):
        cells = self.head(x).sigmoid()
        return torch.cat([cells[..., :4] * 640, cells[..., 4:]], -1)


@pytest.mark.parametrize("kind", ["qdq", "operators"])
def test_one_scale_for_boxes_and_confidences_is_blamed_on_the_concat(kind, tmp_path):
    inputs = normal(2, 50, 16)
    golden = zoo.export(Detector(), inputs, tmp_path / "model.onnx")
    report = layerglass.diff(golden, lowered(kind, golden, inputs), inputs)
    assert (first_cause(report), "Concat" in report.contributors[0].node) == ("shared-scale", True)


def test_one_scale_for_weights_of_different_sizes(tmp_path):
    model, inputs = LoudChannel(), normal(32, 64)
    model.gains[0] *= 10
    model.wide.weight.data[0] *= 10
    golden = zoo.export(model, inputs, tmp_path / "model.onnx")
    report = layerglass.diff(golden, lowered("dynamic", golden, inputs), inputs)
    assert (first_cause(report), "per channel" in report.contributors[0].cause.text) == ("shared-scale", True)


@pytest.mark.parametrize("runtime", ["onnx", "torch"])
def test_int8_activations_beside_a_massive_channel(runtime, tmp_path):
    model, inputs = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), normal(32, 64)
    model[0].bias.data[5] = 300
    model[1].weight.data[:, 5] = 0
    if runtime == "onnx":
        suspect = lowered("dynamic", zoo.export(model, inputs, tmp_path / "model.onnx"), inputs)
    else:
        suspect = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    report = layerglass.diff(model, suspect, inputs)
    assert (first_cause(report), report.contributors[0].module) == ("massive-channel", "1")


class Angles(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 100 ** -torch.linspace(0, 1, 32))

    def forward(self, length):
        return (torch.arange(length).to(self.frequencies.dtype)[:, None] * self.frequencies).cos()


class WithPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.angles, self.before, self.after = Angles(), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.after(self.before(x) * self.angles(len(x)))


def test_angles_in_16_bits_are_blamed_where_they_are_made():
    model = WithPositions()
    report = layerglass.diff(model, model, normal(1000, 32), suspect_dtype="bfloat16", advise=True)
    assert (first_cause(report), report.contributors[0].module) == ("positions-in-16-bits", "angles")
    assert report.advice["keep"] == ["angles"]
    assert layerglass.diff(model, model, normal(8, 32), suspect_dtype="bfloat16").verdict == "noise"


class OnePassNorm(nn.Module):
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean
        return (x - mean) / (variance.abs() + 0.01).sqrt()


def test_a_variance_that_cancels():
    inputs = {"x": (normal(32, 64)["x"] + 12).bfloat16().float()}
    model = nn.Sequential(OnePassNorm(), nn.Linear(64, 64))
    assert first_cause(layerglass.diff(model, model, inputs, suspect_dtype="bfloat16")) == "cancellation"


class RunningSum(nn.Module):
    def forward(self, x):
        total = x[0]
        for row in x[1:]:
            total = total + row
        return total


def test_a_long_sum_in_16_bits_is_one_contributor():
    model = nn.Sequential(nn.LayerNorm(16), RunningSum())
    model[0].bias.data += 3
    report = layerglass.diff(model, model, normal(700, 16), suspect_dtype="bfloat16")
    assert (first_cause(report), [step.module for step in report.contributors]) == ("long-sum", ["1", "0"])


def test_a_cause_whose_repair_does_not_help_is_not_given(tmp_path):
    """The input has a massive channel, but the harm comes from the weights, which have only a few levels."""
    model, inputs = nn.Linear(64, 64, bias=False), normal(32, 64)
    inputs["x"][:, 5] = 30
    model.weight.data[0, 0] = 20
    golden = zoo.export(model, inputs, tmp_path / "model.onnx")
    report = layerglass.diff(golden, lowered("dynamic", golden, inputs), inputs, max_error=1e-3)
    assert first_cause(report) == "shared-scale"


def test_4_bit_products_run_at_their_accuracy_level(tmp_path):
    """At level 4 they round their input to int8, which loses the values beside a massive one."""
    model, inputs = nn.Linear(64, 64, bias=False), normal(32, 64)
    inputs["x"][:, 5], model.weight.data[:, 5] = 300, 0
    golden, errors = zoo.export(model, inputs, tmp_path / "model.onnx"), {}
    for level in (1, 4):
        quantizer = MatMulNBitsQuantizer(onnx.load(golden), block_size=32, is_symmetric=True, accuracy_level=level)
        quantizer.process()
        onnx.save(quantizer.model.model, suspect := tmp_path / f"{level}.onnx")
        session = ort.InferenceSession(suspect)
        feeds = {session.get_inputs()[0].name: inputs["x"].numpy()}
        (traced,) = OnnxModel(suspect, None).trace(feeds, False).outputs().values()
        np.testing.assert_allclose(traced, session.run(None, feeds)[0], atol=1e-4)
        report = layerglass.diff(golden, suspect, inputs)
        assert report.verdict == {1: "noise", 4: "degraded"}[level], str(report)
        errors[level] = report.contributors[0].error
    assert errors[4] > 3 * errors[1]
    assert first_cause(report) == "massive-channel"


class QuantizedByHand(nn.Module):
    """With no `scale`, that of the activations follows from the data."""

    def __init__(self, layer, scale=None, zero_point=0):
        super().__init__()
        self.scale, self.zero_point, self.bias = scale, zero_point, layer.bias
        self.register_buffer("steps", layer.weight.detach().abs().amax(1, keepdim=True) / 127)
        self.register_buffer("levels", (layer.weight.detach() / self.steps).round().to(torch.int8))

    def forward(self, x):
        scale = self.scale or x.abs().max() / 127
        x = (((x / scale).round() + self.zero_point).clamp(-128, 127) - self.zero_point) * scale
        return nn.functional.linear(x, self.levels.float() * self.steps, self.bias)


@pytest.mark.parametrize(("bias", "scale", "kind"), [(300, None, "massive-channel"), (0, 1.0, "calibration")])
def test_quantization_by_hand_has_causes_and_advice(bias, scale, kind):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[0].bias.data[5], model[1].weight.data[:, 5] = bias, 0
    suspect = nn.Sequential(QuantizedByHand(model[0]), QuantizedByHand(model[1], scale, 3))
    report = layerglass.diff(model, suspect, normal(32, 64), advise=True)
    assert (first_cause(report), report.advice["keep"], report.advice["weights_kept"]) == (kind, ["1"], 64 * 64)


class LearnedPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(32, 32), nn.Embedding(64, 32)
        self.table.weight.data[-1, 0] = 100

    def forward(self, x):
        return self.layer(x) + self.table(torch.arange(x.shape[0]))


def test_a_quantized_table_counts_where_its_rows_are_looked_up(tmp_path):
    inputs, golden = normal(16, 32), tmp_path / "model.onnx"
    torch.onnx.export(
        LearnedPositions(), (inputs["x"],), golden, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False
    )
    report = layerglass.diff(golden, lowered("dynamic", golden, inputs), inputs, advise=True)
    assert (report.contributors[0].node, report.advice["keep"]) == ("/table/Gather", ["/table/Gather"])
    assert report.contributors[0].precision == "int8"
