"""ONNX's shape inference, then ONNX Runtime's. It runs in a `Worker`, so this file must not import layerglass."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import re
from pathlib import Path
from typing import Any

_NAME = re.compile(r"[A-Za-z_]\w*(?![\w(])")
_MOST_NODES = 20_000
"""Symbolic inference is Python, and would not finish a larger model in time."""

_Types = dict[str, tuple[int, tuple[int | str | None, ...] | None]]


def infer(serialized: bytes, propagate_data: bool, symbolic: bool) -> _Types:
    """The element type and the shape of each value. A size is a number, an expression in the inputs' sizes, or None."""
    import onnx

    model = onnx.ModelProto.FromString(serialized)
    named = {axis.dim_param for info in model.graph.input for axis in info.type.tensor_type.shape.dim}
    # Inference gives up on the whole model if one vendor's operator lacks its opset.
    for domain in {node.domain for node in model.graph.node} - {"", *(opset.domain for opset in model.opset_import)}:
        model.opset_import.add(domain=domain, version=1)
    types: _Types = {}
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        types = _types_in(onnx.shape_inference.infer_shapes(model, data_prop=propagate_data), named)
    lacking = {
        name for node in model.graph.node for name in node.output if None in (types.get(name, (0, None))[1] or [None])
    }
    if symbolic and lacking and len(model.graph.node) <= _MOST_NODES:
        types |= {name: found for name, found in _types_in(_symbolic(model), named).items() if found[1] is not None}
    return types


def _types_in(model: Any, named: set[str]) -> _Types:
    """Inference makes up a name for each size that it cannot work out, and only the `named` ones mean something."""

    def size_of(axis: Any) -> int | str | None:
        if axis.HasField("dim_value"):
            return axis.dim_value if axis.dim_value >= 0 else None
        text: str = axis.dim_param
        return text if text and (text in named or named.issuperset(_NAME.findall(text))) else None

    types = {}
    graphs = [model.graph]
    for graph in graphs:
        graphs += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
        for info in (*graph.value_info, *graph.output):
            tensor = info.type.tensor_type
            types[info.name] = (
                tensor.elem_type,
                tuple(map(size_of, tensor.shape.dim)) if tensor.HasField("shape") else None,
            )
    return types


def _symbolic(model: Any) -> Any:
    """The tool's own `infer_shapes` gives nothing if one operator is unknown, and then writes a file."""
    import onnx

    graph = model.graph
    given = {info.name for info in graph.input}
    for position, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:  # Only its shape is at hand.
            if tensor.name not in given:
                graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[position]
    inference = _tool().SymbolicShapeInference(2**31 - 1, auto_merge=True, guess_output_rank=False, verbose=0)
    inference._preprocess(model)
    with contextlib.suppress(Exception):  # It asserts much. What it found before that point holds.
        while inference.run_:
            inference._infer_impl()
        inference._update_output_from_vi()
    return inference.out_mp_


def _tool() -> Any:
    """Its package would import PyTorch."""
    package = importlib.util.find_spec("onnxruntime")
    assert package is not None and package.origin is not None
    spec = importlib.machinery.PathFinder.find_spec(
        "symbolic_shape_infer", [str(Path(package.origin).with_name("tools"))]
    )
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
