"""Reads an ONNX model, binary or text, into a Graph with inferred shapes, functions and scopes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError, EncodeError

from layerglass.base.errors import one_line
from layerglass.base.processes import PARSER_TIMEOUT, ChildError, Worker, call_once
from layerglass.formats.assembly import all_graphs, is_literal, link_calls
from layerglass.formats.contents import damaged, is_text
from layerglass.formats.onnx import native, propagation
from layerglass.formats.onnx.file import OnnxFile
from layerglass.formats.onnx.reader import add_types, read_graph
from layerglass.formats.onnx.schema import pb, strict_model
from layerglass.graph import ABSENT, Graph, Node, Value
from layerglass.graph.scopes import find_scopes

_INVENTED_AXIS = "unk__"
_QUICKLY_INFERRED = 10_000


def read(model: Any) -> Graph:
    return describe(open_file(model))


def read_incomplete(model: Any) -> Graph:
    """The types in a large file are left to `symbolic.inferred_types`, so that its picture comes sooner."""
    file = open_file(model)
    if isinstance(model, Path) and len(file.proto.graph.node) > _QUICKLY_INFERRED:
        return _finished(_with_functions(file, tolerant=True), _metadata(file.proto))
    return describe(file, tolerant=True)


def describe(file: OnnxFile, worker: Worker | None = None, tolerant: bool = False) -> Graph:
    """Leaves the inferred types in `file.proto` too."""
    metadata = _metadata(file.proto)
    check_functions(file, tolerant)
    untyped: list[Graph] = []

    def read_nodes() -> None:
        untyped.append(read_graph(file, tolerant=tolerant))

    try:
        serialized = file.proto.SerializeToString()
        propagate_data = propagation.is_affordable(file.proto, serialized)
        if worker:
            inferred = worker.call(native.infer, serialized, propagate_data, timeout=PARSER_TIMEOUT)
        else:  # The nodes are read while another process infers their types.
            inferred = call_once(native.infer, serialized, propagate_data, meanwhile=read_nodes)
        file.proto = pb.ModelProto.FromString(inferred)
        if not propagate_data:
            metadata["shapes"] = "those that the model computes are not followed, as its chains of Concat are too long"
    except (ChildError, DecodeError, EncodeError) as error:
        metadata["shapes"] = f"only those in the file, since inference failed: {one_line(error)}"
    if untyped and not file.proto.functions and not any(node.subgraphs for node in untyped[0].nodes):
        add_types(graph := untyped[0], file.proto.graph)
    else:
        graph = _with_functions(file, tolerant)
    return _finished(graph, metadata)


def _finished(graph: Graph, metadata: dict[str, str]) -> Graph:
    for part in all_graphs(graph):
        _mark_constants(part)
        _forget_invented_axes(part)
        find_scopes(part)
    graph.metadata = metadata
    return graph


def check_functions(file: OnnxFile, tolerant: bool = False) -> None:
    """Inference, inlining and ONNX Runtime expand every call, so absurd nesting is refused before they start."""
    if file.proto.functions:
        _with_functions(file, tolerant)


def _with_functions(file: OnnxFile, tolerant: bool) -> Graph:
    graph = read_graph(file, tolerant=tolerant)
    for function in file.proto.functions:
        name = qualified(function.domain, function.name, function.overload)
        graph.functions[name] = read_graph(file, _as_graph(function), tolerant=tolerant)
    if graph.functions:
        link_calls(graph, _callees, file.path)
    return graph


def open_file(model: Any) -> OnnxFile:
    if not isinstance(model, Path):
        return OnnxFile(Path("<ModelProto>"), model)
    if is_text(model):
        from layerglass.formats.onnx.text import parse_model

        return OnnxFile(model, parse_model(model))
    file = OnnxFile(model)
    try:
        strict_model().FromString(file.proto.SerializeToString())
    except DecodeError as error:
        raise damaged(model, "an ONNX model", "a name is not UTF-8") from error
    return file


def _metadata(model: pb.ModelProto) -> dict[str, str]:
    facts = {
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": ", ".join(f"{opset.domain or 'ai.onnx'} {opset.version}" for opset in model.opset_import),
    }
    return {key: fact for key, fact in facts.items() if fact}


def _as_graph(function: pb.FunctionProto) -> pb.GraphProto:
    return pb.GraphProto(
        name=function.name,
        node=function.node,
        input=[pb.ValueInfoProto(name=name) for name in function.input],
        output=[pb.ValueInfoProto(name=name) for name in function.output],
        value_info=function.value_info,
    )


def qualified(domain: str, name: str, overload: str) -> str:
    return "::".join(filter(None, (domain, name, overload)))


def _callees(node: Node) -> list[tuple[str, str]]:
    return [("body", qualified(node.domain, node.op, node.attributes.proto.overload))]  # type: ignore[attr-defined]


def _mark_constants(graph: Graph) -> None:
    """Some exporters store the weights in Constant nodes; most use them for single numbers in the code."""
    for node in graph.nodes:
        if node.op == "Constant" and node.outputs and node.outputs[0] != ABSENT:
            value, stored = graph.values[node.outputs[0]], node.attributes.get("value")
            if isinstance(stored, Value):
                value.dtype, value.shape, value.load = stored.dtype, stored.shape, stored.load
            value.constant = True
            value.auxiliary = is_literal(value)


def _forget_invented_axes(graph: Graph) -> None:
    """Inference makes up a name for every size that it cannot work out."""
    for value in graph.values:
        if value.shape and str in map(type, value.shape) and _INVENTED_AXIS in str(value.shape):
            value.shape = tuple(None if str(size).startswith(_INVENTED_AXIS) else size for size in value.shape)
