"""Models that run ONNX files several times over, each run fed from those before: an encoder, then a decoder."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnxruntime as ort

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.graph.operators import Op
from layerglass.runtimes.chaining import TraceChain
from layerglass.runtimes.model import Model
from layerglass.runtimes.onnx.model import OnnxModel, Session
from layerglass.runtimes.trace import Kind, RealForms, Trace

if TYPE_CHECKING:
    from layerglass.runtimes.cut import Cut
    from layerglass.runtimes.dataflow import Dataflow


class Tensor(NamedTuple):
    array: Array
    value: int | None = None
    """Its place in the trace. None if nothing is traced, or if it is a mask or a position that was made here."""


class Runner:
    """Runs the files as they are deployed."""

    def __init__(self, options: Callable[[], ort.SessionOptions] = ort.SessionOptions) -> None:
        self._options = options
        self._sessions: dict[OnnxModel, Session] = {}

    def input(self, name: str, array: Array) -> Tensor:
        return Tensor(array)

    def begin_call(self) -> None:
        """The next steps belong to another call of a decoder."""

    def moved(self, op: Op, move: Callable[..., Array], *tensors: Tensor) -> Tensor:
        """A step between two files."""
        return Tensor(move(*(tensor.array for tensor in tensors)))

    def call(self, part: OnnxModel, inputs: Mapping[str, Tensor], branch: str = "") -> dict[str, Tensor]:
        """Runs that take the same `branch` of a file read the same weights. Raises StepError."""
        typed = dict(inputs)
        for name, tensor in inputs.items():
            declared = part.graph.values[part.graph.inputs[name]].dtype
            if declared and tensor.array.dtype != (dtype := numpy_dtype(declared)):
                typed[name] = self.moved(Op.CAST, lambda x, dtype=dtype: x.astype(dtype), tensor)
        return self._run(part, typed, branch)

    def _run(self, part: OnnxModel, inputs: Mapping[str, Tensor], branch: str) -> dict[str, Tensor]:
        if part not in self._sessions:
            self._sessions[part] = part.session(self._options)
        results = self._sessions[part]({name: tensor.array for name, tensor in inputs.items()})
        return {name: Tensor(array) for name, array in results.items()}


class TracingRunner(Runner):
    """Runs them node by node, into one trace."""

    def __init__(self, keep_all: bool, names_files: bool) -> None:
        self._chain, self._keep_all, self._names_files = TraceChain(), keep_all, names_files
        self._skipped: dict[OnnxModel, list[tuple[str, int]]] = {}

    def input(self, name: str, array: Array) -> Tensor:
        return Tensor(array, self._chain.trace.add_input(name, array))

    def begin_call(self) -> None:
        self._chain.begin_call()

    def moved(self, op: Op, move: Callable[..., Array], *tensors: Tensor) -> Tensor:
        array, values = super().moved(op, move, *tensors).array, [x.value for x in tensors if x.value is not None]
        if len(values) < len(tensors):
            return Tensor(array)

        def kernel(inputs: Sequence[Any], exact: bool = False) -> list[Array]:
            return [move(*inputs)]

        trace, name = self._chain.trace, op.value.capitalize()
        (value,) = trace.record(
            f"{name} between runs", name, values, [array], kernel=kernel, kind=Kind.MOVE, canonical=op
        )
        return Tensor(array, value)

    def _run(self, part: OnnxModel, inputs: Mapping[str, Tensor], branch: str) -> dict[str, Tensor]:
        whole = self._chain.trace
        trace = part.trace({name: tensor.array for name, tensor in inputs.items()}, self._keep_all)
        self._skipped[part] = [entry for entry in self._skipped.get(part, trace.skipped) if entry in trace.skipped]
        if self._names_files:
            whole.files.append((len(whole.kinds), part.path.name))
        bound = {name: tensor.value for name, tensor in inputs.items() if tensor.value is not None}
        values = self._chain.append(trace, bound, f"{part.path} {branch}")
        return {name: Tensor(array, values[name]) for name, array in trace.outputs().items()}

    def finished(self, outputs: Mapping[str, Tensor]) -> Trace:
        """A branch counts as skipped only if no run took it."""
        trace = self._chain.trace
        trace.graph.outputs = {name: tensor.value for name, tensor in outputs.items() if tensor.value is not None}
        trace.skipped = [entry for entries in self._skipped.values() for entry in entries]
        return trace


class InParts(Model):
    """It has the abilities that each of its files has."""

    optimizer = OnnxModel.optimizer
    parts: dict[str, OnnxModel]
    """By their roles. "decoder" is always among them."""

    @abc.abstractmethod
    def outputs(self, runner: Runner, feeds: Mapping[str, Any]) -> dict[str, Tensor]:
        """Runs the files."""

    @abc.abstractmethod
    def with_parts(self, parts: dict[str, OnnxModel]) -> InParts:
        """The same model, with other files in these roles."""

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self.session()(feeds)

    def session(self, options: Callable[[], ort.SessionOptions] = ort.SessionOptions) -> Session:
        runner = Runner(options)
        return lambda feeds: {name: np.asarray(x.array) for name, x in self.outputs(runner, feeds).items()}

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        runner = TracingRunner(keep_all, names_files=len(self.parts) > 1)
        return runner.finished(self.outputs(runner, feeds))

    def optimized_forms(self) -> Iterator[InParts]:
        with contextlib.ExitStack() as stack:
            stages = [stack.enter_context(contextlib.closing(x.optimized_forms())) for x in self.parts.values()]
            for forms in zip(*stages, strict=True):
                yield self.with_parts(dict(zip(self.parts, forms, strict=True)))

    def find_fix(
        self, feeds: Mapping[str, Any], error_of: Callable[[Mapping[str, Any]], float], rounding: float | None
    ) -> dict[str, Any] | None:
        from layerglass.runtimes.onnx.passes import find_fix

        return find_fix(self.session, list(self.parts.values()), feeds, error_of, rounding)

    def real_forms(self, flow: Dataflow) -> RealForms:
        return self.parts["decoder"].real_forms(flow)

    def write_reproducer(self, cut: Cut, folder: Path, name: str, side: str, optimized: bool) -> str:
        return self.parts["decoder"].write_reproducer(cut, folder, name, side, optimized)
