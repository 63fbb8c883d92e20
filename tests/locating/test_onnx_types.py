"""Sequences, maps, optional inputs, and numbers that NumPy does not have."""

import numpy as np
import onnx
import pytest
import torch
import zoo
from onnx import TensorProto, helper
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

import layerglass

X, W = zoo.normal(32, 64), zoo.normal(64, 64, seed=1) / 8
HEALTHY = ("noise", "degraded")


def write(path, signature, body, factor=1, **weights):
    zoo.write_onnx(path, f"model {signature} {{ {body} }}", opset=21, w=W * np.float32(factor), **weights)
    model = onnx.load(path)
    model.ir_version = 10
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    onnx.save(model, path)
    return path


FORMS = {
    "sequence in": (
        "(seq(float[?, 64]) s) => (float[?, 64] y)",
        "c = ConcatFromSequence <axis = 0> (s) a = MatMul(c, w) y = Tanh(a)",
        {"s": [X[:2].astype(np.float64), X[2:]]},
    ),
    "sequence out": (
        "(float[32, 64] x) => (seq(float[?, 64]) y)",
        "a = MatMul(x, w) t = Tanh(a) y = SplitToSequence(t)",
        {"x": X},
    ),
    "maps": (
        "(float[32, 64] x) => (seq(map(int64, float)) y)",
        f"a = MatMul(x, w) p = Softmax(a) y = ai.onnx.ml.ZipMap <classlabels_int64s = {list(range(64))}> (p)",
        {"x": X},
    ),
    **{
        f"optional {name}": (
            "(float[32, 64] x, optional(float[32, 64]) o) => (float[32, 64] y)",
            """has = OptionalHasElement(o)
            c = If (has) <then_branch = given () => (float[32, 64] s) { got = OptionalGetElement(o) s = Add(x, got) },
                          else_branch = absent () => (float[32, 64] negated) { negated = Neg(x) }>
            a = MatMul(c, w) y = Tanh(a)""",
            inputs,
        )
        for name, inputs in {"left out": {"x": X}, "given": {"x": X, "o": X[::-1]}}.items()
    },
    "loop with no condition": (
        "(float[32, 64] x) => (float[32, 64] y)",
        """most = Constant <value = int64 {9}> ()
        y = Loop (most, , x) <body = turn (int64 i, bool going, float[32, 64] h) => (bool on, float[32, 64] t) {
            a = MatMul(h, w) t = Tanh(a) last = Constant <value = int64 {2}> () on = Less(i, last) }>""",
        {"x": X},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_model_matches_itself_and_a_fault_is_found(form, tmp_path):
    signature, body, inputs = FORMS[form]
    right, wrong = (write(tmp_path / f"{factor}.onnx", signature, body, factor) for factor in (1, 2))
    report = layerglass.diff(right, right, inputs)
    assert (report.verdict, report.output_error, report.notes) == ("match", 0, []), str(report)
    report = layerglass.diff(right, wrong, inputs)
    assert zoo.nodes(report) == ["a"]
    assert report.output_error > 0.1
    report.save(tmp_path / "report.html")


def test_a_sequence_is_a_list_of_tensors_in_pytorch(tmp_path):
    golden = zoo.Apply(lambda x: list((x @ torch.tensor(W)).tanh().split(1)))
    signature, body, inputs = FORMS["sequence out"]
    assert len(layerglass.assert_matches(golden, write(tmp_path / "m.onnx", signature, body), inputs).outputs) == 32


def test_a_sequence_that_is_given_as_one_tensor_is_refused(tmp_path):
    path = write(tmp_path / "model.onnx", *FORMS["sequence in"][:2])
    with pytest.raises(layerglass.LayerglassError, match="give a list of tensors"):
        layerglass.diff(path, path, {"s": X})


PLAIN = "(float[32, 64] x) => (float[32, 64] y)"
LAYER = "a = MatMul(x, w) y = Tanh(a)"


@pytest.mark.parametrize(
    ("kind", "largest", "label"),
    [("INT8", 127, "int8"), ("INT4", 7, "int4"), ("FLOAT8E4M3FN", 448, "float8"), ("FLOAT8E5M2", 57344, "float8")],
)
def test_activations_in_a_type_that_an_attribute_names(kind, largest, label, tmp_path):
    golden, scale = write(tmp_path / "golden.onnx", PLAIN, LAYER), np.abs(X).max() / np.float32(largest)
    body = f"q = QuantizeLinear <output_dtype = {getattr(TensorProto, kind)}> (x, s) d = DequantizeLinear(q, s) "
    body += LAYER.replace("(x", "(d")
    report = layerglass.diff(golden, write(tmp_path / "right.onnx", PLAIN, body, s=scale), {"x": X})
    assert (report.verdict in HEALTHY, label in report.headline) == (True, True), str(report)
    assert zoo.nodes(layerglass.diff(golden, write(tmp_path / "1.onnx", PLAIN, body, 1.01, s=scale), {"x": X})) == ["a"]
    assert zoo.nodes(layerglass.diff(golden, write(tmp_path / "2.onnx", PLAIN, body, s=scale / 8), {"x": X})) == ["q"]


@pytest.mark.parametrize("codebook", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_bitsandbytes_weights(codebook, tmp_path):
    def quantized(factor):
        path = write(tmp_path / f"{factor}.onnx", PLAIN, LAYER, factor)
        quantizer = MatMulBnb4Quantizer(onnx.load(path), codebook, 64)
        quantizer.process()
        onnx.save(quantizer.model.model, path)
        return path

    golden = write(tmp_path / "golden.onnx", PLAIN, LAYER)
    assert layerglass.diff(golden, quantized(1), {"x": X}, advise=True).verdict in HEALTHY
    assert zoo.nodes(layerglass.diff(golden, quantized(1.1), {"x": X})) == ["a_Bnb4"]
