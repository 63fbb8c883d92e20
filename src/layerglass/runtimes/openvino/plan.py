"""What all traces of one IR share: the layers that are steps, and the constants."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.errors import LayerglassError
from layerglass.formats.openvino.layers import ENCODED
from layerglass.formats.openvino.reader import read, weights_of
from layerglass.formats.packing import unpacked
from layerglass.graph import ABSENT, Node, Value
from layerglass.runtimes.grids import weight_error
from layerglass.runtimes.openvino.excerpts import Constant, decoded
from layerglass.runtimes.openvino.quantization import Packed, Unpack, label_of, packed_weights
from layerglass.runtimes.trace import Quantization, StepError

_HELD_AS = {"int4": "int8", "uint4": "uint8"}
_FOUR_BIT_CODES = ("nf4", "float4_e2m1fn")


class Plan:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.graph = graph = read(path)
        self.weights = weights_of(path)
        self._layers = {node.outputs[0]: node for node in graph.nodes if node.op == "Const"}
        if self._layers and self.weights is None:
            raise LayerglassError(f"{path}: its weights are missing; put {path.with_suffix('.bin').name} beside it")
        self.packed = {packed.last.outputs[0]: packed for packed in packed_weights(graph)}
        self.variables = [str(node.attributes["variable_id"]) for node in graph.nodes if node.op == "ReadValue"]
        needed = {*graph.outputs.values(), *(node.inputs[0] for node in graph.nodes if node.op == "Assign")}
        self.steps: list[Node] = []
        for node in reversed(graph.nodes):
            if node.op == "Assign" or (node.op not in ("Parameter", "Const") and needed.intersection(node.outputs)):
                self.steps.append(node)
                needed.update(() if node.outputs[0] in self.packed else node.inputs)
        self.steps.reverse()
        self._unpacking: dict[int, tuple[Value, Unpack, Quantization]] = {}

    def constant(self, index: int) -> Value:
        """With a type that NumPy can hold."""
        value = self.graph.values[index]
        if value.dtype == "string":
            raise StepError(f"the constant {value.name} holds text, which cannot be fed to single layers")
        if value.dtype in ENCODED:
            dtype = "uint8" if "uint" in (value.dtype or "") else "float32"
            constant = Constant(value.dtype or "", value.shape, self._bytes(index).tobytes())  # type: ignore[arg-type]
            return dataclasses.replace(
                value, dtype=dtype, load=functools.cache(lambda: decoded(constant).astype(dtype))
            )
        return dataclasses.replace(value, dtype=_HELD_AS.get(value.dtype or "", value.dtype))

    def unpacking(self, made: int) -> tuple[Value, Unpack, Quantization]:
        """For a packed weight: its levels in the weight's own shape, the kernel for them, and their rounding."""
        if made not in self._unpacking:
            self._unpacking[made] = self._unpacked(self.packed[made], self.graph.values[made].shape)
        return self._unpacking[made]

    def _unpacked(self, packed: Packed, shape: Any) -> tuple[Value, Unpack, Quantization]:
        stored, held, codebook = self.graph.values[packed.levels], self.constant(packed.levels), None
        load: Any = held.load
        if stored.dtype in _FOUR_BIT_CODES:
            every = np.arange(16, dtype=np.uint8)
            codebook = decoded(Constant(stored.dtype or "", (16,), (every[::2] | every[1::2] << 4).tobytes()))
            load = functools.partial(unpacked, self._bytes(packed.levels), 4, False, shape)
        elif "float8" in (stored.dtype or ""):
            codebook = np.arange(256, dtype=np.uint8).view(numpy_dtype(stored.dtype or "")).astype(np.float32)
            codebook = np.nan_to_num(codebook, posinf=0, neginf=0)
            load = functools.partial(self._bytes, packed.levels)
        elif packed.codebook != ABSENT:
            codebook = self._numbers(packed.codebook).reshape(-1)
        kernel = Unpack(stored.shape, self._numbers(packed.scale), self._numbers(packed.zero_point), codebook)  # type: ignore[arg-type]
        levels = load()
        centre = kernel.zero_point if codebook is None else np.array(len(codebook) / 2)
        rounding = Quantization(label_of(stored), {levels.size: weight_error(levels, centre)})
        return Value(stored.name, levels.dtype.name, shape, True, lambda: load().reshape(shape)), kernel, rounding

    def _numbers(self, index: int) -> Array:
        load = self.constant(index).load if index != ABSENT else None
        return np.asarray(load() if load else 0, np.float32)

    def _bytes(self, index: int) -> Array:
        start, size = (self._layers[index].attributes[key] for key in ("offset", "size"))
        assert self.weights is not None
        return self.weights[start : start + size]
