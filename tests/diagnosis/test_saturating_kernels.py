"""Integer kernels that are a few levels off, as those that saturate on a processor without VNNI are."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_dynamic, quantize_static
from torch import nn

import layerglass
from layerglass.runtimes.onnx.kernels import NodeKernel

LAYERS = {
    "products": (lambda: [nn.Linear(32, 64), nn.Linear(64, 64), nn.Linear(64, 100, bias=False)], (64, 32)),
    "convolutions": (lambda: [nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 3, 2), nn.Conv2d(16, 32, 1)], (4, 8, 16, 16)),
}


def built(folder, kind, form, reduce_range):
    """Each ReLU is folded into the range of the layer before it."""
    torch.manual_seed(0)
    layers, shape = LAYERS[kind]
    first, second, third = layers()
    golden, suspect = str(folder / "float.onnx"), str(folder / "int8.onnx")
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third).eval()
    torch.onnx.export(model, (torch.randn(shape),), golden, input_names=["x"], dynamo=False)

    class Reader(CalibrationDataReader):
        batches = iter([{"x": torch.randn(shape).numpy()} for _ in range(4)])

        def get_next(self):
            return next(self.batches, None)

    activations = QuantType.QInt8 if form == "QDQ" else QuantType.QUInt8
    quantize_static(
        golden, suspect, Reader(), QuantFormat[form], reduce_range=reduce_range, activation_type=activations
    )
    return golden, suspect, {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def has_saturating_kernels(folder):
    folder.mkdir()
    _, file, inputs = built(folder, "products", "QDQ", reduce_range=False)
    exact = onnxruntime.SessionOptions()
    exact.add_session_config_entry("session.x64quantprecision", "1")
    right, deployed = (onnxruntime.InferenceSession(file, options).run(None, inputs)[0] for options in (exact, None))
    return np.linalg.norm(deployed - right) > 0.01 * np.linalg.norm(right)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_build_passes_only_if_its_kernels_do_not_saturate(tmp_path, kind, form):
    assert layerglass.diff(*built(tmp_path, kind, form, reduce_range=True)).verdict == "noise"
    is_saturated = has_saturating_kernels(tmp_path / "probe")
    report = layerglass.diff(*built(tmp_path, kind, form, reduce_range=False))
    found = [(culprit.node[:3], culprit.cause and culprit.cause.kind) for culprit in report.culprits]
    assert (report.verdict, found) == (("diverged", [("/0/", "saturation")]) if is_saturated else ("noise", []))
    assert not is_saturated or "reduce_range=True" in report.culprits[0].explanation


@pytest.mark.parametrize("kind", LAYERS)
def test_a_folded_relu_hides_no_fault_of_the_kernel_before_it(tmp_path, monkeypatch, kind):
    golden, suspect, inputs = built(tmp_path, kind, "QOperator", reduce_range=True)
    name = next(node.name for node in onnx.load(suspect).graph.node if node.name.startswith("/0/"))
    run = NodeKernel.__call__

    def faulty(kernel, given, exact=False):
        results = list(run(kernel, given, exact))
        if results[0].dtype == np.uint8 and kernel.proto.name == name:
            results[0] = (0.85 * results[0]).astype(np.uint8)
        return results

    monkeypatch.setattr(NodeKernel, "__call__", faulty)
    assert [culprit.node for culprit in layerglass.diff(golden, suspect, inputs).culprits] == [name]


def test_sums_that_saturate_by_less_than_the_rounding_get_their_cause(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8)).eval(), torch.randn(32, 256)
    x[:, :2], x[0, 2] = 30, -10  # Only the first two terms of the first two sums are large enough.
    model[0].weight.data[:, :2] = 0
    model[0].weight.data[:2, :2] = 0.035
    model[2].weight.data[0, 0] = 1  # Its other levels are then too small to saturate.
    golden, suspect = str(tmp_path / "float.onnx"), str(tmp_path / "int8.onnx")
    torch.onnx.export(model, (x,), golden, input_names=["x"], dynamo=False)
    quantize_dynamic(golden, suspect, weight_type=QuantType.QInt8)
    if not has_saturating_kernels(tmp_path / "probe"):
        pytest.skip("this processor does not saturate")
    (culprit,) = layerglass.diff(golden, suspect, {"x": x}).culprits
    assert culprit.cause.kind == "saturation" and culprit.expected < culprit.error < 3 * culprit.expected


def with_dynamic_int8(folder):
    """Three layers side by side and two after them, as in attention. No sum saturates."""

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out, self.head = (nn.Linear(64, 64) for _ in range(5))

        def forward(self, x):
            return self.head(self.out(self.q(x).sigmoid() * self.k(x) + self.v(x)))

    torch.manual_seed(0)
    model, x = Branches().eval(), torch.randn(2, 16, 64)
    torch.onnx.export(model, (x,), folder / "float.onnx", input_names=["x"], dynamo=False)
    quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", weight_type=QuantType.QUInt8)
    return model, folder / "int8.onnx", {"x": x}


@pytest.mark.parametrize(("factor", "modules"), [(0.99, ["q", "k", "v", "out", "head"]), (0.9999, [])])
def test_each_of_several_layers_with_wrong_sums_is_named_beside_its_rounding(tmp_path, monkeypatch, factor, modules):
    golden, suspect, inputs = with_dynamic_int8(tmp_path)
    healthy = {step.golden_module: step.error for step in layerglass.diff(golden, suspect, inputs).contributors}
    run = NodeKernel.__call__

    def faulty(kernel, given, exact=False):
        results = list(run(kernel, given, exact))
        is_sum = kernel.proto.op_type == "MatMulInteger" and results[0].dtype == np.int32
        return [np.rint(factor * results[0]).astype(np.int32)] if is_sum else results

    monkeypatch.setattr(NodeKernel, "__call__", faulty)
    report = layerglass.diff(golden, suspect, inputs)
    assert [culprit.golden_module for culprit in report.culprits] == modules
    for culprit in report.culprits:
        assert (culprit.operator, culprit.cause) == ("MatMulInteger", None)
        assert culprit.expected == pytest.approx(healthy[culprit.golden_module], rel=0.15)
