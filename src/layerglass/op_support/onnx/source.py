"""An ONNX model under analysis: its file, and the types that its Graph alone does not tell."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from layerglass.base.processes import ChildError, Worker
from layerglass.formats.onnx import native
from layerglass.formats.onnx.file import OnnxFile
from layerglass.formats.onnx.model import describe, qualified
from layerglass.formats.onnx.schema import DTYPES, ELEMENT_TYPES, declare_tensor, pb
from layerglass.graph import ABSENT, Graph, Node, Value
from layerglass.op_support.cases import Case, own_domain
from layerglass.op_support.onnx.schemas import Schemas


class OnnxSource:
    def __init__(self, file: OnnxFile, worker: Worker, schemas: Schemas | None = None) -> None:
        self.file, self.worker = file, worker
        self.written = file.proto
        """The model as its file has it, without the inferred types and the large tensors' bytes."""
        self.graph = describe(file, worker, tolerant=True)
        self.graph.format = "onnx"
        self.schemas = schemas or Schemas(worker)
        self.opsets = _versions(file.proto.opset_import) or {"": 1}
        self._functions = {qualified(f.domain, f.name, f.overload): f for f in file.proto.functions}
        self._containers: dict[str, str] | None = None

    def replaced(self, model: pb.ModelProto) -> OnnxSource:
        """Another model whose tensors are in the same file."""
        file = copy.copy(self.file)
        file.proto = model
        return OnnxSource(file, self.worker, self.schemas)

    def is_call(self, node: Node) -> bool:
        overload = node.attributes.proto.overload  # type: ignore[attr-defined]
        return bool(self._functions) and qualified(node.domain, node.op, overload) in self._functions

    def complete(self, graph: Graph, opsets: dict[str, int]) -> None:
        """Give a dtype to sequences, maps and optionals, and to whatever else the schemas leave no doubt about."""
        untyped = {index for index, value in enumerate(graph.values) if value.dtype is None}
        if not untyped:
            return
        if self._containers is None:
            infos = (i for g in graphs_in(self.file.proto.graph) for i in (*g.input, *g.value_info, *g.output))
            self._containers = {i.name: _spelled(i.type) for i in infos if not i.type.HasField("tensor_type")}
        for index in untyped:
            dtype = self._containers.get(graph.values[index].name, "?")
            graph.values[index].dtype = None if "?" in dtype else dtype
        values: list[Value | None] = [*graph.values, None]
        for node in graph.nodes:
            if not untyped.isdisjoint(node.inputs + node.outputs):
                domain = own_domain(node.domain)
                if schema := self.schemas.find(domain, node.op, opsets.get(domain)):
                    schema.fill_dtypes([values[i] for i in node.inputs], [values[i] for i in node.outputs])

    def instance(self, name: str, call: Case | None) -> tuple[Graph, dict[str, int]]:
        """A function's body as one call runs it, and the opsets in force there."""
        function = self._functions[name]
        opsets = self.opsets | _versions(function.opset_import)
        model = pb.ModelProto(ir_version=self.file.proto.ir_version, functions=self._called_from(function))
        model.opset_import.extend(pb.OperatorSetIdProto(domain=d, version=v) for d, v in opsets.items())
        body = model.graph
        body.node.extend(function.node)
        body.output.extend(pb.ValueInfoProto(name=output) for output in function.output)
        given = dict(zip(function.input, call.inputs, strict=False)) if call else {}
        for parameter in function.input:
            body.input.append(value_info(parameter, given.get(parameter)))
        settings = {a.name: a for a in (*function.attribute_proto, *(call.proto.attribute if call else ()))}
        left_out = {parameter for parameter in function.input if call and given.get(parameter) is None}
        for part in graphs_in(body):
            for node in part.node:
                _bind(node, settings, left_out, keep_open=call is None)
        typed = self.replaced(model)
        # Inference may have added to what the file says; the body's own containers go by its own names.
        typed.complete(typed.graph, opsets)
        for parameter, index in typed.graph.inputs.items():
            if (argument := given.get(parameter)) and index != ABSENT:
                typed.graph.values[index].constant = argument.constant
        return typed.graph, opsets

    def _called_from(self, function: pb.FunctionProto) -> list[pb.FunctionProto]:
        found: dict[str, pb.FunctionProto] = {}
        pending = [function]
        while pending:
            nodes = (node for part in graphs_in(pb.GraphProto(node=pending.pop().node)) for node in part.node)
            for name in {qualified(node.domain, node.op_type, node.overload) for node in nodes} - found.keys():
                with contextlib.suppress(KeyError):
                    found[name] = self._functions[name]
                    pending.append(found[name])
        return list(found.values())

    def expanded(self, ops: list[str]) -> pb.ModelProto:
        """The model with these operators replaced by their definitions in the standard."""
        model = copy.deepcopy(self.file.proto)
        for graph in graphs_in(model.graph):  # The inliner does not look at an initializer for its type.
            for tensor in graph.initializer:
                graph.value_info.append(
                    value_info(tensor.name, Value("", DTYPES.get(tensor.data_type), tuple(tensor.dims)))
                )
        return self.rewritten(native.expand, model, [("", op) for op in ops])

    def rewritten(self, conversion: Callable[..., bytes], model: pb.ModelProto, *arguments: Any) -> pb.ModelProto:
        """The result of one of the library's conversions, or a ChildError."""
        result = pb.ModelProto.FromString(self.worker.call(conversion, model.SerializeToString(), *arguments))
        if not result.graph.node:
            raise ChildError("nothing is left of the model")
        return result


def graphs_in(graph: pb.GraphProto) -> Iterator[pb.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from graphs_in(attribute.g)


def value_info(name: str, value: Value | None) -> pb.ValueInfoProto:
    info = pb.ValueInfoProto(name=name)
    if value and value.dtype:
        _describe(info.type, value.dtype)
        if value.shape is not None and info.type.HasField("tensor_type"):
            declare_tensor(info, info.type.tensor_type.elem_type, value.shape)
    return info


def _describe(kind: pb.TypeProto, dtype: str) -> None:
    container, _, held = dtype.removesuffix(")").partition("(")
    if container == "seq":
        _describe(kind.sequence_type.elem_type, held)
    elif container == "optional":
        _describe(kind.optional_type.elem_type, held)
    elif container == "map":
        key, _, held = held.partition(",")
        kind.map_type.key_type = ELEMENT_TYPES.get(key, 0)
        _describe(kind.map_type.value_type, held)
    else:
        kind.tensor_type.elem_type = ELEMENT_TYPES.get(dtype, 0)


def _spelled(kind: pb.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({DTYPES.get(kind.map_type.key_type, '?')},{_spelled(kind.map_type.value_type)})"
    return DTYPES.get(kind.tensor_type.elem_type, "?")


def _bind(node: pb.NodeProto, settings: dict[str, pb.AttributeProto], left_out: set[str], keep_open: bool) -> None:
    """Put a call's attributes where the body refers to them, and drop the optional inputs that it leaves out."""
    node.input[:] = ["" if name in left_out else name for name in node.input]
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in settings and attribute.type != attribute.GRAPH:
            attribute.CopyFrom(settings[reference])
            attribute.name = name
        elif reference and not keep_open and attribute.type != attribute.GRAPH:
            del node.attribute[index]


def _versions(imports: Iterable[pb.OperatorSetIdProto]) -> dict[str, int]:
    return {own_domain(entry.domain): entry.version for entry in imports}
