"""ONNX Runtime sessions: for a whole model, and for one node at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from layerglass.base.arrays import numpy_dtype
from layerglass.base.errors import LayerglassError, one_line
from layerglass.formats.onnx.file import OnnxFile
from layerglass.formats.onnx.schema import DTYPES, pb
from layerglass.runtimes.onnx.containers import TensorList, element_code
from layerglass.runtimes.onnx.providers import check_started, needs_shapes, not_started
from layerglass.runtimes.trace import StepError

_FATAL_ONLY = 4  # Every failure also comes as an exception, which is reported in one line.
_WORTH_THREADS = ("MatMul", "Gemm", "Conv", "Attention", "Einsum", "LSTM", "GRU")


def new_session(model: str | bytes, options: ort.SessionOptions, providers: list[str]) -> ort.InferenceSession:
    options.log_severity_level = _FATAL_ONLY
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = ort.InferenceSession(model, options, providers, enable_fallback=0)
    except Exception as error:
        if "ExecutionProviderFactory" in str(error) or "Failed to load library" in str(error):
            raise not_started(providers[0]) from error
        raise
    check_started(session, providers[0])
    return session


class NodeRunner:
    """Runs single nodes. Nodes with equal attributes share a session, and weights are fed, not copied into it."""

    def __init__(self, file: OnnxFile, providers: list[str]) -> None:
        self.file = file
        self.providers = providers
        self._needs_shapes = needs_shapes(providers[0])
        self._sessions: dict[tuple[Any, ...], tuple[ort.InferenceSession, dict[int, str]]] = {}

    def run(self, node: pb.NodeProto, signature: bytes, inputs: Sequence[Any], captured: Sequence[str]) -> list[Any]:
        """`inputs` holds the node's own, then the values that its subgraphs know by the names in `captured`."""
        names = [*(f"in:{index}" for index in range(len(inputs) - len(captured))), *captured]
        feeds, packed, types = {}, {}, []
        # ONNX Runtime ignores this setting unless the weights are stored in the model.
        stores_weights = any(attribute.name == "accuracy_level" and attribute.i > 1 for attribute in node.attribute)
        for name, tensor in zip(names, inputs, strict=True):
            is_stored = stores_weights and name != names[0]
            if isinstance(tensor, np.ndarray) and (is_stored or not _is_native(tensor.dtype)):
                packed[name] = tensor  # ONNX Runtime takes 4-bit and 8-bit floats only from a model.
                types.append(hash((tensor.shape, tensor.tobytes())))
            elif tensor is None:
                types.append(0)
            else:
                feeds[name] = tensor
                types.append(-tensor.dtype_code if isinstance(tensor, TensorList) else element_code(tensor))
        shapes = (getattr(tensor, "shape", None) for tensor in feeds.values()) if self._needs_shapes else ()
        key = (signature, *types, *shapes)
        try:
            session, widened = self._sessions.get(key) or self._session(node, names[: len(node.input)], feeds, packed)
            if not packed:
                self._sessions[key] = session, widened
            results = session.run(None, feeds)
        except LayerglassError:
            raise
        except Exception as error:
            raise StepError(one_line(error)) from error
        for index, result in enumerate(results):
            if index in widened:
                results[index] = result.astype(numpy_dtype(widened[index]))
            elif isinstance(result, list) and (code := _element_type(session.get_outputs()[index].type)):
                results[index] = sequence = TensorList(result)
                sequence.dtype_code = code
        made = iter(results)
        return [next(made) if name else None for name in node.output]

    def _session(
        self, original: pb.NodeProto, names: list[str], feeds: dict[str, Any], packed: dict[str, Any]
    ) -> tuple[ort.InferenceSession, dict[int, str]]:
        """With the real dtypes of the results that it gives as floats, since NumPy cannot take them."""
        model = pb.ModelProto(ir_version=max(self.file.proto.ir_version, 4))
        model.opset_import.extend(self.file.proto.opset_import)
        graph = model.graph
        graph.name = "step"
        node = graph.node.add(op_type=original.op_type, domain=original.domain, attribute=original.attribute)
        node.input.extend(name if name in feeds or name in packed else "" for name in names)
        node.output.extend(f"out:{index}" if name else "" for index, name in enumerate(original.output))
        restore_tensors(self.file, node)
        for name, tensor in feeds.items():
            kind = graph.input.add(name=name).type
            if isinstance(tensor, TensorList):
                kind.sequence_type.elem_type.tensor_type.elem_type = tensor.dtype_code
            else:
                kind.tensor_type.elem_type = element_code(tensor)
                if self._needs_shapes:
                    kind.tensor_type.shape.SetInParent()  # A scalar has a shape too.
                    for size in tensor.shape:
                        kind.tensor_type.shape.dim.add(dim_value=size)
        graph.initializer.extend(as_proto(tensor, name) for name, tensor in packed.items())
        graph.output.extend(pb.ValueInfoProto(name=name) for name in node.output if name)
        session = self._unoptimized(model)
        codes = {index: _element_type(output.type) for index, output in enumerate(session.get_outputs())}
        widened = {index: DTYPES[code] for index, code in codes.items() if code > pb.TensorProto.BFLOAT16}
        if widened:
            graph.initializer.add(name="one", data_type=pb.TensorProto.FLOAT, float_data=[1])
            for output in (graph.output[index] for index in widened):
                graph.node.add(op_type="DequantizeLinear", input=[output.name, "one"], output=[f"wide {output.name}"])
                output.name = f"wide {output.name}"
            session = self._unoptimized(model)
        return session, widened

    def _unoptimized(self, model: pb.ModelProto) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not any(word in model.graph.node[0].op_type for word in _WORTH_THREADS):
            options.intra_op_num_threads = 1  # Each session would start a pool of its own.
        return new_session(model.SerializeToString(), options, self.providers)


def _is_native(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufO" and dtype.type.__module__ == "numpy"


def _element_type(described: str) -> int:
    """Of "tensor(float)" or "seq(tensor(float))". It is 0 for maps."""
    name = described.removeprefix("seq(").removeprefix("tensor(").rstrip(")").upper()
    return dict(pb.TensorProto.DataType.items()).get(name, 0)


def restore_tensors(file: OnnxFile, node: pb.NodeProto) -> None:
    """Large tensors were left in the file, where a session made from bytes cannot find them."""
    for attribute in node.attribute:
        for tensor in (attribute.t, *attribute.g.initializer):
            if tensor.data_location == pb.TensorProto.EXTERNAL:
                tensor.CopyFrom(as_proto(file.array(tensor), tensor.name))
        for inner in attribute.g.node:
            restore_tensors(file, inner)


def as_proto(tensor: Any, name: str) -> pb.TensorProto:
    from onnx import numpy_helper

    return numpy_helper.from_array(tensor, name)
