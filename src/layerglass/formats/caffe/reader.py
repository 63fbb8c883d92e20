"""Turns a Caffe net into a Graph."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.text_format import ParseError

from layerglass.base.errors import LayerglassError
from layerglass.formats.assembly import unread_results
from layerglass.formats.caffe.blobs import stored_weight
from layerglass.formats.caffe.fields import Fields, fields_of_message, fields_of_text
from layerglass.formats.caffe.schema import LAYOUT, V1_TYPES, Net
from layerglass.formats.caffe.shapes import Sizes, output_shapes, weight_roles, weight_shapes
from layerglass.formats.contents import damaged, is_text, map_file, read_text
from layerglass.formats.stored_bytes import WeightFile
from layerglass.formats.wire import without_data
from layerglass.graph import Graph, Node, Value
from layerglass.graph.scopes import find_scopes

_PHASES = ("TRAIN", "TEST")
_CURRENT_TYPES = {key: current for name, (number, current) in V1_TYPES.items() for key in (name, number)}
_NOT_ATTRIBUTES = {"name", "type", "bottom", "top", "blobs", "include", "exclude", "param", "blobs_lr", "weight_decay"}


def read(path: Path, *, tolerant: bool = False) -> Graph:
    """With `tolerant`, a blob that no layer makes is marked as missing, not refused."""
    try:
        if is_text(path):
            net = fields_of_text(read_text(path))
        else:
            net = fields_of_message(Net.FromString(without_data(map_file(path), LAYOUT, "Net")))
        return _NetReader(path, tolerant).read(net)
    except (ParseError, DecodeError, ValueError) as error:
        raise damaged(path, "a Caffe net", error) from error


class _NetReader:
    def __init__(self, path: Path, tolerant: bool) -> None:
        self._path = path
        self._file = WeightFile(path)
        self._tolerant = tolerant
        self._graph = Graph()
        # In-place layers and the two phases all reuse names: for each phase, the latest value under each name.
        self._blobs: dict[str, dict[str, int]] = {phase: {} for phase in _PHASES}
        self._weights: dict[str, int] = {}
        self._stored = False

    def read(self, net: Fields) -> Graph:
        graph = self._graph
        graph.name = net.one("name", "")
        old, new = net.all("layers", Fields), net.all("layer", Fields)
        if not old and not new:
            if net.keys() & {"net", "train_net", "base_lr"}:
                raise LayerglassError(f"{self._path}: a solver's settings, not a net; give the file that it names")
            raise ValueError("it has no layers")
        if any("layer" in layer for layer in old):
            raise LayerglassError(f"{self._path}: V0 layers, from before 2014; run Caffe's upgrade_net_proto on it")
        self._stored = any("blobs" in layer for layer in old + new)
        self._declare_inputs(net)
        for layer in old:
            kind = (layer.all("type", object) or [None])[-1]
            kind = kind if isinstance(kind, int | str) else ""
            self._add(layer, _CURRENT_TYPES.get(kind, str(kind)))  # A fork's own type keeps its name or number.
        for layer in new:
            self._add(layer, layer.one("type", ""))
        graph.outputs = unread_results(graph)
        graph.metadata["weights"] = "stored" if self._stored else "not in the file; their shapes follow from the layers"
        find_scopes(graph)
        return graph

    def _declare_inputs(self, net: Fields) -> None:
        sizes = net.all("input_dim", int)
        shapes = [tuple(shape.all("dim", int)) for shape in net.all("input_shape", Fields)]
        shapes = shapes or [tuple(sizes[start : start + 4]) for start in range(0, len(sizes), 4)]
        for index, name in enumerate(net.all("input", str)):
            self._input(name, shapes[index] if index < len(shapes) else None)

    def _input(self, name: str, shape: Sizes | None) -> int:
        value = self._graph.inputs[name] = self._graph.add_value(Value(name, "float32", shape))
        for blobs in self._blobs.values():
            blobs[name] = value
        return value

    def _add(self, layer: Fields, kind: str) -> None:
        graph, name, phases = self._graph, layer.one("name", ""), _phases(layer)
        if not kind:
            raise ValueError(f"the layer {name!r} has no type")
        sources = [self._sources(bottom, phases) for bottom in layer.all("bottom", str)]
        shapes: list[Any] = [graph.values[values[0]].shape for values in sources]
        weights = self._weights_of(layer, kind, shapes)
        tops = layer.all("top", str)
        made = zip(tops, output_shapes(kind, layer, shapes, len(tops)), strict=True)
        outputs = tuple(graph.add_value(Value(top, "float32", shape)) for top, shape in made)
        for phase in phases:
            self._blobs[phase].update(zip(tops, outputs, strict=True))
        if not sources and (kind == "Input" or kind.endswith("Data")):
            graph.inputs.update(zip(tops, outputs, strict=True))
        attributes = _attributes(layer) | ({"phase": phases[0]} if len(phases) == 1 else {})
        other_phase = [value for values in sources for value in values[1:]]
        inputs = (*(values[0] for values in sources), *weights, *other_phase)
        graph.nodes.append(Node(name, kind, inputs, outputs, attributes=attributes))

    def _sources(self, name: str, phases: tuple[str, ...]) -> list[int]:
        """A layer of both phases reads from each phase's own data layer."""
        for searched in (phases, _PHASES):
            if found := [self._blobs[phase][name] for phase in searched if name in self._blobs[phase]]:
                return list(dict.fromkeys(found))
        if self._stored:  # A snapshot of a deployed net may leave its inputs out.
            return [self._input(name, None)]
        if self._tolerant:
            return [self._graph.add_value(Value(name, missing=True))]
        raise LayerglassError(
            f"{self._path}: no earlier layer makes the blob {name!r}; declare it as an input or fix the layers' order"
        )

    def _weights_of(self, layer: Fields, kind: str, inputs: list[Sizes | None]) -> list[int]:
        name, blobs = layer.one("name", ""), layer.all("blobs", Fields)
        if self._stored:
            roles = weight_roles(kind, layer, len(inputs))
            roles = roles if len(roles) >= len(blobs) else [str(index) for index in range(len(blobs))]
            weights = [
                stored_weight(f"{name}.{role}", blob, self._file) for role, blob in zip(roles, blobs, strict=False)
            ]
        else:
            shapes = weight_shapes(kind, layer, inputs)
            weights = [Value(f"{name}.{role}", "float32", shape, constant=True) for role, shape in shapes.items()]
        # Layers share a weight by giving it a name, and so do a layer's two versions for the two phases.
        shared = [spec.one("name", "") if isinstance(spec, Fields) else str(spec) for spec in layer.get("param", [])]
        values = []
        for index, weight in enumerate(weights):
            twin = f"{weight.name} {weight.shape}" if len(_phases(layer)) == 1 else ""
            key = (shared[index] if index < len(shared) else "") or twin
            if not key or key not in self._weights:
                self._weights[key] = self._graph.add_value(weight)
            values.append(self._weights[key])
        return values


def _phases(layer: Fields) -> tuple[str, ...]:
    """A rule that names no phase, only a stage or a level, leaves the layer in both."""

    def named(rule: Fields) -> tuple[str, ...]:
        given = rule.get("phase", [])
        return tuple(phase for number, phase in enumerate(_PHASES) if phase in given or number in given)

    included = {phase for rule in layer.all("include", Fields) for phase in named(rule) or _PHASES} or set(_PHASES)
    excluded = {phase for rule in layer.all("exclude", Fields) if len(rule) == 1 for phase in named(rule)}
    return tuple(phase for phase in _PHASES if phase in included - excluded) or _PHASES


def _attributes(layer: Fields) -> dict[str, Any]:
    """The contents of the layer's `*_param` messages, side by side. Deeper ones get dotted names."""
    attributes: dict[str, Any] = {}

    def add(name: str, values: list[Any]) -> None:
        if plain := [value for value in values if not isinstance(value, Fields)]:
            attributes[name] = plain[0] if len(plain) == 1 else tuple(plain)
        messages = [value for value in values if isinstance(value, Fields)]
        for index, message in enumerate(messages):
            prefix = "" if name.endswith("_param") else f"{name}." if len(messages) == 1 else f"{name}.{index}."
            for inner, held in message.items():
                if not inner.endswith("filler"):  # How training starts is no part of what the layer computes.
                    add(prefix + inner, held)

    for name, values in layer.items():
        if name not in _NOT_ATTRIBUTES:
            add(name, values)
    return attributes
