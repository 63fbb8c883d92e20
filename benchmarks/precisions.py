"""Healthy copies of a model in each precision that `diff` supports, made with the usual tools."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn

Feeds = dict[str, Any]
GROUP = 32


class Autocast(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return self.inner(**inputs)


class PackedLinear(nn.Module):
    """4-bit weights as people write them by hand: two to a byte, with a scale and a zero point for each group."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        groups = linear.weight.detach().reshape(linear.out_features, -1, GROUP)
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=1e-6).half()
        zeros = (-low / scales).round()
        levels = ((groups / scales).round() + zeros).clamp(0, 15).to(torch.uint8)
        self.register_buffer("packed", levels[..., ::2] | levels[..., 1::2] << 4)
        self.register_buffer("scales", scales)
        self.register_buffer("zeros", zeros.to(torch.uint8))
        self.bias = linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = torch.stack((self.packed & 15, self.packed >> 4), -1).flatten(-2)
        weight = (levels.float() - self.zeros.float()) * self.scales.float()
        return nn.functional.linear(x, weight.flatten(1), self.bias)


def packed(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            # T5 asks its layer `wo` for the dtype of its weight.
            if type(child) is nn.Linear and not child.in_features % GROUP and name != "wo":
                setattr(parent, name, PackedLinear(child))
    return model


def dynamic(model: nn.Module) -> nn.Module:
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)


IN_PYTORCH: dict[str, Callable[[nn.Module], tuple[nn.Module, dict[str, str]]]] = {
    "bfloat16": lambda model: (model, {"suspect_dtype": "bfloat16"}),
    "float16": lambda model: (model, {"suspect_dtype": "float16"}),
    "autocast": lambda model: (Autocast(model), {}),
    "int8 dynamic": lambda model: (dynamic(model), {}),
    "4-bit by hand": lambda model: (packed(model), {}),
}
"""Each gives the suspect, and the keywords for `diff`."""


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, batches: Sequence[Feeds]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Feeds | None:
        return next(self._batches, None)


def _half(model: onnx.ModelProto, target: Path, _: Sequence[Feeds]) -> None:
    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
    converted.topological_sort()
    onnx.save(converted.model, target)


def _dynamic(model: onnx.ModelProto, target: Path, _: Sequence[Feeds]) -> None:
    quantization.quantize_dynamic(model, target, weight_type=quantization.QuantType.QUInt8)


def _static(form: Any, model: onnx.ModelProto, target: Path, batches: Sequence[Feeds]) -> None:
    """Signed weights take seven bits, since with eight they saturate on x86 processors without VNNI."""
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    settings = {"op_types_to_quantize": ["MatMul", "Gemm", "Conv"], "per_channel": True, "reduce_range": True}
    quantization.quantize_static(model, target, _Batches(batches), form, **types, **settings)


def _blocks(settings: dict[str, Any], model: onnx.ModelProto, target: Path, _: Sequence[Feeds]) -> None:
    quantizer = MatMulNBitsQuantizer(model, **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


IN_ONNX: dict[str, Callable[[onnx.ModelProto, Path, Sequence[Feeds]], None]] = {
    "ONNX float16": _half,
    "ONNX int8 dynamic": _dynamic,
    "ONNX int8 QDQ": functools.partial(_static, quantization.QuantFormat.QDQ),
    "ONNX int8 operators": functools.partial(_static, quantization.QuantFormat.QOperator),
    "ONNX 4-bit": functools.partial(_blocks, {"block_size": 32, "is_symmetric": False}),
    "ONNX 4-bit, int8 inputs": functools.partial(
        _blocks, {"block_size": 128, "is_symmetric": True, "accuracy_level": 4}
    ),
}
"""Each writes the suspect. The last argument is the calibration data."""
EVERY = (*IN_PYTORCH, *IN_ONNX)


def export(model: nn.Module, inputs: dict[str, torch.Tensor], path: Path) -> Path:
    if not path.exists():
        program = torch.onnx.export(model, (), kwargs=inputs, dynamo=True, verbose=False)
        program.save(partial := path.with_suffix(".partial.onnx"), external_data=False)
        partial.rename(path)
    return path


def lowered(precision: str, source: Path, calibration: Sequence[Feeds]) -> Path:
    target = source.with_name(f"{source.stem}-{''.join(filter(str.isalnum, precision))}.onnx")
    if not target.exists():
        model = onnx.load(source)
        del model.graph.value_info[:]
        IN_ONNX[precision](model, partial := target.with_suffix(".partial.onnx"), calibration)
        partial.rename(target)
    return target
