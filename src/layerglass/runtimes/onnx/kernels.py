"""One ONNX node as a step that can run again, and what kind of step it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import dtype_name, numpy_dtype
from layerglass.formats.onnx.reader import Attributes
from layerglass.formats.onnx.schema import DTYPES, pb
from layerglass.graph import Node, Value
from layerglass.runtimes.onnx.sessions import NodeRunner
from layerglass.runtimes.trace import Kind, StepError

_MOVES = """Cast CastLike Compress Concat ConcatFromSequence DepthToSpace DequantizeLinear Dropout Expand Flatten Gather
GatherElements GatherND Identity MemcpyFromHost MemcpyToHost Pad QuantizeLinear ReorderInput ReorderOutput Reshape
SequenceAt SequenceConstruct SequenceInsert Slice SpaceToDepth Split SplitToSequence Squeeze Tile Transpose Unsqueeze
Optional OptionalGetElement"""
_KINDS = {
    **dict.fromkeys(_MOVES.split(), Kind.MOVE),
    **dict.fromkeys(("Shape", "Size", "SequenceLength", "EyeLike", "OptionalHasElement"), Kind.SHAPE),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), Kind.RANDOM),
    **dict.fromkeys(("Bernoulli", "Multinomial"), Kind.RANDOM),
}
_NARROW = ("float16", "bfloat16")


def kind_of(node: Node, inputs: Sequence[Any]) -> Kind:
    if node.op == "Dropout" and len(inputs) > 2 and inputs[2] is not None and inputs[2].all():
        return Kind.RANDOM
    return _KINDS.get(node.op, Kind.ARITHMETIC)


class NodeKernel:
    """Every result is rounded to the node's dtype, as on a device that really computes in it."""

    __slots__ = ("_node", "_runner", "_signature", "captured", "proto")

    def __init__(self, node: Node, runner: NodeRunner, captured: Sequence[str]) -> None:
        self._node = node
        self._runner = runner
        self.captured = captured
        """The outer values that its subgraphs read."""
        self.proto = proto = node.attributes.proto  # type: ignore[attr-defined]
        head = f"{node.domain} {node.op} {[bool(name) for name in proto.output]}".encode()
        self._signature = b"".join([head, *(attribute.SerializeToString() for attribute in proto.attribute)])

    def settings(self) -> dict[str, Any]:
        return {name: setting for name, setting in self._node.attributes.items() if not isinstance(setting, Value)}

    def changed(self, settings: Mapping[str, Any]) -> NodeKernel:
        """None puts an attribute back to its default."""
        proto = pb.NodeProto()
        proto.CopyFrom(self.proto)
        del proto.attribute[:]
        proto.attribute.extend(attribute for attribute in self.proto.attribute if attribute.name not in settings)
        proto.attribute.extend(_attribute(name, setting) for name, setting in settings.items() if setting is not None)
        node = dataclasses.replace(self._node, attributes=Attributes(proto, self._runner.file))
        return NodeKernel(node, self._runner, self.captured)

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        op = self._node.op
        if op in ("Identity", "Optional", "OptionalGetElement"):  # An optional value is itself, or None.
            return inputs or [None]
        if op == "OptionalHasElement":
            return [np.array(any(thing is not None for thing in inputs))]
        dtypes = [dtype_name(tensor.dtype) if isinstance(tensor, np.ndarray) else None for tensor in inputs]
        if op in ("Cast", "CastLike"):
            target = dtypes[1] if op == "CastLike" else DTYPES.get(self._node.attributes["to"])
            if exact and target in _NARROW:
                return [inputs[0].astype(np.float32)]
            if target and "bfloat16" in (dtypes[0], target):
                return [inputs[0].astype(numpy_dtype(target))]
        if op in ("Div", "Mod") and "int" in (dtypes[1] or "") and not inputs[1].all():
            raise StepError("integer division by zero")  # It kills the process in ONNX Runtime 1.22.
        # ONNX Runtime has few bfloat16 kernels, and cannot exchange that dtype with NumPy.
        widen = _NARROW if exact else ("bfloat16",)
        wide = [x.astype(np.float32) if dtype in widen else x for x, dtype in zip(inputs, dtypes, strict=True)]
        results = self._runner.run(self.proto, self._signature, wide, self.captured)
        if "bfloat16" in dtypes and not exact:
            narrow = numpy_dtype("bfloat16")
            return [x.astype(narrow) if getattr(x, "dtype", None) == np.float32 else x for x in results]
        return results


def _attribute(name: str, setting: Any) -> pb.AttributeProto:
    if isinstance(setting, float):  # The usual case, which need not wait for the import.
        return pb.AttributeProto(name=name, f=setting, type=pb.AttributeProto.FLOAT)
    from onnx import helper

    return helper.make_attribute(name, setting)
