"""Every runtime gives its steps the same canonical operators, and hypotheses the same settings."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import zoo
from torch import nn

import layerglass
from layerglass.formats.onnx.operators import ONNX_OPERATORS
from layerglass.formats.pytorch.operators import PYTORCH_OPERATORS
from layerglass.runtimes import Op, OperatorTable, Placement, Trace
from layerglass.runtimes.registry import open_model

X = torch.linspace(-2, 2, 128).reshape(2, 1, 8, 8)


def network(eps=1e-5):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 8)
    return nn.Sequential(*layers, nn.LayerNorm(8, eps), nn.Softmax(-1)).eval()


@pytest.mark.parametrize(
    ("canonical", "pytorch", "onnx"),
    [
        ("linear", "addmm", "Gemm"),
        ("matmul", "aten.bmm.default", "FusedMatMul"),
        ("add", "Tensor.__iadd__", "Add"),
        ("cast", "_to_copy", "Cast"),
        ("resize", "upsample_bilinear2d", "Resize"),
        ("batch_norm", "_native_batch_norm_legit_no_training", "BatchNormalization"),
        ("other_product", "convolution_backward", "QLinearConv"),
        ("other", "pixel_unshuffle", "DynamicQuantizeLinear"),
    ],
)
def test_two_spellings_are_one_operator(canonical, pytorch, onnx):
    assert PYTORCH_OPERATORS.canonical(pytorch) == ONNX_OPERATORS.canonical(onnx) == canonical


def test_a_step_takes_its_operator_from_the_call_the_table_or_its_own_name():
    trace = Trace(operators=OperatorTable({Op.LINEAR: "dense|fullyconnected"}))
    for op, canonical in (("dense", Op.CONV), ("FULLY_CONNECTED", None), ("nn.layer_norm", None), ("Mystery", None)):
        trace.record(op, op, [], [np.zeros(1)], canonical=canonical)
    assert trace.canonical == ["conv", "linear", "layer_norm", "other"]
    with pytest.raises(ValueError, match="'dense' is not a valid Op"):
        trace.record("step", "step", [], [np.zeros(1)], canonical="dense")


def test_a_module_its_export_and_its_capture_have_the_same_operators(tmp_path):
    module = network()
    with layerglass.capture(module, tmp_path / "capture"), torch.no_grad():
        module(X)
    for named in (module, zoo.export(module, {"input": X}, tmp_path / "m.onnx"), tmp_path / "capture"):
        model = open_model(named, Placement(), "model")
        found = model.trace({model.input_specs()[0].name: X.numpy()}, True).canonical
        working = [op for op in found if op not in ("other", "transpose")]
        assert working == ["conv", "relu", "max_pool", "linear", "layer_norm", "softmax"]


def test_a_hypothesis_reads_a_setting_by_one_name_in_both_frameworks(tmp_path):
    seen = set()

    def hypothesis(scene):
        for operation in (*scene.golden.operations, *scene.suspect.operations):
            if operation.canonical == "layer_norm":
                seen.add((operation.op, round(operation.setting("epsilon"), 6)))
        return ()

    layerglass.diff(
        network(), zoo.export(network(0.1), {"input": X}, tmp_path / "m.onnx"), (X,), hypotheses=[hypothesis]
    )
    assert seen == {("native_layer_norm", 1e-5), ("LayerNormalization", 0.1)}


def test_the_tables_of_a_capture_need_no_framework():
    code = "import sys, layerglass.runtimes.capture.model; sys.exit(bool({'torch', 'onnxruntime'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
