"""Builds a small model from a large one, with one unconnected node for each case."""

from __future__ import annotations

from collections.abc import Iterable

from layerglass.formats.onnx.schema import ELEMENT_TYPES, declare_tensor, pb
from layerglass.graph import Value
from layerglass.op_support.cases import Case, array_of
from layerglass.op_support.onnx.source import OnnxSource, graphs_in, value_info

_MOST_BYTES = 4096
_LEAST_IR_VERSION = 4
"""From this IR version on, an initializer need not be an input too."""


def excerpt(source: OnnxSource, cases: Iterable[Case], assumed: str | None = None) -> pb.ModelProto:
    """Weights become inputs, so nothing large is read. An input of unknown dtype gets the `assumed` one."""
    model = pb.ModelProto(ir_version=max(source.written.ir_version, _LEAST_IR_VERSION))
    graph, opsets = model.graph, {}
    graph.name = "excerpt"
    for number, case in enumerate(cases):
        node = graph.node.add()
        node.CopyFrom(case.proto)
        node.name = f"case{number}"
        opsets[case.domain] = case.opset or 1
        for ends, values, side in ((node.input, case.inputs, "in"), (node.output, case.outputs, "out")):
            ends[:] = [f"{node.name}_{side}{index}" if value else "" for index, value in enumerate(values)]
        for name, value in zip(node.input, case.inputs, strict=True):
            if value:
                _supply(graph, name, value, assumed)
        for name, value in zip(node.output, case.outputs, strict=True):
            if value:
                graph.output.append(value_info(name, Value(name, value.dtype)))
        if case.node.subgraphs:
            opsets = source.opsets | opsets
            _detach_bodies(graph, node, case, assumed)
            model.functions.extend(() if model.functions else source.written.functions)
    model.opset_import.extend(pb.OperatorSetIdProto(domain=domain, version=v) for domain, v in opsets.items())
    return model


def _supply(graph: pb.GraphProto, name: str, value: Value, assumed: str | None) -> None:
    array = array_of(value) if value.dtype in ELEMENT_TYPES and value.dtype != "string" else None
    packed = any(width in (value.dtype or "") for width in ("t2", "t4", "t6e"))  # Such as int4: several to a byte.
    if array is not None and array.nbytes <= _MOST_BYTES and not packed:
        graph.initializer.add(name=name, data_type=ELEMENT_TYPES[value.dtype or ""], dims=array.shape)
        graph.initializer[-1].raw_data = array.tobytes()
    else:
        graph.input.append(value_info(name, Value(name, value.dtype or assumed, value.shape)))


def _detach_bodies(graph: pb.GraphProto, node: pb.NodeProto, case: Case, assumed: str | None) -> None:
    """Supply what the bodies read from outside, and what they hold by reference to the model's file."""
    supplied = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    needed = [case.graph.values[outer] for body in case.node.subgraphs.values() for outer in body.captures.values()]
    for value in {value.name: value for value in needed if value.name not in supplied}.values():
        _supply(graph, value.name, value, assumed)
    for body in (part for a in node.attribute if a.type == a.GRAPH for part in graphs_in(a.g)):
        stored = [(body.initializer, tensor, tensor.name, tensor) for tensor in body.initializer]
        constants = [inner for inner in body.node if inner.op_type == "Constant" and inner.attribute and inner.output]
        for holder, entry, name, tensor in (
            *stored,
            *((body.node, c, c.output[0], c.attribute[0].t) for c in constants),
        ):
            if tensor.data_location == pb.TensorProto.EXTERNAL:
                if name not in supplied:
                    supplied.add(name)
                    declare_tensor(graph.input.add(name=name), tensor.data_type, tensor.dims)
                holder.remove(entry)  # type: ignore[attr-defined]
