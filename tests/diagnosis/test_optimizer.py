"""A graph that is right as written, and wrong once ONNX Runtime has fused it."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
import zoo
from torch import nn

import layerglass
from layerglass.runtimes.onnx import optimizer, pieces
from layerglass.runtimes.onnx.passes import fewest_passes

NORM = """norm (float[2, 6, 16] x) => (float[2, 6, 16] y) {
    h = MatMul(x, w)
    mean = ReduceMean <axes = [-1]> (h)  centred = Sub(h, mean)  power = Pow(centred, exponent)
    moment = ReduceMean <axes = [-1]> (power)  shifted = Add(moment, epsilon)  root = Sqrt(shifted)
    scaled = Div(centred, root)  gained = Mul(scaled, gain)  normed = Add(gained, bias)
    y = MatMul(normed, w) }"""
INPUTS = {"x": zoo.normal(2, 6, 16, seed=3)}


def norm_with(exponent, folder):
    weights = {"w": zoo.normal(16, 16), "gain": zoo.normal(16, seed=1), "bias": zoo.normal(16, seed=2)}
    return zoo.write_onnx(folder / "m.onnx", NORM, exponent=np.float32(exponent), epsilon=np.float32(1e-5), **weights)


def test_a_right_fusion_is_a_match(tmp_path):
    path = norm_with(2, tmp_path)
    assert layerglass.diff(path, path, INPUTS).verdict == "match"


def test_a_wrong_fusion_is_blamed_on_the_fused_node(tmp_path):
    path = norm_with(4, tmp_path)
    plain = ort.SessionOptions()
    plain.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    (written,), (optimized,) = (ort.InferenceSession(path, options).run(None, INPUTS) for options in (plain, None))
    if np.allclose(written, optimized, atol=1e-3):
        pytest.skip("this ONNX Runtime checks the exponent before it fuses a layer norm")
    report = layerglass.diff(path, path, INPUTS)
    (culprit,) = report.culprits
    assert (report.verdict, culprit.operator, culprit.stage) == ("diverged", "LayerNormalization", "optimized")
    assert report.output_error == pytest.approx(np.linalg.norm(optimized - written) / np.linalg.norm(written), rel=1e-3)
    assert "right as written" in culprit.explanation


@pytest.mark.parametrize("exponent", [2, 4])
def test_a_long_graph_is_optimized_in_pieces_with_the_same_result(exponent, tmp_path, monkeypatch):
    path = norm_with(exponent, tmp_path)
    whole = layerglass.diff(path, path, INPUTS)
    monkeypatch.setattr(pieces, "LONGEST_WHOLE", 5)
    monkeypatch.setattr(pieces, "PIECE", 10)
    report = layerglass.diff(path, path, INPUTS)
    assert (report.verdict, report.culprits) == (whole.verdict, whole.culprits)
    assert report.output_error == pytest.approx(whole.output_error, abs=1e-6)
    assert "pieces" in report.notes[0]


class Quartic(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.gain, self.bias = nn.Linear(16, 16), *(nn.Parameter(torch.randn(16)) for _ in range(2))

    def forward(self, x):
        x = self.mix(x)
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(4).mean(-1, keepdim=True) + 1e-5).sqrt() * self.gain + self.bias


@pytest.mark.parametrize("dynamo", [False, True])
def test_the_passes_are_named_and_the_printed_option_cures_the_model(dynamo, tmp_path):
    model, x = Quartic().eval(), torch.from_numpy(INPUTS["x"])
    path = zoo.export(model, {"x": x}, tmp_path / "m.onnx", dynamo)

    def is_right(options):
        session = ort.InferenceSession(path, options)
        return np.allclose(
            session.run(None, {session.get_inputs()[0].name: x.numpy()})[0], model(x).detach(), atol=1e-4
        )

    if is_right(None):
        pytest.skip("this ONNX Runtime checks the exponent before it fuses a layer norm")
    for golden in (model, path):
        report = layerglass.diff(golden, path, (x,))
        cure = report.optimizer
        assert cure["passes"] and all("LayerNormFusion" in name for name in cure["passes"]), str(report)
        assert (cure["smallest"], cure["error_after"] < 1e-5 < 0.1 < cure["error_before"]) == (True, True)
        assert cure["code"].splitlines()[1] in str(report)
    exec(cure["code"], scope := {"onnxruntime": ort})
    assert is_right(scope["options"])
    assert not any(is_right(optimizer.options_without(set(cure["passes"]) - {name})) for name in cure["passes"])


NAMES = ["Level1_RuleBasedTransformer", *"abcdefgh"]


@pytest.mark.parametrize(
    ("cures", "expected"),
    [
        ([{"c"}], ["c"]),
        ([{"b", "g"}], ["b", "g"]),
        ([{"f", "g", "h"}, {"a"}], ["a"]),
        ([{NAMES[0]}, {"DivMulFusion"}], ["DivMulFusion"]),
        ([{NAMES[0]}], NAMES[:1]),
        ([{"unlisted"}], []),
    ],
)
def test_the_fewest_passes(cures, expected):
    found, _ = fewest_passes(optimizer.Passes(NAMES, set(NAMES)), lambda off: any(cure <= set(off) for cure in cures))
    assert found == expected
