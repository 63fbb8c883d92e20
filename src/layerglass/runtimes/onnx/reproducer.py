"""A cut as an ONNX model and its inputs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_numeric
from layerglass.formats.onnx.file import OnnxFile
from layerglass.formats.onnx.schema import ELEMENT_TYPES, declare_tensor, pb
from layerglass.graph import ABSENT
from layerglass.runtimes.cut import Cut
from layerglass.runtimes.onnx.kernels import NodeKernel
from layerglass.runtimes.onnx.sessions import NodeRunner, as_proto, restore_tensors
from layerglass.runtimes.trace import StepError

_RUN = """def run_{side}():
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.{level}
    session = ort.InferenceSession(HERE / "{name}.onnx", options, {providers!r})
    return session.run(None, dict(np.load(HERE / "{name}_inputs.npz")))[0]
"""


def write(cut: Cut, runner: NodeRunner, folder: Path, name: str, side: str, optimized: bool) -> str:
    model, inputs = _model_and_inputs(cut, runner.file)
    (folder / f"{name}.onnx").write_bytes(model)
    np.savez(folder / f"{name}_inputs.npz", **inputs)  # type: ignore[arg-type]
    level = "ORT_ENABLE_ALL" if optimized else "ORT_DISABLE_ALL"
    return _RUN.format(side=side, name=name, level=level, providers=runner.providers)


def _model_and_inputs(cut: Cut, file: OnnxFile) -> tuple[bytes, dict[str, Array]]:
    flow = cut.flow
    model = pb.ModelProto(ir_version=max(file.proto.ir_version, 4), opset_import=file.proto.opset_import)
    graph = model.graph
    graph.name = "culprit"
    names = {ABSENT: ""}
    for value in (*cut.given, *(made for step in cut.steps for made in flow.outputs_of(step))):
        name = flow.values[value].name  # The turns of a loop repeat their names.
        names[value] = f"{name}_{value}" if name in names.values() or name in ("file", "allow_pickle") else name
    inputs = {}
    for value in cut.given:
        tensor = cut.tensor(value)
        if not is_numeric(tensor) or (flow.signal[value] and tensor.dtype.kind not in "biuf"):
            raise StepError(f"{names[value]} cannot be fed to ONNX Runtime from a NumPy file")
        if flow.signal[value]:
            inputs[names[value]] = tensor
            _declare(graph.input.add(name=names[value]), tensor)
        else:
            graph.initializer.append(as_proto(tensor, names[value]))
    for step in cut.steps:
        kernel, node = flow.trace.kernels[step], flow.steps[step]
        if not isinstance(kernel, NodeKernel) or kernel.captured:
            raise StepError(f"{node.name} depends on the graph around it")
        repeated = any(earlier.name == node.name for earlier in graph.node)
        proto = graph.node.add(op_type=node.op, domain=kernel.proto.domain, attribute=kernel.proto.attribute)
        proto.name = f"{node.name}_{step}" if repeated else node.name
        proto.input.extend(names[value] for value in node.inputs)
        proto.output.extend(names[value] for value in node.outputs)
        restore_tensors(file, proto)
    result = names[cut.target]
    if not cut.steps:
        graph.node.add(op_type="Identity", input=[result], output=[result := f"{result}_unchanged"])
    _declare(graph.output.add(name=result), cut.tensor(cut.target))
    return model.SerializeToString(), inputs


def _declare(described: Any, tensor: Array) -> None:
    declare_tensor(described, ELEMENT_TYPES[dtype_name(tensor.dtype)], tensor.shape)
