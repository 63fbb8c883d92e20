"""Runs a very long graph as a row of optimized sessions, since ONNX Runtime's optimizer takes quadratic time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import onnxruntime as ort

from layerglass.base.arrays import dtype_name
from layerglass.formats.onnx.file import OnnxFile
from layerglass.formats.onnx.schema import ELEMENT_TYPES, declare_tensor, pb
from layerglass.graph import ABSENT, Graph
from layerglass.runtimes.onnx.sessions import as_proto, new_session, restore_tensors

LONGEST_WHOLE = 8000
PIECE = 2000
_MOST_WEIGHTS = 1 << 28  # Elements. A piece carries its weights, and protobuf holds 2 GB.


def needs_pieces(graph: Graph) -> bool:
    if len(graph.nodes) <= LONGEST_WHOLE or any("Sequence" in node.op or node.subgraphs for node in graph.nodes):
        return False
    shapes: list[Any] = [value.shape or () for value in graph.values if value.constant]
    return sum(map(math.prod, shapes)) < _MOST_WEIGHTS


def run_in_pieces(
    file: OnnxFile,
    graph: Graph,
    feeds: Mapping[str, Any],
    providers: list[str],
    options: Callable[[], ort.SessionOptions],
) -> dict[str, Any]:
    last_read = {value: index for index, node in enumerate(graph.nodes) for value in node.inputs}
    last_read.update(dict.fromkeys(graph.outputs.values(), len(graph.nodes)))
    live = {value: feeds[name] for name, value in graph.inputs.items()}
    # The optimizer does more with known sizes, so a piece is told them only if the whole graph declares its own.
    static = all(isinstance(size, int) for value in live for size in graph.values[value].shape or (None,))
    for start in range(0, len(graph.nodes), PIECE):
        nodes = graph.nodes[start : start + PIECE]
        model = pb.ModelProto(ir_version=max(file.proto.ir_version, 4), opset_import=file.proto.opset_import)
        model.graph.node.extend(node.attributes.proto for node in nodes)  # type: ignore[attr-defined]
        for proto in model.graph.node:
            restore_tensors(file, proto)
        given = {}
        for index in {value for node in nodes for value in graph.reads(node)}:
            value = graph.values[index]
            if value.load:
                model.graph.initializer.append(as_proto(value.load(), value.name))
            elif index in live:
                given[value.name] = tensor = live[index]
                shape = tensor.shape if static else [None] * tensor.ndim
                declare_tensor(model.graph.input.add(name=value.name), ELEMENT_TYPES[dtype_name(tensor.dtype)], shape)
        wanted = [
            made
            for node in nodes
            for made in node.outputs
            if made != ABSENT and last_read.get(made, 0) >= start + len(nodes)
        ]
        model.graph.output.extend(pb.ValueInfoProto(name=graph.values[made].name) for made in wanted)
        if wanted:
            results = new_session(model.SerializeToString(), options(), providers).run(None, given)
            live.update(zip(wanted, results, strict=True))
        live = {value: tensor for value, tensor in live.items() if last_read.get(value, 0) >= start + len(nodes)}
    return {name: load() if (load := graph.values[v].load) else live[v] for name, v in graph.outputs.items()}
