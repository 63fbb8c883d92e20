"""A MindSpore cell as a model that `diff` can run."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import mindspore as ms
import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float, numpy_dtype
from layerglass.base.errors import LayerglassError
from layerglass.runtimes.abilities import Parameter, StepRecorder
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.nesting import non_tensors, rebuilt
from layerglass.runtimes.mindspore.backward import add_backward, gradients
from layerglass.runtimes.mindspore.calls import reason
from layerglass.runtimes.mindspore.interception import is_compiled, is_graph_mode, pynative_mode, uncompiled
from layerglass.runtimes.mindspore.tensors import (
    learns,
    mapped,
    named_tensors,
    prepare,
    stored_tensors,
    to_array,
    to_tensor,
)
from layerglass.runtimes.mindspore.tracer import Tracer
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.trace import GRADIENT, StepError, Trace


class MindSporeModel(Model):
    operator_domain = "mindspore"

    def __init__(self, cell: Any) -> None:
        super().__init__(type(cell).__name__)
        prepare()
        self.cell = cell
        self._signature = list(inspect.signature(cell.construct).parameters.values())
        self.takes_other_settings = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self._signature)
        self.takes_other_tensors = self.takes_other_settings
        self._seeds: Mapping[str, Array] | None = None

    @property
    def compiled_modules(self) -> list[str]:
        return [""] if is_graph_mode() else [path for path, cell in self.cell.cells_and_names() if is_compiled(cell)]

    def input_specs(self) -> list[InputSpec]:
        named = [p for p in self._signature if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return [InputSpec(p.name, required=p.default is p.empty) for p in named]

    def parameters(self) -> dict[str, Parameter]:
        stored = stored_tensors(self.cell)
        return {name: Parameter(functools.partial(to_array, x), learns(x)) for name, x in stored.items()}

    def with_backward(self, seeds: Mapping[str, Array]) -> MindSporeModel:
        model = copy.copy(self)
        model._seeds = seeds
        return model

    def step_recorder(self, operators: bool, modules: Sequence[str]) -> StepRecorder:
        from layerglass.runtimes.mindspore.capture import CellRecorder

        return CellRecorder(self.cell, operators, modules)

    def run_captured(self, feeds: Mapping[str, Any], backward: bool, capture: Callable[[Any], Any]) -> None:
        arguments, generator = self._as_arguments(feeds)[0], np.random.default_rng(0)

        def total() -> Any:
            ends = [x for x in named_tensors(self._forward(arguments)).values() if x.is_floating_point()]
            return sum((x * to_tensor(np.asarray(generator.standard_normal(x.shape, np.float32)))).sum() for x in ends)

        with self._preserved(), capture(self.cell):
            ms.grad(total, None, self.cell.trainable_params())() if backward else self._forward(arguments)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        arguments, inputs = self._as_arguments(feeds)
        try:
            with self._preserved():
                outputs = {name: to_array(x).copy() for name, x in named_tensors(self._forward(arguments)).items()}
            with self._preserved():
                return outputs | (self._gradients(arguments, inputs, outputs) if self._seeds is not None else {})
        except Exception as error:
            raise StepError(f"{type(error).__name__}: {reason(error)}") from error

    def run_uncompiled(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with uncompiled():
            return self.run(feeds)

    def _gradients(self, arguments: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Array]) -> dict[str, Array]:
        floats = {name: x for name, x in inputs.items() if x.is_floating_point()}
        weights = {name: x for name, x in stored_tensors(self.cell).items() if learns(x)}
        seeds = {name: to_tensor(np.asarray(seed, outputs[name].dtype)) for name, seed in (self._seeds or {}).items()}

        # Graph mode would compile our own code too, and cannot. So only the cell is compiled.
        call = _jitted(self.cell) if is_graph_mode() else self.cell

        def forward(*tensors: Any) -> list[Any]:
            varied = dict(zip(map(id, floats.values()), tensors, strict=True))
            results = named_tensors(self._forward(mapped(arguments, ms.Tensor, lambda x: varied.get(id(x), x)), call))
            return [results[name] for name in seeds]

        with pynative_mode():
            found = gradients(forward, list(floats.values()), list(weights.values()), list(seeds.values()))
        return {GRADIENT + name: to_array(x).copy() for name, x in zip((*floats, *weights), found, strict=True)}

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        return self.trace_with(feeds, keep_all, {})

    def trace_with(self, feeds: Mapping[str, Any], keep_all: bool, replaced: Mapping[int, Array]) -> Trace:
        """A golden's steps must all run again, and a backward pass needs that too. A suspect shows more without."""
        backward = self._seeds is not None
        whole = {path for path, cell in self.cell.cells_and_names() if backward and cell.has_bprop}
        tracer = self._traced(feeds, keep_all or backward, replaced, whole)
        while tracer.unseen - whole and (backward or not keep_all):
            whole |= tracer.unseen
            tracer = self._traced(feeds, keep_all or backward, replaced, whole)
        if self._seeds is not None:
            if lacking := self._seeds.keys() - tracer.trace.graph.outputs.keys():
                raise LayerglassError(f"{self.label}: it has no output {min(lacking)!r} to seed; leave out --backward")
            try:
                with self._preserved(), uncompiled():
                    add_backward(Dataflow(self, feeds, True, tracer.trace), self._seeds, tracer)
            except StepError as error:
                raise LayerglassError(f"{self.label}: its backward pass cannot be traced: {error}") from error
        return tracer.trace

    def _traced(
        self, feeds: Mapping[str, Any], keep_all: bool, replaced: Mapping[int, Array], whole: set[str]
    ) -> Tracer:
        arguments, inputs = self._as_arguments(feeds)
        tracer = Tracer(self.cell, keep_all, replaced, whole, backward=self._seeds is not None)
        try:
            with self._preserved(), uncompiled():
                result = tracer.run(inputs, lambda: self._forward(arguments))
        except (LayerglassError, MemoryError):
            raise
        except Exception as error:
            raise LayerglassError(
                f"{self.label}: it does not run on these inputs ({type(error).__name__}: {reason(error)}); check them"
            ) from error
        if not tracer.trace.graph.outputs:
            raise LayerglassError(f"{self.label}: it returns no tensor, but {type(result).__name__}; wrap it")
        for name, other in non_tensors("", result):
            tracer.trace.skipped.append((f"the output {name}, which is a Python {type(other).__name__}", 0))
        tracer.trace.graph.name = type(self.cell).__name__
        return tracer

    def _as_arguments(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments, and the tensors in them by name. Floats get the dtype of the weights."""
        floats = (str(x.dtype).lower() for x in self.cell.get_parameters() if x.is_floating_point())
        dtype, inputs = numpy_dtype(next(floats, "float32")), {}

        def as_input(name: str, array: Array) -> Any:
            if array.dtype.kind in "OUS":
                raise LayerglassError(f"{self.label}: its input {name!r} is text; convert it")
            inputs[name] = to_tensor(array.astype(dtype) if is_float(dtype_name(array.dtype)) else array)
            return inputs[name]

        return {name: rebuilt(name, feed, as_input) for name, feed in feeds.items()}, inputs

    def _forward(self, arguments: Mapping[str, Any], call: Callable[..., Any] | None = None) -> Any:
        keywords, args = dict(arguments), []
        for parameter in self._signature:
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += [keywords.pop(name) for name in list(keywords) if all(name != p.name for p in self._signature)]
            elif parameter.kind > parameter.VAR_POSITIONAL or parameter.name not in keywords:
                break
            else:
                args.append(keywords.pop(parameter.name))
        return (self.cell if call is None else call)(*args, **keywords)

    @contextlib.contextmanager
    def _preserved(self) -> Iterator[None]:
        """Puts back what a run changes: running statistics, caches and counters."""
        stored = [x for x in stored_tensors(self.cell).values() if not learns(x)]
        before = [to_array(tensor).copy() for tensor in stored]
        try:
            yield
        finally:
            for tensor, array in zip(stored, before, strict=True):
                if to_array(tensor).tobytes() != array.tobytes():
                    (tensor.set_data if isinstance(tensor, ms.Parameter) else tensor.assign_value)(to_tensor(array))


def _jitted(cell: Any) -> Any:
    def call(*args: Any, **keywords: Any) -> Any:
        return cell(*args, **keywords)

    return ms.jit(call)
