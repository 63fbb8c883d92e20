"""ONNX Runtime's quantizers, and faults in what they store."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

Feeds = dict[str, np.ndarray]
Change = Callable[[np.ndarray], np.ndarray]


class _OneBatch(CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self._batches = iter([feeds])

    def get_next(self) -> Feeds | None:
        return next(self._batches, None)


def _blocks(model: onnx.ModelProto, target: Path, **settings: int) -> None:
    quantizer = MatMulNBitsQuantizer(model, **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


# Signed weights take seven bits: with eight they saturate on x86 without VNNI, which is a fault of its own.
_SIGNED = {"weight_type": QuantType.QInt8, "reduce_range": True}
_MATMUL = {"op_types_to_quantize": ["MatMul"]}
SCHEMES: dict[str, Callable[[onnx.ModelProto, Path, Feeds], None]] = {
    "dynamic": lambda model, target, _: quantize_dynamic(model, target, **_MATMUL, **_SIGNED),
    "channels": lambda model, target, _: quantize_dynamic(model, target, per_channel=True, **_MATMUL, **_SIGNED),
    "static": lambda model, target, feeds: quantize_static(
        model, target, _OneBatch(feeds), activation_type=QuantType.QUInt8, per_channel=True,
        op_types_to_quantize=["MatMul", "Conv"], **_SIGNED,
    ),
    "int4": lambda model, target, _: _blocks(model, target, block_size=32, is_symmetric=False),
    "int4-wide": lambda model, target, _: _blocks(model, target, block_size=128, is_symmetric=True, accuracy_level=4),
}  # fmt: skip


def quantize(source: Path, target: Path, scheme: str, feeds: Feeds) -> None:
    model = onnx.load(source)
    del model.graph.value_info[:]
    SCHEMES[scheme](model, target, feeds)


def made_from(source: Path, target: Path, names: set[str]) -> set[str]:
    """The quantized model's nodes that stand for these nodes of the float one. Quantizers name by suffix."""
    graph = onnx.load(source).graph
    weights = {tensor.name for tensor in graph.initializer}
    stems = set(names)
    for node in (node for node in graph.node if node.name in names):
        stems.update(node.output, weights.intersection(node.input))
    suffixes = ("_quant", "_Q4", "_QuantizeLinear", "_DequantizeLinear", "_output_quantized")
    prefixes = tuple(stem + suffix for stem in stems for suffix in suffixes)
    return {node.name for node in onnx.load(target).graph.node if node.name in names or node.name.startswith(prefixes)}


def tamper(source: Path, target: Path, names: Iterable[str], part: str, change: Change) -> None:
    """Change what is stored for the one matrix that these nodes read: its `integers`, `scales` or `zero_points`."""
    graph = onnx.load(source).graph
    matrices = {tensor.name for tensor in graph.initializer if len(tensor.dims) > 1}
    (weight,) = {name for node in graph.node if node.name in names for name in node.input if name in matrices}
    endings = {
        "integers": ("quantized", "Q4"),
        "scales": ("scale", "scales"),
        "zero_points": ("zero_point", "zero_points"),
    }
    model = onnx.load(target)
    (stored,) = [t for t in model.graph.initializer if t.name in {f"{weight}_{ending}" for ending in endings[part]}]
    before = numpy_helper.to_array(stored)
    after = np.asarray(change(before.copy()), before.dtype)
    assert after.shape == before.shape and not np.array_equal(before, after)
    stored.CopyFrom(numpy_helper.from_array(after, stored.name))
    onnx.save(model, target)
