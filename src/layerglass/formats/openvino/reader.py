"""Turns an IR into a Graph, without OpenVINO. Every layer is a node, also a Parameter, a Const and a Result."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError
from layerglass.formats.assembly import DEEPEST, is_literal, sort_nodes, unique_name
from layerglass.formats.builtin import openvino_file
from layerglass.formats.contents import damaged, map_file, read_text
from layerglass.formats.openvino.layers import ENCODED, Settings, array_of, dtype_of
from layerglass.graph import Graph, Node, Value
from layerglass.graph.scopes import find_scopes

_EXPECTED = "an OpenVINO IR"
_OLDEST = 10
_MODULE = "__module."


def read(path: Path) -> Graph:
    path = openvino_file(path)
    text = read_text(path)
    try:
        if "<!DOCTYPE" in text:  # Its entities could make a small file huge.
            raise ValueError("it declares a document type")
        net = ElementTree.fromstring(text)
        if net.tag != "net":
            raise ValueError("its root is not <net>")
        if int(net.attrib["version"]) < _OLDEST:
            raise LayerglassError(f"{path}: OpenVINO no longer reads IR version {net.get('version')}; convert it again")
        graph = _graph(net, path, weights_of(path), 0)
    except KeyError as error:
        raise damaged(path, _EXPECTED, f"it lacks {error}") from error
    except (ElementTree.ParseError, ValueError) as error:
        raise damaged(path, _EXPECTED, error) from error
    graph.name = net.get("name", "")
    for key, place in (("producer", "Runtime_version"), ("producer", "info[@name='OpenVINO Runtime']")):
        if (found := net.find(f"rt_info/{place}")) is not None:
            graph.metadata[key] = f"OpenVINO {found.get('value', '').partition('-')[0]}"
    return graph


def weights_of(path: Path) -> Array | None:
    """The bytes of the `.bin` file. A graph can be shown without it."""
    beside = path.with_suffix(".bin")
    if not beside.is_file():
        return None
    return np.frombuffer(map_file(beside) if beside.stat().st_size else b"", np.uint8)


def _graph(net: Element, path: Path, weights: Array | None, depth: int) -> Graph:
    if depth > DEEPEST:
        raise ValueError("it is nested too deeply")
    graph, layers = Graph(), net.findall("layers/layer")
    if not layers:
        raise ValueError("it has no layers")
    made: dict[tuple[str, str], int] = {}
    for layer in layers:
        ports = layer.findall("output/port")
        for place, port in enumerate(ports):
            name = layer.attrib["name"] + (f":{place}" if place else "")
            sizes = [int(size) if (size := (dim.text or "").strip()).isdigit() else None for dim in port.findall("dim")]
            value = Value(name, dtype_of(port.get("precision", "")), tuple(sizes))
            made[layer.attrib["id"], port.attrib["id"]] = graph.add_value(value)
    sources = {
        (edge.attrib["to-layer"], edge.attrib["to-port"]): (edge.attrib["from-layer"], edge.attrib["from-port"])
        for edge in net.findall("edges/edge")
    }
    names = {made[x.attrib["id"], p.attrib["id"]]: _names(p) for x in layers for p in x.findall("output/port")}
    for layer in layers:
        own, op = layer.attrib["id"], layer.attrib["type"]
        ends = [sources.get((own, port.attrib["id"])) for port in layer.findall("input/port")]
        if not all(end in made for end in ends):
            raise ValueError(f"an input of {layer.get('name')} has no edge")
        inputs = tuple(made[end] for end in ends if end)
        outputs = tuple(made[own, port.attrib["id"]] for port in layer.findall("output/port"))
        if op in ("Parameter", "Const", "Result") and len(inputs if op == "Result" else outputs) != 1:
            raise ValueError(f"{layer.get('name')} has the wrong number of ports")
        bodies = {body.tag: _graph(body, path, weights, depth + 1) for body in layer if body.tag.endswith("body")}
        node = Node(layer.attrib["name"], op, inputs, outputs, attributes=Settings(layer), subgraphs=bodies)
        graph.nodes.append(node)
        if op == "Parameter":
            value, given = graph.values[outputs[0]], names[outputs[0]]
            value.name = unique_name(node.name if node.name in given or not given else given[0], graph.inputs)
            value.shape = None if node.attributes.get("shape") == "..." else value.shape
            graph.inputs[value.name] = outputs[0]
        elif op == "Const":
            _as_constant(graph.values[outputs[0]], node.attributes, path, weights)
        elif op == "Result":
            given = _names(layer, "output_names") or names[inputs[0]]
            name = next((one for one in given if not re.fullmatch(r"Result_\d+", one)), f"output_{len(graph.outputs)}")
            graph.outputs[unique_name(name, graph.outputs)] = inputs[0]
    sort_nodes(graph, path)
    _name_modules(graph)
    find_scopes(graph)
    return graph


def _names(element: Element, key: str = "names") -> list[str]:
    """Words before the numbers that a tracer gave."""
    names = (name.replace("\\,", ",") for name in re.split(r"(?<!\\),", element.get(key, "")) if name)
    return sorted(names, key=lambda name: name[0].isdigit())


def _as_constant(value: Value, settings: Any, path: Path, weights: Array | None) -> None:
    value.dtype = dtype_of(str(settings["element_type"])) or value.dtype
    value.constant, value.auxiliary = True, is_literal(value)
    start, size = settings["offset"], settings["size"]
    if not isinstance(start, int) or not isinstance(size, int) or min(start, size) < 0:
        raise ValueError(f"{value.name} has no place among the weights")
    if weights is not None and start + size > weights.size:
        raise LayerglassError(f"{path.with_suffix('.bin')}: it ends before the weight {value.name}; copy it again")
    if weights is not None and value.dtype and value.dtype not in ENCODED:
        value.load = functools.partial(_array, path, weights[start : start + size], value.dtype, value)


def _array(path: Path, data: Array, dtype: str, value: Value) -> Array:
    try:
        return array_of(data, dtype, value.shape)  # type: ignore[arg-type]
    except (ValueError, TypeError) as error:
        raise damaged(path, _EXPECTED, f"the data of {value.name} does not fit its shape") from error


def _name_modules(graph: Graph) -> None:
    """A layer from PyTorch is named as "__module.blocks.0.qkv/aten::linear/MatMul".

    Constants, and the layers that a fusion or a quantizer added, have other names. They go with their first reader.
    """
    if not any(node.name.startswith(_MODULE) for node in graph.nodes):
        return
    scopes: dict[int, tuple[str, ...]] = {}
    for node in reversed(graph.nodes):
        if node.name.startswith(_MODULE):
            node.scope = tuple(node.name.removeprefix(_MODULE).partition("/")[0].split("."))[:DEEPEST]
        elif node.op != "Parameter" and "::" not in node.name:
            node.scope = next((scopes[value] for value in node.outputs if value in scopes), ())
        scopes.update(dict.fromkeys(node.inputs, node.scope))
