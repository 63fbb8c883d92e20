"""Low precision is noise; what it does not explain is a fault."""

import numpy as np
import onnx
import pytest
import torch
import zoo
from onnx import numpy_helper
from onnxruntime import quantization as q
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import layerglass


class Calibration(q.CalibrationDataReader):
    def __init__(self, path, inputs):
        names = [described.name for described in onnx.load(path).graph.input]
        self.batches = iter([dict(zip(names, (tensor.numpy() for tensor in inputs.values()), strict=True))])

    def get_next(self):
        return next(self.batches, None)


def lowered(kind, source, inputs):
    target = source.with_name(f"{kind}.onnx")
    unsigned = {"weight_type": q.QuantType.QUInt8}  # Signed weights saturate on some x86 processors.
    if kind == "float16":
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)
    elif kind == "dynamic":
        q.quantize_dynamic(source, target, **unsigned)
    elif kind == "4-bit":
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16)
        quantizer.process()
        onnx.save(quantizer.model.model, target)
    else:
        form = q.QuantFormat.QOperator if kind == "operators" else q.QuantFormat.QDQ
        settings = {"activation_type": q.QuantType.QUInt8, "per_channel": kind == "per-channel", **unsigned}
        q.quantize_static(source, target, Calibration(source, inputs), quant_format=form, **settings)
    return target


def scale_initializer(path, choose, factor):
    model = onnx.load(path)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == choose(model.graph))
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), tensor.name))
    onnx.save(model, path)


KINDS = ["float16", "dynamic", "qdq", "per-channel", "operators"]


@pytest.mark.parametrize(("name", "kind"), [(n, k) for n in ("vit", "cnn") for k in KINDS] + [("vit", "4-bit")])
def test_a_healthy_copy_is_noise_and_says_how_much(name, kind, tmp_path):
    model, inputs = zoo.build(name)
    exported = zoo.export(model, inputs, tmp_path / "model.onnx")
    suspect = lowered(kind, exported, inputs)
    for golden in (model, exported):
        report = layerglass.diff(golden, suspect, inputs)
        assert report.verdict == "noise", str(report)
        assert report.output_error > 1e-5
        harms = [step.harm for step in report.contributors if step.harm is not None]
        assert harms == sorted(harms, reverse=True)
        assert "Steps that do most harm" in str(report)


@pytest.mark.parametrize("kind", [*KINDS, "4-bit"])
def test_a_fault_shows_through_the_noise(kind, tmp_path):
    golden, inputs = zoo.build("vit")
    suspect, _ = zoo.build("vit")
    zoo.change(suspect, "blocks.1.attention.out.weight", torch.t)
    path = lowered(kind, zoo.export(suspect, inputs, tmp_path / "model.onnx"), inputs)
    assert zoo.modules(layerglass.diff(golden, path, inputs)) == ["blocks.1.attention.out"]


@pytest.mark.parametrize("factor", [2.0, 0.8, 1.05])
def test_a_wrong_weight_scale(factor, tmp_path):
    model, inputs = zoo.build("vit")
    path = lowered("dynamic", zoo.export(model, inputs, tmp_path / "model.onnx"), inputs)

    def scale(graph):
        layer = next(n for n in graph.node if n.op_type == "MatMulInteger" and "blocks.1/mlp/mlp.0" in n.name)
        return layer.input[1].replace("_quantized", "_scale")

    scale_initializer(path, scale, factor)
    report = layerglass.diff(model, path, inputs)
    assert zoo.modules(report) == ["blocks.1.mlp.0"]
    cause = report.culprits[0].cause
    assert (cause.kind, cause.details["factor"]) == ("quantization-scale", pytest.approx(factor, rel=0.01))


def test_activations_that_saturate(tmp_path):
    model, inputs = zoo.build("mlp")
    path = lowered("qdq", zoo.export(model, inputs, tmp_path / "model.onnx"), inputs)
    scale_initializer(path, lambda _: "/3/Gemm_output_0_scale", 0.1)
    (culprit,) = layerglass.diff(model, path, inputs).culprits
    assert culprit.node == "/3/Gemm_output_0_QuantizeLinear"
    assert "QuantizeLinear saturates" in culprit.explanation


def test_a_float32_fault_among_int8_layers(tmp_path):
    golden, inputs = zoo.build("vit")
    suspect, _ = zoo.build("vit")
    suspect.blocks[1].norm2.eps = 1e-3
    path = lowered("dynamic", zoo.export(suspect, inputs, tmp_path / "model.onnx"), inputs)
    assert zoo.modules(layerglass.diff(golden, path, inputs)) == ["blocks.1.norm2"]


@pytest.mark.parametrize("layer", ["blocks.1.attention.value", "blocks.2.attention.value", "blocks.2.mlp.0"])
def test_a_late_fault_does_not_pass_for_the_noise_of_all_the_steps_after_it(layer, tmp_path):
    (golden, inputs), (wrong, _) = zoo.build("vit"), zoo.build("vit")
    zoo.change(wrong, f"{layer}.weight", lambda weight: weight * 1.3)
    report = layerglass.diff(golden.bfloat16(), zoo.export(wrong, inputs, tmp_path / "wrong.onnx"), inputs)
    assert zoo.modules(report) == [layer]


def test_a_quantized_golden(tmp_path):
    model, inputs = zoo.build("vit")
    quantized = lowered("dynamic", zoo.export(model, inputs, tmp_path / "model.onnx"), inputs)
    assert layerglass.diff(quantized, quantized, inputs).verdict == "match"
    assert layerglass.diff(quantized, model, inputs).verdict == "noise"


def test_pytorchs_dynamic_quantization():
    model, inputs = zoo.build("mlp")
    report = layerglass.diff(model, torch.ao.quantization.quantize_dynamic(model, {nn.Linear}), inputs)
    assert report.verdict == "noise"
    assert report.contributors[0].precision == "int8"


def test_autocast():
    class Autocast(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, image):
            with torch.autocast("cpu", torch.bfloat16):
                return self.inner(image)

    model, inputs = zoo.build("vit")
    assert layerglass.diff(model, Autocast(model), inputs).verdict == "noise"


def with_step(function):
    model, inputs = zoo.build("mlp")
    model.insert(4, zoo.Apply(function))
    return model, inputs


def overflows_then_hides_it(x):
    return x * torch.rsqrt((x * 900).square().mean(-1, keepdim=True)) * 900


def test_an_overflow_that_a_later_step_hides():
    model, inputs = with_step(overflows_then_hides_it)
    report = layerglass.diff(model, model, inputs, suspect_dtype="float16")
    assert zoo.nodes(report) == ["4/pow"]
    assert "overflows float16" in report.culprits[0].explanation
    assert report.to_dict()["culprits"][0]["error"] == "inf"


def test_an_overflow_that_the_cpu_provider_hides(tmp_path):
    model, inputs = with_step(overflows_then_hides_it)
    report = layerglass.diff(model, lowered("float16", zoo.export(model, inputs, tmp_path / "m.onnx"), inputs), inputs)
    assert zoo.modules(report) == ["4"]
    assert "overflows float16" in report.culprits[0].explanation


def test_nan_is_blamed_once_and_what_it_spoils_is_not_compared():
    golden, inputs = with_step(lambda x: x.abs().sqrt())
    report = layerglass.diff(golden, with_step(torch.sqrt)[0], inputs)
    assert zoo.nodes(report) == ["4/sqrt"]
    assert "first to make NaN" in report.culprits[0].explanation
    assert report.coverage < 0.6
    assert report.to_dict()["output_error"] == "inf"


def test_a_harmless_overflow_gets_a_note():
    model, inputs = with_step(lambda x: x * torch.tanh((x * 100) ** 3))
    report = layerglass.diff(model, model, inputs, suspect_dtype="float16")
    assert report.verdict == "noise"
    assert any("4/pow" in note for note in report.notes)


def test_infinities_that_the_golden_shares_are_no_fault():
    model, inputs = with_step(lambda x: torch.log(x.relu()).exp())
    assert layerglass.diff(model, model, inputs).verdict == "match"
    assert layerglass.diff(model, model, inputs, suspect_dtype="bf16").verdict == "noise"


def test_nan_on_both_sides_is_no_match():
    model, inputs = with_step(lambda x: x * torch.nan)
    assert layerglass.diff(model, model, inputs).verdict == "inconclusive"


def test_a_module_without_weights_runs_in_the_dtype_asked_for():
    report = layerglass.diff(nn.GELU(), nn.GELU(), (torch.randn(8, 64),), suspect_dtype="bfloat16")
    assert report.verdict == "noise"


def test_a_gelu_whose_negative_values_round_to_zero_is_no_relu(tmp_path):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 8)), {"input": torch.randn(32, 16)}
    model[0].bias.data[3] = 200
    report = layerglass.diff(model, lowered("qdq", zoo.export(model, inputs, tmp_path / "model.onnx"), inputs), inputs)
    assert not report.culprits, str(report)


def test_a_mask_that_overflows_under_a_negative_score_still_masks():
    class Masked(nn.Module):
        def forward(self, scores):
            mask = torch.full((16, 16), torch.finfo(scores.dtype).min, dtype=scores.dtype).triu(1)
            return (scores * 30 + mask).softmax(-1)

    torch.manual_seed(0)
    report = layerglass.diff(Masked(), Masked(), (torch.randn(8, 16, 16),), suspect_dtype="float16")
    assert report.verdict == "noise", str(report)
