"""Walks a model once, subgraphs and functions included, and sorts its operators into cases."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from layerglass.graph import ABSENT, CONTROL, Graph, Node, Value
from layerglass.op_support.cases import ANY_OP, SIZES, Case, Known, Site, Watched, array_of, own_domain

if TYPE_CHECKING:
    from layerglass.op_support.onnx.source import OnnxSource

_NO_OPERATORS = {
    "onnx": {"Constant"},
    "caffe": {"Input"},
    "tensorflow": {"Const", "Placeholder", "PlaceholderV2"},
}
_SHAPE_READERS = {"Shape", "Size"}


class Survey:
    """All of a model's operators as `sites`, and the distinct ones among them as `cases`."""

    def __init__(self, graph: Graph, onnx: OnnxSource | None, watched: Watched) -> None:
        self.graph, self.onnx, self.watched = graph, onnx, watched
        self.sites: list[Site] = []
        """In the file's order, each body after the first operator that runs it."""
        self.cases: dict[Hashable, Case] = {}
        self.other_constants: list[Case] = []
        """Constant nodes that hold no plain tensor. They get no row, but a target may refuse them."""
        self._skipped = _NO_OPERATORS.get(graph.format, set())
        self._watched_ops = {op for op, position in watched if position != SIZES}
        self._sized_ops = {op for op, position in watched if position == SIZES}
        self._function_names = {id(function): name for name, function in graph.functions.items()}
        self._listed: dict[int, list[Site]] = {}
        self._visited: set[Hashable] = set()
        self._reached = True
        self.main = self._list(graph, "")
        opsets = onnx.opsets if onnx else {}
        self._classify(graph, graph, opsets, {})
        self._reached = False
        for name, function in graph.functions.items():
            if id(function) not in self._listed:
                self._list(function, name)
                self._enter(function, None)

    def _list(self, graph: Graph, place: str) -> list[Site]:
        if id(graph) in self._listed:
            return self._listed[id(graph)]
        sites = self._listed[id(graph)] = []
        order, positions = range(len(graph.nodes)), graph.listed_order
        for index in sorted(order, key=positions.__getitem__) if positions else order:
            node = graph.nodes[index]
            site = Site(graph, node, index, place, reached=self._reached)
            if not node.structural and (node.op not in self._skipped or own_domain(node.domain)):
                sites.append(site)
                self.sites.append(site)
            for role, body in node.subgraphs.items():
                inner = "/".join(filter(None, (place, node.name or node.op, role)))
                site.bodies.append(self._list(body, self._function_names.get(id(body), inner)))
        return sites

    def _classify(self, graph: Graph, typed: Graph, opsets: dict[str, int], given: dict[int, Known]) -> list[Case]:
        """The cases in a graph and its subgraphs. `typed` is that graph, or its copy as one call runs it."""
        found: dict[Case, None] = {}
        sites = {site.index: site for site in self._listed[id(graph)]}
        values: list[Any] = [*typed.values, None]  # So that ABSENT, as an index, gives None.
        known = [Known.AT_CONVERSION if value is None or value.constant else Known.AT_RUN_TIME for value in values]
        for index, when in given.items():
            known[index] = when
        if self.onnx:
            self.onnx.complete(typed, opsets)
        opset = {**opsets, "ai.onnx": opsets.get("")}.get
        traits = [v and (v.dtype, v.shape and len(v.shape), v.missing and v.name) for v in values]
        all_sized = ANY_OP in self._sized_ops
        for index, node in enumerate(typed.nodes):
            times = [known[value] for value in node.inputs]
            if times and not node.subgraphs:
                when = max(times)
                if node.op in _SHAPE_READERS and (source := values[node.inputs[0]]):
                    fixed = source.shape is not None and all(isinstance(size, int) for size in source.shape)
                    when = Known.AT_CONVERSION if fixed else Known.WITH_SHAPES
                for value in node.outputs:
                    known[value] = when if value != ABSENT else known[value]
            if site := sites.get(index):
                ends = tuple([traits[value] for value in node.inputs + node.outputs])
                if all_sized or node.subgraphs or node.op in self._sized_ops:
                    ends += tuple([values[value].shape for value in node.inputs + node.outputs if value != ABSENT])
                key = (node.op, node.domain, opset(node.domain), self._settings(node, values), ends, *times)
                case = self.cases.get(key)
                if case is None:
                    case = self.cases[key] = self._case(typed, node, values, opsets, times)
                if case not in site.cases:
                    site.cases.append(case)
                found[case] = None
            elif self.onnx and "value" not in node.attributes:
                self.other_constants.append(self._case(typed, node, values, opsets, times))
            for role, body in graph.nodes[index].subgraphs.items():
                if id(body) in self._function_names:
                    self._enter(body, case if site else None)
                else:
                    inner = node.subgraphs[role]
                    for here, outer in inner.captures.items():
                        inner.values[here] = typed.values[outer]
                    captured = {here: known[outer] for here, outer in inner.captures.items()}
                    found |= dict.fromkeys(self._classify(body, inner, opsets, captured))
        return list(found)

    def _enter(self, function: Graph, call: Case | None) -> None:
        """Only an ONNX function takes its dtypes and attributes from the call."""
        key = (id(function), call if self.onnx else None)
        if key in self._visited:
            return
        self._visited.add(key)
        if self.onnx is None:
            self._classify(function, function, {}, {})
            return
        typed, opsets = self.onnx.instance(self._function_names[id(function)], call)
        given = dict(zip(typed.inputs.values(), call.known, strict=False)) if call else {}
        cases = self._classify(function, typed, opsets, given)
        if call:
            call.runs = cases

    def _settings(self, node: Node, values: list[Any]) -> Hashable:
        if self.onnx is None:
            return repr(node.attributes)
        if node.subgraphs and not self.onnx.is_call(node):
            return id(node)
        proto = node.attributes.proto  # type: ignore[attr-defined]
        settings = [proto.overload, *[attribute.SerializeToString() for attribute in proto.attribute]]
        if node.op in self._watched_ops:
            for position, value in enumerate(node.inputs):
                if (node.op, position) in self.watched and value != ABSENT:
                    array = array_of(values[value])
                    settings.append(None if array is None else hash(array.tobytes()))
        return tuple(settings)

    def _case(self, graph: Graph, node: Node, values: list[Any], opsets: dict[str, int], known: list[Known]) -> Case:
        inputs, outputs = _data(node.inputs, values), _data(node.outputs, values)
        domain = own_domain(node.domain)
        case = Case(graph, node, node.op, domain, opsets.get(domain), inputs, outputs, known)
        if self.onnx:
            case.calls = self.onnx.is_call(node)
            case.schema = self.onnx.schemas.find(domain, node.op, case.opset)
            case.standard = case.schema is not None or self.onnx.schemas.is_standard(domain, node.op)
        return case


def _data(indices: tuple[int, ...], values: list[Value | None]) -> list[Value | None]:
    return [value for value in map(values.__getitem__, indices) if value is None or value.dtype != CONTROL]
