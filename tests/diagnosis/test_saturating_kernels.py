"""Integer kernels that each saturate a little, as on a processor without VNNI."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from torch import nn

import layerglass


@pytest.mark.parametrize("reduce_range", [False, True])
def test_a_build_passes_only_if_its_kernels_keep_it_as_good_as_written(tmp_path, reduce_range):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 100, bias=False))
    model[4].weight.data *= 30
    golden, suspect = str(tmp_path / "float.onnx"), str(tmp_path / "int8.onnx")
    torch.onnx.export(model.eval(), (torch.randn(64, 32),), golden, input_names=["x"], dynamo=False)

    class Reader(CalibrationDataReader):
        batches = iter([{"x": torch.randn(64, 32).numpy()} for _ in range(4)])

        def get_next(self):
            return next(self.batches, None)

    quantize_static(golden, suspect, Reader(), reduce_range=reduce_range)
    inputs = {"x": np.random.default_rng(0).standard_normal((64, 32), np.float32)}
    right, deployed = (onnxruntime.InferenceSession(file).run(None, inputs)[0] for file in (golden, suspect))
    report = layerglass.diff(golden, suspect, inputs)
    if np.linalg.norm(deployed - right) < 0.05 * np.linalg.norm(right):
        assert report.verdict == "noise", str(report)
    else:
        assert report.verdict in ("diverged", "inconclusive") and report.optimizer["passes"], str(report)
