"""Turns a list of NodeDefs, of the main graph or of a function, into a Graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerglass.formats.assembly import is_literal
from layerglass.formats.stored_bytes import WeightFile
from layerglass.formats.tensorflow import nodes
from layerglass.formats.tensorflow.constants import loader_of
from layerglass.graph import ABSENT, CONTROL, Graph, Node, Value

_BACK_EDGES = ("NextIteration", "RefNextIteration")
_NO_RESULT = {"NoOp", "Assert", "AssignVariableOp", "Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints", "_Send"}
_FIRST_ARGUMENTS = {"output", "y", "values"}


@dataclass(slots=True)
class _Maker:
    """A node, with the outputs that have been asked for so far."""

    proto: Any
    settings: dict[str, Any]
    ports: list[nodes.Port] | None
    outputs: dict[int, int] = field(default_factory=dict)
    unplaced: dict[tuple[str, int], int] = field(default_factory=dict)
    """Outputs whose position only the operator's definition would tell."""
    control: int = ABSENT


class Body:
    """A NodeDef does not list its outputs, so each becomes a value when something refers to it."""

    def __init__(self, name: str, protos: Iterable[Any], operators: Mapping[str, Any], file: WeightFile | None) -> None:
        """With no `file`, as for a graph in a log, the constants cannot be read."""
        self.graph = Graph(name)
        self._file = file
        self._makers: dict[str, _Maker] = {}
        for proto in protos:
            if not proto.op or not proto.name:
                raise ValueError("a node has no name or no operator")
            if proto.name in self._makers:
                raise ValueError(f"two nodes are named {proto.name!r}")
            settings = nodes.settings_of(proto.attr)
            ports = nodes.declared_ports(operators[proto.op], settings) if proto.op in operators else None
            self._makers[proto.name] = _Maker(proto, settings, ports)
        self.missing: dict[str, int] = {}
        """What is read but not in the file. OpenCV's text graphs leave out all their constants."""

    def find(self, reference: str) -> int:
        """The value behind "node", "node:1", "node:argument:1" or the control edge "^node"."""
        if reference in self.graph.inputs:
            return self.graph.inputs[reference]
        name, *parts = reference.removeprefix("^").split(":")
        maker = self._makers.get(name)
        if maker is None:
            if reference.startswith("^"):
                return ABSENT
            if reference not in self.missing:
                self.missing[reference] = self.graph.add_value(Value(reference, missing=True))
            return self.missing[reference]
        if reference.startswith("^"):
            return self._control(maker)
        index = parts.pop() if parts and parts[-1].isdecimal() else "0"
        if len(index) > 6 or int(index) >= nodes.MOST_OUTPUTS:
            raise ValueError(f"{name!r} cannot have so many outputs")
        return self._named_output(maker, parts[0], int(index)) if parts else self._output(maker, int(index))

    def connect(self) -> None:
        """Make the nodes. Look up the results first, since that creates the outputs that they refer to."""
        makers = self._makers.values()
        for maker in makers:
            attributes = {key: setting for key, setting in maker.settings.items() if not key.startswith("_")}
            if maker.proto.op == "Const":
                attributes.pop("value", None)
            inputs = []
            for reference in maker.proto.input:
                source = self._makers.get(reference.partition(":")[0])
                if source is not None and source.proto.op in _BACK_EDGES and maker.proto.op.endswith("Merge"):
                    attributes["next_iteration"] = source.proto.name  # As an edge it would close a cycle.
                elif (value := self.find(reference)) != ABSENT:
                    inputs.append(value)
            if maker.proto.op in ("Exit", "RefExit"):
                inputs += self._last_iteration(maker)
            self.graph.nodes.append(Node(maker.proto.name, maker.proto.op, tuple(inputs), (), attributes=attributes))
        for node, maker in zip(self.graph.nodes, makers, strict=True):
            node.outputs = self._all_outputs(maker)

    def _last_iteration(self, exit_node: _Maker) -> list[int]:
        """Without its back edge a loop's body would lead nowhere, so the loop's Exit waits for it."""
        found = [exit_node]
        for ops in (("Switch", "RefSwitch"), ("Merge", "RefMerge"), _BACK_EDGES):
            sources = (self._makers.get(name.partition(":")[0]) for maker in found[:1] for name in maker.proto.input)
            found = [source for source in sources if source is not None and source.proto.op in ops]
        return [self._control(maker) for maker in found]

    def _all_outputs(self, maker: _Maker) -> tuple[int, ...]:
        if not maker.outputs and not maker.unplaced:
            if maker.ports == [] or maker.proto.op in _NO_RESULT:
                self._control(maker)
            elif maker.control == ABSENT or maker.proto.op == "Const" or maker.proto.op in nodes.VARIABLES:
                self._output(maker, 0)
        placed = [maker.outputs.get(position, ABSENT) for position in range(max(maker.outputs, default=-1) + 1)]
        return (*placed, *maker.unplaced.values(), *([] if maker.control == ABSENT else [maker.control]))

    def _control(self, maker: _Maker) -> int:
        if maker.control == ABSENT:
            maker.control = self.graph.add_value(Value(f"^{maker.proto.name}", CONTROL))
        return maker.control

    def _named_output(self, maker: _Maker, argument: str, index: int) -> int:
        for position, port in enumerate(maker.ports or ()):
            if port.argument == argument:
                return self._output(maker, position + index)
        if argument in _FIRST_ARGUMENTS or len(nodes.listed(maker.settings.get("_output_shapes"))) == 1:
            return self._output(maker, index)
        if (argument, index) not in maker.unplaced:
            maker.unplaced[argument, index] = self.graph.add_value(Value(f"{maker.proto.name}:{argument}:{index}"))
        return maker.unplaced[argument, index]

    def _output(self, maker: _Maker, position: int) -> int:
        if position not in maker.outputs:
            name, op = maker.proto.name, maker.proto.op
            value = Value(f"{name}:{position}" if position else name)
            if maker.ports and position < len(maker.ports) and op not in nodes.VARIABLES:
                value.dtype = maker.ports[position].dtype
            else:
                value.dtype = nodes.likely_dtype(op, maker.settings, position)
            value.shape = nodes.output_shape(op, maker.settings, position)
            value.constant = op == "Const" or op in nodes.VARIABLES
            value.load = loader_of(maker.proto, self._file) if op == "Const" and self._file else None
            # Freezing turns a variable into a Const, but keeps the node that read it.
            value.auxiliary = op == "Const" and is_literal(value) and f"{name}/read" not in self._makers
            maker.outputs[position] = self.graph.add_value(value)
        return maker.outputs[position]
