"""Turns a TFLite model into a Graph. Its first subgraph is the main graph, and the others are functions."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from mmap import mmap
from pathlib import Path
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.errors import LayerglassError
from layerglass.formats.assembly import link_calls, sort_nodes, unique_name
from layerglass.formats.contents import damaged, map_file
from layerglass.formats.packing import unpacked
from layerglass.formats.tflite.names import name_modules
from layerglass.formats.tflite.options import dtype_of, names_in, options_of
from layerglass.graph import ABSENT, Graph, Node, Value
from layerglass.graph.scopes import find_scopes

_BUILTIN_CODE_SLOT = 10
_BLOCKWISE = 2
_BLOCKWISE_SLOTS = {"scale_tensor": 4, "zero_point_tensor": 6, "block_size": 8}
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}


def read(path: Path) -> Graph:
    data = map_file(path)
    if data[4:8] != b"TFL3":
        raise damaged(path, "a TFLite model", "it does not start as one")
    try:
        graphs = _ModelReader(data).read()
    except _Malformed as error:
        raise damaged(path, "a TFLite model", error) from error
    except (struct.error, TypeError, ValueError, IndexError) as error:  # FlatBuffers checks no offset before using it.
        raise damaged(path, "a TFLite model", "it points outside itself") from error
    main = graphs[0]
    for graph in graphs[1:]:
        graph.name = unique_name(graph.name or "subgraph", main.functions)
        main.functions[graph.name] = graph
    for graph in graphs:
        sort_nodes(graph, path)
        name_modules(graph)
        find_scopes(graph)

    def callees(node: Node) -> Iterator[tuple[str, str]]:
        for name, index in node.attributes.items():
            if name.endswith(("subgraph", "subgraph_index")) and isinstance(index, int) and 0 < index < len(graphs):
                yield name.removesuffix("_index").removesuffix("_subgraph"), graphs[index].name

    link_calls(main, callees, path)
    return main


class _Malformed(Exception):
    pass


class _ModelReader:
    def __init__(self, data: mmap) -> None:
        self._data, self._size = data, len(data)
        self._allowance = 4 * len(data)
        self._model = tflite.Model.GetRootAs(data)
        self._earlier_weights: dict[tuple[Any, ...], Value] = {}

    def read(self) -> list[Graph]:
        model = self._model
        stored = [self._bytes(model.Buffers(index)) for index in self._indices(model.BuffersLength())]
        codes = [self._code(model.OperatorCodes(index)) for index in self._indices(model.OperatorCodesLength())]
        graphs = [
            self._graph(model.Subgraphs(index), codes, stored) for index in self._indices(model.SubgraphsLength())
        ]
        if not graphs:
            raise _Malformed("it has no graph")
        signatures = [model.SignatureDefs(index).SignatureKey() for index in self._indices(model.SignatureDefsLength())]
        facts = {"producer": self._text(model.Description()), "signatures": ", ".join(map(self._text, signatures))}
        graphs[0].metadata = {key: fact for key, fact in facts.items() if fact}
        return graphs

    def _indices(self, length: int) -> range:
        """Tables can share a vector or claim any length, so the work is bounded by the size of the file."""
        self._allowance -= length
        if self._allowance < 0:
            raise _Malformed("it lists more than it can hold")
        return range(length)

    def _numbers(self, vector: Any) -> tuple[Any, ...]:
        if isinstance(vector, int):  # The generated code gives 0 for a vector that is left out.
            return ()
        self._indices(len(vector))
        return tuple(vector.tolist())

    def _text(self, stored: bytes | None) -> str:
        self._indices(len(stored or b"") // 8)
        return (stored or b"").decode(errors="replace")

    def _bytes(self, buffer: Any) -> Array | None:
        if buffer.Offset() > 1:  # Models over 2 GB keep their data after the FlatBuffer.
            if buffer.Offset() + buffer.Size() > self._size:
                raise _Malformed("its weights end too early")
            return np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset())
        # Making the view checks that the data is all there, without touching it.
        return buffer.DataAsNumpy() if buffer.DataLength() else None

    def _code(self, code: Any) -> tuple[str, str]:
        """An operator's name and domain."""
        # The larger of the old field and the new counts. The package's own accessor overlooks a lone new one.
        number = max(code.DeprecatedBuiltinCode(), code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, Int32Flags))
        if number == tflite.BuiltinOperator.CUSTOM:
            return self._text(code.CustomCode()) or "CUSTOM", "custom"
        return names_in(tflite.BuiltinOperator).get(number, f"BUILTIN_{number}"), ""

    def _graph(self, subgraph: Any, codes: list[tuple[str, str]], stored: list[Array | None]) -> Graph:
        graph = Graph(self._text(subgraph.Name()))
        weights = {}
        for tensor in map(subgraph.Tensors, self._indices(subgraph.TensorsLength())):
            value = self._value(tensor)
            if tensor.Buffer() < len(stored) and (data := stored[tensor.Buffer()]) is not None:
                value.constant = True
                if value.dtype not in (None, "string", "resource", "variant") and tensor.Sparsity() is None:
                    value.load = functools.partial(_array, data, value)
                # Each signature of a model has its own tensors for the same weights.
                key = (tensor.Buffer(), value.dtype, value.shape)
                value = weights[key] = self._earlier_weights.get(key, value)
            elif tensor.IsVariable():
                value.constant = value.auxiliary = True
            graph.values.append(value)
        self._earlier_weights |= weights
        for operator in map(subgraph.Operators, self._indices(subgraph.OperatorsLength())):
            if operator.OpcodeIndex() >= len(codes):
                raise _Malformed("an operator has no code")
            op, domain = codes[operator.OpcodeIndex()]
            inputs, outputs = (self._tensors(v, graph) for v in (operator.InputsAsNumpy(), operator.OutputsAsNumpy()))
            # Operators have no names. The converter names a result after all the operators that it fused.
            name = graph.values[outputs[0]].name.partition(";")[0] if outputs and outputs[0] != ABSENT else ""
            graph.nodes.append(Node(name, op, inputs, outputs, domain=domain, attributes=options_of(operator)))
        for ends, vector in ((graph.inputs, subgraph.InputsAsNumpy()), (graph.outputs, subgraph.OutputsAsNumpy())):
            for index in self._tensors(vector, graph):
                if index != ABSENT:
                    ends[unique_name(graph.values[index].name or f"tensor {index}", ends)] = index
        return graph

    def _tensors(self, vector: Any, graph: Graph) -> tuple[int, ...]:
        indices = self._numbers(vector)
        if not all(ABSENT <= index < len(graph.values) for index in indices):
            raise _Malformed("it refers to a tensor that it does not have")
        return indices

    def _value(self, tensor: Any) -> Value:
        sizes = self._numbers(tensor.ShapeSignatureAsNumpy()) or self._numbers(tensor.ShapeAsNumpy())
        shape = tuple(size if size >= 0 else None for size in sizes)
        value = Value(self._text(tensor.Name()), dtype_of(tensor.Type()), shape)
        steps = tensor.Quantization()
        if steps is not None and (scales := self._numbers(steps.ScaleAsNumpy())):
            zeros = self._numbers(steps.ZeroPointAsNumpy()) or (0,)
            if len(scales) == 1:
                value.quantization = {"scale": scales[0], "zero_point": zeros[0]}
            else:
                value.quantization = {"scale": scales, "zero_point": zeros, "axis": steps.QuantizedDimension()}
        elif steps is not None and steps.DetailsType() == _BLOCKWISE and (details := steps.Details()) is not None:
            value.quantization = {name: details.GetSlot(at, 0, Int32Flags) for name, at in _BLOCKWISE_SLOTS.items()}
        return value


def _array(data: Array, value: Value) -> Array:
    shape: Any = value.shape
    try:
        if bits := _PACKED_BITS.get(value.dtype or ""):
            return unpacked(data, bits, value.dtype != "uint4", shape)
        return data.view(numpy_dtype(value.dtype or "uint8")).reshape(shape)
    except (ValueError, TypeError) as error:
        raise LayerglassError(f"the data of the tensor {value.name} does not fit its shape; export it again") from error
