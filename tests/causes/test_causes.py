import dataclasses
import json

import numpy as np
import pytest
import torch
import zoo
from causes.planted import FAULTS, NOT_EXPORTED, Fault, plain
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import layerglass
from layerglass.causes import Guess


def check(report, fault):
    (culprit,) = report.culprits
    assert (culprit.cause and culprit.cause.kind) == fault.kind, str(report)
    assert fault.words in culprit.explanation
    assert report.proof.complete, str(report)
    assert report.proof.output_error < 1e-5 < report.output_error
    assert culprit.repro, report.notes


@pytest.mark.parametrize("name", [*FAULTS, *NOT_EXPORTED])
def test_in_a_port(name, tmp_path):
    fault = (FAULTS | NOT_EXPORTED)[name]
    check(layerglass.diff(*fault.models(), repro=tmp_path), fault)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("golden_too", [False, True])
def test_in_an_export(name, golden_too, tmp_path):
    golden, suspect, inputs = FAULTS[name].models()
    golden = zoo.export(golden, inputs, tmp_path / "golden.onnx") if golden_too else golden
    suspect = zoo.export(suspect, inputs, tmp_path / "suspect.onnx")
    check(layerglass.diff(golden, suspect, inputs, repro=tmp_path / "repro"), FAULTS[name])


@pytest.mark.parametrize("name", ["transposed", "kvq", "silu-for-gelu", "attention-scale", "same-padding", "no-bias"])
def test_under_the_noise_of_bfloat16(name):
    report = layerglass.diff(*FAULTS[name].models(), suspect_dtype="bfloat16")
    assert [culprit.cause.kind for culprit in report.culprits] == [FAULTS[name].kind]
    assert report.proof.complete


def test_the_gelus_are_told_apart_in_sixteen_bits_once_the_rounding_is_taken_out():
    report = layerglass.diff(*FAULTS["gelu-for-silu"].models(), suspect_dtype="bfloat16")
    assert "is the exact GELU" in report.culprits[0].cause.text


def test_the_structured_form_survives_saving(tmp_path):
    report = layerglass.diff(*FAULTS["epsilon"].models())
    printed = json.loads(json.dumps(report.to_dict()))
    assert printed["culprits"][0]["cause"] == {
        "kind": "epsilon",
        "text": "LayerNorm uses epsilon 1e-3 where the golden uses 1e-5.",
        "details": {"setting": "epsilon", "golden": 1e-5, "suspect": 1e-3},
    }
    report.save(tmp_path / "report.json")
    assert layerglass.Report.load(tmp_path / "report.json") == report


def test_an_epsilon_that_was_folded_away_is_fitted(tmp_path):
    fault = Fault("epsilon", "", lambda m, x: m.bn(m.conv(x)), images=True, edit=lambda m: setattr(m.bn, "eps", 0.025))
    golden, suspect, inputs = fault.models()
    report = layerglass.diff(golden, zoo.export(suspect, inputs, tmp_path / "folded.onnx"), inputs)
    assert report.culprits[0].explanation == "BatchNorm uses epsilon 0.025 where the golden uses 1e-5."


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x: (x * 200).square().mean(-1, keepdim=True).rsqrt() * 200 * x, "overflow", "past 65504"),
        (lambda x: (x * 5e-5).square().mean(-1, keepdim=True).rsqrt() * 5e-5 * x, "underflow", "loses digits below"),
    ],
)
def test_the_range_of_float16(function, kind, words):
    model, _, inputs = plain(kind, words, function, function).models()
    (culprit,) = layerglass.diff(model, model, inputs, suspect_dtype="float16").culprits
    assert culprit.cause.kind == kind
    assert words in culprit.explanation
    low, high = culprit.cause.details["range"]
    assert high > 65504 if kind == "overflow" else low < 6e-5


def test_a_kernel_that_rounds_in_secret():
    @torch.library.custom_op("planted::tanh", mutates_args=())
    def tanh(x: torch.Tensor) -> torch.Tensor:
        return x.tanh().bfloat16().float()

    (culprit,) = layerglass.diff(*plain("", "", torch.tanh, tanh).models()).culprits
    assert (culprit.cause.kind, culprit.cause.details) == ("low-precision", {"dtype": "bfloat16"})


def test_sums_that_saturate_in_sixteen_bits(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)).eval()
    zoo.change(model, "2.weight", lambda weight: weight.sign() * 0.1)
    inputs = {"input": 5 * torch.randn(2, 16, 64)}
    path = zoo.export(model, inputs, tmp_path / "float.onnx")
    quantize_dynamic(path, tmp_path / "int8.onnx", weight_type=QuantType.QInt8)
    report = layerglass.diff(path, tmp_path / "int8.onnx", inputs)
    if report.verdict == "noise":
        pytest.skip("this processor has VNNI, and does not saturate")
    assert {culprit.cause.kind for culprit in report.culprits} == {"saturation"}
    assert "reduce_range" in report.culprits[0].explanation


def opaque(name, function):
    """An operator whose inside no trace shows."""

    @torch.library.custom_op(f"planted::{name}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return function(x.tanh())

    return operator


def spoil(index):
    def function(y):
        y[index] += torch.randn(y[index].shape, generator=torch.Generator().manual_seed(0))
        return y

    return function


@pytest.mark.parametrize(
    ("name", "function", "words"),
    [
        ("factor", lambda y: y * 1.25, "constant factor, 1.25"),
        ("offset", lambda y: y + 0.125, "constant offset, 0.125"),
        ("channels", spoil(np.s_[:, [1, 5]]), "2 of 8 channels or positions (1, 5)"),
        ("late", spoil(np.s_[..., 8:]), "late positions: from 8 on"),
        ("border", lambda y: spoil(np.s_[..., [0, -1], :])(spoil(np.s_[..., [0, -1]])(y)), "border 1 wide"),
    ],
)
def test_without_a_cause_the_error_is_described(name, function, words):
    report = layerglass.diff(*plain(None, "", torch.tanh, opaque(name, function), images=True).models())
    (culprit,) = report.culprits
    assert culprit.cause is None
    assert words in culprit.pattern
    assert culprit.pattern in " ".join(str(report).split())


def test_a_hypothesis_of_the_users_counts_only_if_it_reproduces():
    def guessing(power):
        def hypothesis(scene):
            for operation in scene.golden.operations:
                if operation.op == "tanh":
                    result = scene.golden.result_if({operation: lambda inputs: np.tanh(inputs[0]) ** power})
                    yield Guess("power", f"Tanh is raised to {power}.", result, {"power": power})

        return hypothesis

    models = plain(None, "", torch.tanh, opaque("cube", lambda y: y**3)).models()
    assert layerglass.diff(*models, hypotheses=[guessing(5)]).culprits[0].cause is None
    cause = layerglass.diff(*models, hypotheses=[guessing(5), guessing(3)]).culprits[0].cause
    assert dataclasses.asdict(cause) == {"kind": "power", "text": "Tanh is raised to 3.", "details": {"power": 3}}


def test_a_hypothesis_that_breaks_does_not_cost_the_culprit(monkeypatch):
    def broken(scene):
        yield np.zeros(0).min()

    monkeypatch.setattr("layerglass.causes.table.installed", lambda: (broken,))
    models = plain(None, "", torch.tanh, opaque("cube", lambda y: y**3)).models()
    with pytest.warns(RuntimeWarning, match="could not be tested"):
        assert len(layerglass.diff(*models).culprits) == 1


def test_another_package_can_add_a_hypothesis(tmp_path, monkeypatch):
    from layerglass.causes import table

    (tmp_path / "own_causes.py").write_text(
        "from layerglass.causes import Guess\n"
        "def fifth(scene): yield Guess('fifth', 'The fifth power.', scene.golden.result ** 5)\n"
    )
    (info := tmp_path / "own_causes-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: own-causes\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[layerglass.causes]\nfifth = own_causes:fifth\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(table, "installed", table.installed.__wrapped__)
    report = layerglass.diff(*plain(None, "", torch.tanh, opaque("fifth", lambda y: y**5)).models())
    assert report.culprits[0].cause.kind == "fifth"


def test_a_fault_at_an_instance_norm_does_not_end_the_process():
    """Out of training mode, its kernel reads running statistics that it does not have."""

    class Unbiased(torch.nn.Module):
        def forward(self, x):
            return (x - x.mean((2, 3), keepdim=True)) / (x.std((2, 3), keepdim=True) + 0.05)

    x = torch.randn(2, 4, 5, 5, generator=torch.Generator().manual_seed(0))
    golden, suspect = (torch.nn.Sequential(norm) for norm in (torch.nn.InstanceNorm2d(4), Unbiased()))
    assert [culprit.module for culprit in layerglass.diff(golden, suspect, x).culprits] == ["0"]
