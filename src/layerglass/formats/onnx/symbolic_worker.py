"""ONNX Runtime's symbolic shape inference. It runs in a `Worker`, so this file must not import layerglass."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import re
from pathlib import Path
from typing import Any

_NAME = re.compile(r"[A-Za-z_]\w*(?![\w(])")


def infer(serialized: bytes) -> dict[str, tuple[int | str | None, ...]]:
    """By the names of the values. A size is a number, an expression in the inputs' named sizes, or None."""
    import onnx

    model = onnx.ModelProto.FromString(serialized)
    graph = model.graph
    named = {axis.dim_param for info in graph.input for axis in info.type.tensor_type.shape.dim}
    given = {info.name for info in graph.input}
    for position, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:  # Only its shape is at hand.
            if tensor.name not in given:
                graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[position]

    def size_of(axis: Any) -> int | str | None:
        if axis.HasField("dim_value"):
            return axis.dim_value if axis.dim_value >= 0 else None
        text: str = axis.dim_param
        return text if text and (text in named or named.issuperset(_NAME.findall(text))) else None

    shapes = {}
    graphs = [_inferred(model).graph]
    for part in graphs:
        graphs += [attribute.g for node in part.node for attribute in node.attribute if attribute.HasField("g")]
        for info in (*part.value_info, *part.output):
            if info.type.tensor_type.HasField("shape"):
                shapes[info.name] = tuple(map(size_of, info.type.tensor_type.shape.dim))
    return shapes


def _inferred(model: Any) -> Any:
    """The tool's own `infer_shapes` gives nothing if one operator is unknown, and then writes a file."""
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
