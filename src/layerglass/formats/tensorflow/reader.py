"""Turns a TensorFlow graph into a Graph, with its library as functions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.text_format import ParseError

from layerglass.formats.assembly import link_calls, sort_nodes
from layerglass.formats.contents import damaged, is_text, map_file, read_text
from layerglass.formats.protobuf import parse_text
from layerglass.formats.signatures import binary_message, text_fields
from layerglass.formats.stored_bytes import WeightFile
from layerglass.formats.tensorflow import nodes
from layerglass.formats.tensorflow.body import Body
from layerglass.formats.tensorflow.schema import DTYPES, LAYOUT, MESSAGES
from layerglass.formats.tensorflow.shapes import infer_shapes
from layerglass.formats.tensorflow.variables import attach_variables
from layerglass.formats.wire import without_data
from layerglass.graph import ABSENT, Graph, Node, Value
from layerglass.graph.scopes import find_scopes

_OPTIMIZER_STEP = re.compile(r"(Resource)?(Sparse)?Apply[A-Z]")


def read(path: Path) -> Graph:
    if path.is_dir():
        path = path / "saved_model.pb" if (path / "saved_model.pb").is_file() else path / "saved_model.pbtxt"
    try:
        file, meta = WeightFile(path), _meta_graph(path)
        library = meta.graph_def.library.function
        if not meta.graph_def.node and not library:
            raise ValueError("it has no nodes")
        operators = {operator.name: operator for operator in meta.meta_info_def.stripped_op_list.op}
        graph, served = _main(meta, operators, file)
        graph.functions = {function.signature.name: _function(function, operators, file) for function in library}
    except (ParseError, DecodeError, ValueError, RecursionError) as error:
        raise damaged(path, "a TensorFlow graph", error) from error
    for part in (graph, *graph.functions.values()):
        sort_nodes(part, path)
        find_scopes(part)
    _set_training_state_aside(graph, served)
    link_calls(graph, _callees, path)
    attach_variables(graph, meta.graph_def, path)
    infer_shapes(graph)
    return graph


def _meta_graph(path: Path) -> Any:
    """Whichever message the file holds, as a MetaGraphDef. Of a SavedModel's several, the one for serving."""
    if is_text(path):
        fields = text_fields(path)
        kind = "MetaGraphDef" if fields & {"meta_info_def", "graph_def"} else "GraphDef"
        kind = "SavedModel" if "meta_graphs" in fields else kind
        message = parse_text(read_text(path), MESSAGES[kind]())
    else:
        found = binary_message(path)
        kind = found if found in MESSAGES else "GraphDef"
        message = MESSAGES[kind].FromString(without_data(map_file(path), LAYOUT, kind))
    if kind == "GraphDef":
        return MESSAGES["MetaGraphDef"](graph_def=message)
    if kind == "MetaGraphDef":
        return message
    if not message.meta_graphs:
        raise ValueError("it has no graph")
    return max(message.meta_graphs, key=lambda meta: "serve" in meta.meta_info_def.tags)


def _main(meta: Any, operators: Mapping[str, Any], file: WeightFile) -> tuple[Graph, list[int]]:
    """The graph, with the inputs and outputs of the default signature; and the outputs of all signatures."""
    body = Body("", meta.graph_def.node, operators, file)
    graph = body.graph
    signatures = {entry.key: entry.value for entry in meta.signature_def if not entry.key.startswith("__")}
    chosen = min(signatures, key=lambda name: (name != "serving_default", name), default=None)
    results = {name: _ends(body, signature.outputs) for name, signature in signatures.items()}
    inputs, outputs = ({}, {}) if chosen is None else (_ends(body, signatures[chosen].inputs), results[chosen])
    body.connect()
    fed = [node for node in graph.nodes if node.op in nodes.PLACEHOLDERS and node.outputs[0] != ABSENT]
    graph.inputs = (inputs or {node.name: node.outputs[0] for node in fed}) | body.missing
    graph.outputs = outputs or _final_results(graph)
    facts = {
        "producer": meta.meta_info_def.tensorflow_version and f"TensorFlow {meta.meta_info_def.tensorflow_version}",
        "tags": ", ".join(meta.meta_info_def.tags),
        "signature": chosen,
        "other signatures": ", ".join(sorted(signatures.keys() - {chosen})),
        "missing": body.missing and f"{len(body.missing)} tensors are read but not in the file; they show as inputs",
    }
    graph.metadata = {key: fact for key, fact in facts.items() if fact}
    return graph, [value for ends in results.values() for value in ends.values()]


def _ends(body: Body, entries: Any) -> dict[str, int]:
    """A signature's inputs or outputs. It knows their types better than the nodes do."""
    ends = {}
    for entry in sorted(entries, key=lambda entry: entry.key):
        info = entry.value
        if info.name and (index := body.find(info.name)) != ABSENT:  # A sparse or composite tensor has no name.
            ends[entry.key], value = index, body.graph.values[index]
            value.dtype = DTYPES.get(info.dtype, value.dtype)
            if info.HasField("tensor_shape") and not info.tensor_shape.unknown_rank:
                value.shape = nodes.shape_of(info.tensor_shape)
    return ends


def _final_results(graph: Graph) -> dict[str, int]:
    """A GraphDef names no outputs. They are the results of the nodes that nothing follows."""
    read = {value for node in graph.nodes for value in node.inputs}
    last = [node for node in graph.nodes if read.isdisjoint(node.outputs) and not node.op.endswith("NextIteration")]
    return {node.name: node.outputs[0] for node in [node for node in last if node.inputs] or last}


def _function(proto: Any, operators: Mapping[str, Any], file: WeightFile) -> Graph:
    body = Body(proto.signature.name, proto.node_def, operators, file)
    graph = body.graph
    settings = {entry.key: nodes.settings_of(entry.value.attr) for entry in proto.arg_attr}
    for position, argument in enumerate(proto.signature.input_arg):
        shape = nodes.output_shape("_Arg", settings.get(position, {}), 0)
        graph.inputs[argument.name] = graph.add_value(Value(argument.name, DTYPES.get(argument.type), shape))
    results = {entry.key: entry.value for entry in proto.ret}
    found = {out.name: body.find(results[out.name]) for out in proto.signature.output_arg if out.name in results}
    body.connect()
    graph.inputs |= body.missing
    graph.outputs = {name: value for name, value in found.items() if value != ABSENT} or _final_results(graph)
    return graph


def _callees(node: Node) -> Iterator[tuple[str, str]]:
    yield "body", node.op
    for role, setting in node.attributes.items():
        if isinstance(setting, nodes.Function):
            yield role, setting
        for index, item in enumerate(nodes.listed(setting)):
            if isinstance(item, nodes.Function):
                yield f"{role}[{index}]", item


def _set_training_state_aside(graph: Graph, served: list[int]) -> None:
    """An optimizer's moments, the variables' first values and whatever no signature uses are no weights."""
    steps = [node for node in graph.nodes if _OPTIMIZER_STEP.match(node.op)]
    assigned = {value for node in graph.nodes if node.op.startswith("Assign") for value in node.inputs[1:]}
    state = {value for node in steps for value in node.inputs[1:]}
    for node in reversed(graph.nodes):
        if node.op in ("Identity", "ReadVariableOp") and not state.isdisjoint(node.outputs):
            state.update(node.inputs[:1])
        elif node.op == "Const" and (steps or node.outputs[0] in assigned):
            state.update(node.outputs)
    state -= {value for node in steps for value in node.inputs[:1]}
    if served:
        state = set(range(len(graph.values))) - graph.needed_for(served)
    for value in (graph.values[index] for index in state - {ABSENT}):
        value.auxiliary = value.constant
