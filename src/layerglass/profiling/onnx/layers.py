"""An ONNX graph's scopes as layers. In a graph with no scopes, each node is one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from layerglass.base.arrays import is_numeric, numpy_dtype
from layerglass.graph import ABSENT, Graph
from layerglass.profiling.measured import Layer, Sample
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.nesting import enclosing_paths
from layerglass.runtimes.onnx.model import OnnxModel


def layer_paths(graph: Graph) -> list[str]:
    if any(node.scope for node in graph.nodes):
        return [".".join(node.scope) for node in graph.nodes]
    return [(node.name or f"{node.op}_{at}").replace(".", "_") for at, node in enumerate(graph.nodes)]


def layers_of(graph: Graph, paths: list[str]) -> dict[str, Layer]:
    layers, counted = {"": Layer("", 1)}, set[int]()
    operators = defaultdict(set)
    for node, path in zip(graph.nodes, paths, strict=True):
        for above in reversed(list(enclosing_paths(path))):
            layers.setdefault(above, Layer("", 1))
            operators[above].add(node.op)
        for index in set(graph.reads(node)) - counted:
            value = graph.values[index]
            if (
                value.constant
                and not value.auxiliary
                and value.shape is not None
                and value.dtype not in (None, "string")
            ):
                counted.add(index)
                layers[path].weight_bytes += math.prod(value.shape) * numpy_dtype(value.dtype).itemsize  # type: ignore[arg-type]
    for path, inside in operators.items():  # The file names no classes, but a lone operator says as much.
        layers[path].type = "".join(inside) if len(inside := inside - {"Constant", "Identity"}) == 1 else ""
    return layers


def sample_layers(
    model: OnnxModel, feeds: Mapping[str, Any], graph: Graph, paths: list[str], layers: Mapping[str, Layer]
) -> None:
    """Fills in what each layer takes and gives, from one run of the graph as written."""
    flow = Dataflow(model, feeds, keep_all=True)
    known = {value.name: at for at, value in enumerate(flow.values)}
    samples: dict[int, Sample | None] = {}

    def sample(value: int) -> Sample | None:
        if value not in samples:
            at = known.get(graph.values[value].name)
            samples[value] = _sample(flow.numbers(at)) if at is not None and is_numeric(flow.tensor(at)) else None
        return samples[value]

    data, first, last = set(graph.inputs.values()), dict[str, int](), dict[str, int]()
    for node, path in zip(graph.nodes, paths, strict=True):
        read = [value for value in graph.reads(node) if value in data]
        if read and node.outputs and node.outputs[0] != ABSENT and node.op not in ("Shape", "Size"):
            data.update(node.outputs)
            for above in enclosing_paths(path):
                first.setdefault(above, read[0])
                last[above] = node.outputs[0]
    for path in first:
        layers[path].takes, layers[path].gives = sample(first[path]), sample(last[path])


def _sample(array: Any) -> Sample:
    if not array.size or array.dtype.kind in "iubc":
        return Sample(array.shape)
    wide = array.astype(np.float32, copy=False).ravel()
    with np.errstate(all="ignore"):
        high, low, mean, norm = map(float, (wide.max(), wide.min(), wide.mean(), np.linalg.norm(wide)))
    return Sample(array.shape, (high, low, mean, norm) if math.isfinite(norm) else None)
