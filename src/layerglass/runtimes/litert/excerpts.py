"""Writes a model that holds one operator of another. Only the child process imports this."""

from __future__ import annotations

import mmap
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from layerglass.base.arrays import Array
from layerglass.runtimes.litert.operands import Operand

_TYPES = schema.TensorType
_ENUMS = {"padding": schema.Padding, "fused_activation_function": schema.ActivationFunctionType}
_ALIGNMENT = 64


class Excerpt(NamedTuple):
    inputs: dict[int, int]
    """For each operand that is fed, by its place: its tensor."""
    outputs: list[int]


def excerpt(
    model: Any, data: mmap.mmap, index: int, operands: Sequence[Operand], options: Mapping[str, Any], is_real: bool
) -> tuple[bytes, Excerpt]:
    writer, main = _Writer(model, data), model.Subgraphs(0)
    graph, ends = schema.SubGraphT(), Excerpt({}, [])
    graph.tensors = []

    def added(number: int, operand: Operand) -> int:
        if number < 0:
            return number
        tensor = schema.TensorT.InitFromObj(main.Tensors(number))
        tensor.name = tensor.shapeSignature = None
        steps = tensor.quantization
        has_grid = steps is not None and (steps.details is not None or (steps.scale is not None and len(steps.scale)))
        is_kept = operand.array is not None and operand.array.dtype != np.float32
        if is_real and not is_kept and (has_grid or tensor.type == _TYPES.FLOAT16):
            tensor.type, tensor.quantization = _TYPES.FLOAT32, None
        elif steps is not None and isinstance(blocks := steps.details, schema.BlockwiseQuantizationT):
            blocks.scales, blocks.zeroPoints = added(blocks.scales, Operand()), added(blocks.zeroPoints, Operand())
        if operand.array is None:
            tensor.buffer = writer.stored(tensor.buffer)
        else:
            tensor.shape, tensor.sparsity = list(operand.array.shape), None
            tensor.buffer = writer.buffer(operand.array) if operand.is_constant and not tensor.isVariable else 0
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    operator = schema.OperatorT.InitFromObj(main.Operators(index))
    operator.inputs = [added(number, operand) for number, operand in zip(operator.inputs, operands, strict=True)]
    operator.outputs = [added(number, Operand()) for number in operator.outputs]
    if operator.intermediates is not None:
        operator.intermediates = [added(number, Operand()) for number in operator.intermediates]
    for name, setting in options.items():
        setting = getattr(_ENUMS[name], setting) if name in _ENUMS else setting
        field = re.sub("_(.)", lambda found: found[1].upper(), name)
        setattr(operator.builtinOptions or operator.builtinOptions2, field, setting)
    if is_real and hasattr(operator.builtinOptions, "quantizedBiasType"):
        operator.builtinOptions.quantizedBiasType = _TYPES.FLOAT32
    ends.inputs.update((at, operator.inputs[at]) for at, operand in enumerate(operands) if not operand.is_constant)
    ends.outputs.extend(operator.outputs)
    graph.inputs, graph.outputs, graph.operators = list(ends.inputs.values()), ends.outputs, [operator]
    return writer.finished(graph), ends


class _Writer:
    def __init__(self, model: Any, data: mmap.mmap) -> None:
        self._model, self._data = model, data
        self._buffers: list[Array] = [np.zeros(0, np.uint8)]
        self._graphs: list[Any] = []
        self._codes: list[Any] = []

    def buffer(self, array: Array) -> int:
        self._buffers.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return len(self._buffers) - 1

    def stored(self, number: int) -> int:
        buffer = self._model.Buffers(number)
        if buffer.Offset() > 1:
            return self.buffer(np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset()))
        return self.buffer(buffer.DataAsNumpy()) if buffer.DataLength() else 0

    def _add(self, graph: Any) -> int:
        """With the graphs that its operators call, as loops and composite operators do."""
        self._graphs.append(graph)
        place = len(self._graphs) - 1
        for operator in graph.operators or ():
            self._codes.append(schema.OperatorCodeT.InitFromObj(self._model.OperatorCodes(operator.opcodeIndex)))
            operator.opcodeIndex = len(self._codes) - 1
            options = operator.builtinOptions or operator.builtinOptions2
            for field in (name for name in vars(options) if name.endswith("SubgraphIndex")) if options else ():
                called = schema.SubGraphT.InitFromObj(self._model.Subgraphs(getattr(options, field)))
                for tensor in called.tensors:
                    tensor.buffer = self.stored(tensor.buffer)
                setattr(options, field, self._add(called))
        return place

    def finished(self, main: Any) -> bytes:
        """The weights follow the FlatBuffer, as in a file over 2 GB. That way they are copied only once."""
        self._add(main)
        model = schema.ModelT()
        model.version, model.subgraphs, model.operatorCodes = 3, self._graphs, self._codes
        model.buffers = [schema.BufferT() for _ in self._buffers]
        for buffer, content in zip(model.buffers, self._buffers, strict=True):
            buffer.offset, buffer.size = int(content.size > 0), content.size
        builder = flatbuffers.Builder(1024)
        builder.Finish(model.Pack(builder), b"TFL3")
        head = builder.Output()
        parts: list[Any] = [head]
        written, end = schema.Model.GetRootAs(head), len(head)
        for number, content in enumerate(self._buffers):
            if content.size:
                parts += [bytes(gap := -end % _ALIGNMENT), content.data]
                table = written.Buffers(number)._tab
                at = table.Pos + table.Offset(6)  # The field `offset`.
                head[at : at + 8] = (end + gap).to_bytes(8, "little")
                end += gap + content.size
        return b"".join([*parts, bytes(_ALIGNMENT)])  # XNNPACK reads a little past the end of a tensor.
