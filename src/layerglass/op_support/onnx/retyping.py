"""Rewrites an ONNX model to another dtype: throughout, or only around some operators."""

from __future__ import annotations

import copy
from collections.abc import Iterable

from layerglass.formats.onnx.schema import ELEMENT_TYPES, pb
from layerglass.graph import Value
from layerglass.op_support.cases import Case, Site, array_of
from layerglass.op_support.onnx.source import OnnxSource, graphs_in

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")
_PLAIN_FLOATS = ("float16", "float32", "float64")


def retyped(source: OnnxSource, old: str, new: str) -> pb.ModelProto:
    """Large tensors only change their label: the result is for checking, and no check reads them."""
    model = copy.deepcopy(source.file.proto)
    before, after = ELEMENT_TYPES[old], ELEMENT_TYPES[new]
    for graph in graphs_in(model.graph):
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.type.tensor_type.elem_type == before:
                info.type.tensor_type.elem_type = after
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for attribute in attributes:
            if attribute.name in _DTYPE_ATTRIBUTES and attribute.i == before:
                attribute.i = after
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))):
            if tensor.data_type == before:
                _retype_tensor(source, tensor, new)
    return model


def _retype_tensor(source: OnnxSource, tensor: pb.TensorProto, new: str) -> None:
    changed = pb.TensorProto(name=tensor.name, dims=tensor.dims, data_type=ELEMENT_TYPES[new])
    inline = tensor.data_location != pb.TensorProto.EXTERNAL and new in _PLAIN_FLOATS
    array = array_of(Value("", shape=tuple(tensor.dims), load=lambda: source.file.array(tensor))) if inline else None
    if array is None:
        changed.data_location = pb.TensorProto.EXTERNAL
        changed.external_data.add(key="location", value="..")  # Which no reader follows.
    else:
        import numpy as np

        with np.errstate(over="ignore"):
            changed.raw_data = array.astype(new).tobytes()
    tensor.CopyFrom(changed)


def cast_around(source: OnnxSource, sites: Iterable[Site], old: str, new: str) -> pb.ModelProto:
    """Each of the operators computes in the `new` dtype, between casts that keep its neighbours as they are."""
    model = copy.deepcopy(source.file.proto)
    chosen = {tuple(site.node.attributes.proto.output): site.cases[0] for site in sites}  # type: ignore[attr-defined]
    for graph in reversed(list(graphs_in(model.graph))):  # Inner graphs first, since their nodes get copied.
        nodes = []
        for node in graph.node:
            case = chosen.get(tuple(node.output))
            nodes += _between_casts(node, case, old, new) if case and case.schema else [node]
        nodes = [pb.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del graph.node[:]
        graph.node.extend(nodes)
    return model


def _between_casts(node: pb.NodeProto, case: Case, old: str, new: str) -> list[pb.NodeProto]:
    assert case.schema
    casts: tuple[list[pb.NodeProto], list[pb.NodeProto]] = [], []
    stem = "+".join(node.output)
    sides = ((node.input, case.inputs, case.schema.inputs), (node.output, case.outputs, case.schema.outputs))
    for outward, (names, values, ports) in enumerate(sides):
        for position, value in enumerate(values):
            if value and value.dtype == old and ports and new in ports[min(position, len(ports) - 1)].dtypes:
                outer, inner = names[position], f"{stem}:{outward}:{position}:{new}"
                cast = pb.NodeProto(
                    op_type="Cast", input=[inner if outward else outer], output=[outer if outward else inner]
                )
                cast.attribute.add(name="to", type=pb.AttributeProto.INT, i=ELEMENT_TYPES[old if outward else new])
                casts[outward].append(cast)
                names[position] = inner
    return [*casts[0], node, *casts[1]]
