"""A `.tflite` file as a model. It takes and gives real numbers, also where the file has quantized ones."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.hosting import Host
from layerglass.base.processes import ChildError
from layerglass.formats.tflite.reader import read
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.generated import table_limits
from layerglass.runtimes.inputs.processors import processor_folder
from layerglass.runtimes.litert.quantization import is_quantized, real_forms
from layerglass.runtimes.litert.tracer import Plan, Tracer
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.trace import RealForms, StepError, Trace

HOST = Host("LiteRT")
KERNELS = ("xnnpack", "builtin", "reference")
"""LiteRT's default comes first."""


class LiteRtModel(Model):
    operator_domain = "tflite"

    def __init__(self, path: Path, kernels: str | None = None) -> None:
        super().__init__(str(path))
        kernels = (kernels or KERNELS[0]).lower()
        if kernels not in KERNELS:
            raise LayerglassError(f"{path}: LiteRT has no provider {kernels!r}; choose one of {', '.join(KERNELS)}")
        self._graph = graph = read(path)
        self._engine = HOST.make("layerglass.runtimes.litert.engine:Engine", str(path.absolute()), kernels)
        try:
            inputs, outputs = self._engine.call("load")
        except ChildError as error:
            raise LayerglassError(f"{path}: LiteRT cannot load it: {_reason(error)}") from error
        self._inputs, self._outputs = _named(inputs, graph.inputs), _named(outputs, graph.outputs)
        self._plan = Plan(graph, self._engine, kernels)
        self.folder = processor_folder(path)
        if len(signatures := graph.metadata.get("signatures", "").split(", ")) > 1:
            self.notes.append(f"{path} has {len(signatures)} signatures, and only its first graph was run.")

    def input_specs(self) -> list[InputSpec]:
        limits = table_limits(self._graph, {"GATHER": (0, 1), "EMBEDDING_LOOKUP": (1, 0)}, ("CAST", "RESHAPE"))
        specs = []
        for name, index in self._inputs.items():
            value = self._graph.values[index]
            quantized = value.dtype if is_quantized(value) else None
            dtype = "float32" if quantized else value.dtype
            specs.append(InputSpec(name, dtype, value.shape, limit=limits.get(index), levels=quantized))
        return specs

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        has_state = any(node.op == "VAR_HANDLE" for node in self._graph.nodes)
        try:
            arrays = self._engine.call("run", self._levels(feeds), list(self._outputs.values()), has_state)
        except ChildError as error:
            raise StepError(_reason(error)) from error
        return {name: self._plan.numbers(at, x) for (name, at), x in zip(self._outputs.items(), arrays, strict=True)}

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        try:
            shapes = self._engine.call("record", self._levels(feeds), self._plan.computed, list(self._plan.reshaped))
            tracer = Tracer(self._plan, self._recorded(), shapes)
            return tracer.run({name: (index, feeds[name]) for name, index in self._inputs.items()}, self._outputs)
        except (ChildError, StepError) as error:
            raise LayerglassError(f"{self.label}: LiteRT cannot run it on these inputs: {_reason(error)}") from error

    def real_forms(self, flow: Dataflow) -> RealForms:
        return real_forms(flow, self._plan.values)

    def _levels(self, feeds: Mapping[str, Any]) -> dict[int, Array]:
        return {index: self._plan.levels(index, feeds[name]) for name, index in self._inputs.items()}

    def _recorded(self) -> Iterator[tuple[int, Array]]:
        while tensors := self._engine.call("recorded"):
            yield from tensors


def _named(signature: Mapping[str, int], tensors: Mapping[str, int]) -> dict[str, int]:
    """Converters shuffle the tensors, and only a signature's names, such as "args_1", tell the model's order."""
    if set(signature.values()) != set(tensors.values()):
        return dict(tensors)
    numbered = {name: int(found[1]) for name in signature if (found := re.fullmatch(r"[a-z]+_(\d{1,9})", name))}
    return {name: signature[name] for name in sorted(signature, key=lambda name: numbered.get(name, -1))}


def _reason(error: Exception) -> str:
    """Without the advice on TensorFlow's web site."""
    return one_line(re.sub(r"See instructions: \S+", "", str(error)))
