"""A JAX program as a model that `diff` can run."""

from __future__ import annotations

import contextlib
import copy
import functools
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError, described
from layerglass.graph import Graph, Node
from layerglass.runtimes.abilities import Parameter
from layerglass.runtimes.defaults import CALLED
from layerglass.runtimes.jax.arrays import is_real, to_array
from layerglass.runtimes.jax.interpreter import Interpreter
from layerglass.runtimes.jax.places import Place, Places
from layerglass.runtimes.jax.programs import Program
from layerglass.runtimes.jax.recorder import Recorder
from layerglass.runtimes.jax.staging import Staged, arrays_in, named_results, stage, stage_backward, with_arrays
from layerglass.runtimes.jax.weights import Weight, Weights, as_jax_sees
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.trace import GRADIENT, StepError, Trace


@dataclass
class _Prepared:
    """The program staged for one set of inputs. A comparison traces and runs it several times."""

    feeds: Mapping[str, Any]
    arguments: dict[str, Any]
    forward: Staged
    backward: dict[tuple[str, ...], Staged] = field(default_factory=dict)


class JaxModel(Model):
    operator_domain = "jax"

    def __init__(self, program: Program) -> None:
        super().__init__(program.label)
        self._program = program
        self.takes_other_settings = self.takes_other_tensors = program.takes_others
        self.compiled_modules = [""] if program.is_jitted or isinstance(program.thing, jax.stages.Wrapped) else []
        self._weights = Weights(program.thing)
        self._seeds: Mapping[str, Array] | None = None
        self._latest: list[_Prepared] = []
        self._read: dict[str, Weight] = {}

    def input_specs(self) -> list[InputSpec]:
        return self._program.input_specs()

    def parameters(self) -> dict[str, Parameter]:
        """A function may hold arrays that it does not use, so after a trace these are the ones that it read."""
        weights = self._read.values() or self._weights.named
        return {weight.name: Parameter(functools.partial(as_jax_sees, weight), weight.learns) for weight in weights}

    def with_backward(self, seeds: Mapping[str, Array]) -> JaxModel:
        model = copy.copy(self)
        model._seeds = seeds
        return model

    def watching(self, on_call: Callable[[Mapping[str, Any]], None]) -> contextlib.AbstractContextManager[None]:
        return self._program.watching(on_call)

    def locate_error(self, error: BaseException) -> tuple[str | None, str | None]:
        places = Places()
        frames = traceback.extract_tb(error.__traceback__)
        return None, next((f"{f.filename}:{f.lineno}" for f in reversed(frames) if places.is_users(f.filename)), None)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        try:
            prepared = self._prepared(feeds)
            staged, arrays = self._staged(prepared)
            if self._seeds is None and (staged.decisions or not self._program.is_jitted):
                # Copies, since a jitted function may take its arguments' memory over.
                given = with_arrays(prepared.arguments, {name: jax.numpy.array(x) for name, x in arrays.items()})
                results = named_results(self._program.call(given))
            else:
                found = staged.run_jitted([weight.array for weight in staged.weights], list(arrays.values()))
                results = dict(zip(staged.outputs, found, strict=False))
            return {name: to_array(result) for name, result in results.items()}
        except Exception as error:
            raise StepError(described(error)) from error

    def run_uncompiled(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with jax.disable_jit():
            return self.run(feeds)

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        return self.trace_with(feeds, keep_all, {})

    def trace_with(self, feeds: Mapping[str, Any], keep_all: bool, replaced: Mapping[int, Array]) -> Trace:
        prepared = self._prepared(feeds)
        staged, arrays = self._staged(prepared)
        recorder = Recorder(keep_all, replaced, waits=self._seeds is not None)
        interpreter, trace = Interpreter(recorder, self._weights), recorder.trace
        inputs = [recorder.add_input(name, array) for name, array in arrays.items()]
        count = len(prepared.forward.outputs)
        try:
            results = interpreter.call(staged.closed, [*map(interpreter.weight, staged.weights), *inputs], Place())
            outputs = list(zip(staged.outputs, results, strict=False))
            for term, seen in zip(results[len(outputs) :], staged.decisions, strict=True):
                if not np.allclose(
                    recorder.decide(term), seen, rtol=1e-2 * is_real(seen.dtype), atol=0, equal_nan=True
                ):
                    raise StepError("its Python code would take another branch")
            recorder.add_outputs(dict(outputs[:count]))
            if self._seeds is not None:
                trace.backward_from = len(trace.kinds)
                recorder.add_outputs(dict(outputs[count:]))
        except StepError as error:
            raise LayerglassError(
                f"{self.label}: it cannot run step by step ({error}); wrap a part that can"
            ) from error
        trace.skipped += [(f"the output {name}, which is not an array", 0) for name in staged.others]
        trace.graph.name = self._program.label
        _drop_root_scope(trace.graph)
        trace.scopes_are_calls = any(_is_layer(node) and node.scope for node in trace.graph.nodes)
        self._read.update({weight.name: weight for weight in interpreter.weights_read})
        return trace

    def _prepared(self, feeds: Mapping[str, Any]) -> _Prepared:
        if not self._latest or not _are_same(self._latest[0].feeds, feeds):
            arrays = {name: self._narrowed(name, array) for name, array in arrays_in(feeds).items()}
            arguments, forward = self._first_that_stages(feeds, arrays)
            if not forward.outputs:
                raise LayerglassError(f"{self.label}: it returns no array; wrap it")
            self._latest[:] = [_Prepared(dict(feeds), arguments, forward)]
        return self._latest[0]

    def _first_that_stages(self, feeds: Mapping[str, Any], arrays: dict[str, Array]) -> tuple[dict[str, Any], Staged]:
        """Images for another framework have their channels first, and Flax and Keras take them last."""
        try:
            return (arguments := with_arrays(feeds, arrays)), stage(self._program, arguments, self._weights)
        except Exception as error:
            images = {
                name: np.moveaxis(x, 1, -1).copy() for name, x in arrays.items() if x.ndim > 3 and is_real(x.dtype)
            }
            with contextlib.suppress(Exception):
                if images:
                    staged = stage(self._program, arguments := with_arrays(feeds, arrays | images), self._weights)
                    note = (
                        f"{self.label} does not run on {', '.join(images)} as given, so the channels were moved last."
                    )
                    self.notes += [note] * (note not in self.notes)
                    return arguments, staged
            changes_state = type(error).__name__ in ("TraceContextError", "JaxTransformError", "UnexpectedTracerError")
            remedy = "it changes a model, so pass that model itself" if changes_state else "check the inputs"
            raise LayerglassError(
                f"{self.label}: it does not run in JAX on these inputs ({described(error)}); {remedy}"
            ) from error

    def _narrowed(self, name: str, array: Array) -> Array:
        """JAX has no 64-bit types, unless they are switched on."""
        if array.dtype.kind in "OUS":
            raise LayerglassError(f"{self.label}: its input {name!r} is text, which JAX does not take; convert it")
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if array.dtype.kind in "iu" and not np.array_equal(narrowed, array):
            raise LayerglassError(
                f"{self.label}: its input {name!r} does not fit {narrowed.dtype}; set JAX_ENABLE_X64=1"
            )
        return narrowed

    def _staged(self, prepared: _Prepared) -> tuple[Staged, dict[str, Array]]:
        """The jaxpr to run, and its inputs."""
        arrays, forward = arrays_in(prepared.arguments), prepared.forward
        if self._seeds is None:
            return forward, arrays
        if lacking := self._seeds.keys() - set(forward.outputs):
            raise LayerglassError(f"{self.label}: it has no output {min(lacking)!r} to seed; leave out --backward")
        dtypes = dict(zip(forward.outputs, (aval.dtype for aval in forward.closed.out_avals), strict=False))
        arrays |= {GRADIENT + name: np.asarray(seed, dtypes[name]) for name, seed in self._seeds.items()}
        if (key := tuple(self._seeds)) not in prepared.backward:
            try:
                prepared.backward[key] = stage_backward(forward, arrays, self._seeds, self._weights)
            except Exception as error:
                raise LayerglassError(
                    f"{self.label}: JAX cannot differentiate it ({described(error)}); leave out --backward"
                ) from error
        return prepared.backward[key], arrays


def _are_same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)


def _is_layer(node: Node) -> bool:
    return str(node.attributes.get(CALLED)).startswith(("flax.", "keras.layers."))


def _drop_root_scope(graph: Graph) -> None:
    """Linen puts the model's class before every path, where the names of the weights have nothing."""
    roots = {
        node.scope[0]
        for node in graph.nodes
        if str(node.attributes.get(CALLED)).startswith("flax.linen.") and node.scope
    }
    firsts = {value.name.partition(".")[0] for value in graph.values if value.constant}
    if len(roots) == 1 and not roots & firsts:
        (root,) = roots
        taken = {node.name for node in graph.nodes}
        for node in (node for node in graph.nodes if node.scope[:1] == (root,)):
            node.scope, shorter = node.scope[1:], node.name[len(root) + 1 :]
            node.name = node.name if shorter in taken else shorter
