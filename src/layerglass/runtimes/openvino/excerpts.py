"""Writes an IR that holds one layer of another, and runs it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from layerglass.base.arrays import Array, dtype_name
from layerglass.formats.openvino.layers import ELEMENT_TYPES, spelled
from layerglass.runtimes.openvino.child import LIBRARY, call
from layerglass.runtimes.trace import StepError

_SPELLINGS = {dtype: name for name, dtype in ELEMENT_TYPES.items()} | {"object": "string"}
_CONVERT = Element("layer", type="Convert", version="opset1")
SubElement(_CONVERT, "data", destination_type="f32")
SubElement(SubElement(_CONVERT, "input"), "port", id="0")
SubElement(SubElement(_CONVERT, "output"), "port", id="1")


class Constant(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


def run_layer(
    layer: Element, inputs: Sequence[Array | Constant], changes: Mapping[str, Any], weights: Array | None
) -> list[Array]:
    """`weights` are those of the layer's file, for the constants in its bodies. Raises StepError.

    The excerpt has none of the layer's names, so that equal layers are compiled once.
    """
    net, blob = Element("net", name="excerpt", version="11"), bytearray()
    layers, edges = SubElement(net, "layers"), SubElement(net, "edges")

    def add(kind: str, **settings: str) -> Element:
        number = str(len(layers) + 1)
        made = SubElement(layers, "layer", id=number, name=number, type=kind, version="opset1")
        SubElement(made, "data", settings)
        return made

    def join(source: str, source_port: str, target: str, target_port: str) -> None:
        ends = {"from-layer": source, "from-port": source_port, "to-layer": target, "to-port": target_port}
        SubElement(edges, "edge", ends)

    def place_of(data: bytes) -> dict[str, str]:
        blob.extend(bytes(-len(blob) % 8) + data)
        return {"offset": str(len(blob) - len(data)), "size": str(len(data))}

    own = Element("layer", id="0", name="0", type=layer.attrib["type"], version=layer.get("version", ""))
    data = layer.find("data")
    SubElement(own, "data", {**({} if data is None else data.attrib), **{k: spelled(x) for k, x in changes.items()}})
    ports = {side: SubElement(own, side) for side in ("input", "output")}
    own.extend(copy.deepcopy(part) for part in layer if part.tag not in ("data", "input", "output", "rt_info"))
    for inner in own.iterfind(".//layer[@type='Const']/data") if weights is not None else ():
        start = int(inner.attrib["offset"])
        inner.attrib.update(place_of(weights[start : start + int(inner.attrib["size"])].tobytes()))  # type: ignore[index]
    for port, given in zip(layer.iterfind("input/port"), inputs, strict=True):
        dtype = given.dtype if isinstance(given, Constant) else dtype_name(given.dtype)
        if dtype not in _SPELLINGS:
            raise StepError(f"OpenVINO has no type {dtype}")
        facts = {"element_type": _SPELLINGS[dtype], "shape": spelled(given.shape)}
        source = (
            add("Const", **facts, **place_of(given.data)) if isinstance(given, Constant) else add("Parameter", **facts)
        )
        made = SubElement(SubElement(source, "output"), "port", id="0", precision="UNSPECIFIED")
        read = SubElement(ports["input"], "port", id=port.attrib["id"])
        for size in given.shape:
            SubElement(made, "dim").text = SubElement(read, "dim").text = str(size)
        join(source.attrib["id"], "0", "0", port.attrib["id"])
    for port in layer.iterfind("output/port"):
        SubElement(ports["output"], "port", id=port.attrib["id"], precision="UNSPECIFIED")
        SubElement(SubElement(result := add("Result"), "input"), "port", id="0")
        join("0", port.attrib["id"], result.attrib["id"], "0")
    layers.append(own)
    fed = [given for given in inputs if not isinstance(given, Constant)]
    return call(LIBRARY, "run_layer", tostring(net, "unicode"), bytes(blob), fed)


def as_constant(array: Array) -> Constant:
    return Constant(dtype_name(array.dtype), array.shape, np.ascontiguousarray(array).tobytes())


def decoded(constant: Constant) -> Array:
    """The numbers that the codes of one of OpenVINO's own types stand for."""
    return run_layer(_CONVERT, [constant], {}, None)[0]
