"""Runs steps in the order in which they are needed, and writes them into a trace."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, dtype_name
from layerglass.graph import Node, Value
from layerglass.runtimes.defaults import CALLED
from layerglass.runtimes.jax.operators import JAX_OPERATORS, kind_of
from layerglass.runtimes.jax.places import Place
from layerglass.runtimes.jax.weights import Weight, as_jax_sees
from layerglass.runtimes.trace import Kind, StepError, Trace


@dataclass(eq=False, slots=True)
class Term:
    """An array of the jaxpr. It gets its value in the trace when it is first needed."""

    array: Any = None
    value: int | None = None
    step: _Step | None = None
    """What will compute it."""
    weight: Weight | None = None
    is_fixed: bool = True
    """It depends on no input."""
    owner: tuple[str, ...] | None = None
    """For a weight, however it was moved: the path of what holds it."""
    rows: Sequence[Term] = ()
    """For what a loop has stacked: each turn's part, which a later loop reads directly."""


@dataclass(eq=False, slots=True)
class _Step:
    order: int
    op: str
    kernel: Any
    inputs: Sequence[Term]
    outputs: list[Term]
    place: Place
    inner_dtype: str | None


class Recorder:
    def __init__(self, keep_all: bool, replaced: Mapping[int, Array], waits: bool) -> None:
        """If it `waits`, a step runs only once its result is asked for.

        A derivative mixes what the backward pass will need into the forward pass. Waiting puts that where it belongs.
        """
        self.trace = Trace(operators=JAX_OPERATORS)
        self._keep_all, self._replaced, self._waits = keep_all, replaced, waits
        self._order = itertools.count()
        self._names: Counter[str] = Counter()

    def add_input(self, name: str, array: Array) -> Term:
        return Term(array, self.trace.add_input(name, array), is_fixed=False)

    def add_outputs(self, outputs: Mapping[str, Term]) -> None:
        self.compute(outputs.values())
        for name, term in outputs.items():
            self.trace.add_output(name, self._kept(term))

    def decide(self, term: Term) -> Array:
        """The value of something that chooses the steps that follow."""
        self.compute([term])
        self._value_of(term)
        if not term.is_fixed:
            self.trace.guards.add(self._kept(term))
        return term.array

    def add_step(
        self, op: str, kernel: Any, inputs: Sequence[Term], count: int, place: Place, inner_dtype: str | None = None
    ) -> list[Term]:
        step = _Step(next(self._order), op, kernel, inputs, [], place, inner_dtype)
        step.outputs = outputs = [Term(step=step) for _ in range(count)]
        if not self._waits:
            self._run(step)
        return outputs

    def compute(self, terms: Iterable[Term]) -> None:
        steps: set[_Step] = set()
        pending = list(terms)
        while pending:
            if (step := pending.pop().step) and step not in steps:
                steps.add(step)
                pending += step.inputs
        for step in sorted(steps, key=lambda step: step.order):
            self._run(step)

    def _run(self, step: _Step) -> None:
        trace, kind, place = self.trace, kind_of(step.op), step.place
        reads = tuple(map(self._value_of, step.inputs))
        is_fixed = kind is not Kind.RANDOM and all(term.is_fixed for term in step.inputs)
        owner = next((term.owner for term in step.inputs if term.owner), None)
        scope = place.scope or owner or ()
        stage = "" if trace.backward_from is None else "backward/"
        name = f"{'.'.join(scope)}/{stage}{place.turns}{step.op}".lstrip("/")
        self._names[name] += 1
        name += f"_{self._names[name] - 1}" if self._names[name] > 1 else ""
        try:
            results = step.kernel([term.array for term in step.inputs])
        except StepError as error:
            raise StepError(f"{name}: {error}") from error
        for index, (term, array) in enumerate(zip(step.outputs, results, strict=True)):
            term.value = trace.add_tensor(f"{name}:{index}" if index else name, array)
            if (other := self._replaced.get(term.value)) is not None and other.shape == array.shape:
                array = np.asarray(other, array.dtype)
            term.array, term.step, term.is_fixed, term.owner = array, None, is_fixed, owner if is_fixed else None
            if kind is Kind.RANDOM or (self._keep_all and not is_fixed):
                self._kept(term)
        attributes = step.kernel.attributes() | ({CALLED: place.called} if place.called else {})
        made = tuple(map(self._value_of, step.outputs))
        index = trace.add_step(
            Node(name, step.op, reads, made, scope, "jax", attributes, source=place.source), kind, step.kernel
        )
        if step.inner_dtype:
            trace.compute_dtypes[index] = step.inner_dtype
        step.inputs, step.outputs = (), []  # Their arrays are freed with their last reader.

    def _value_of(self, term: Term) -> int:
        if term.value is None:
            weight = term.weight
            array = term.array = term.array if weight is None else as_jax_sees(weight)
            name, auxiliary = ("constant", True) if weight is None else (weight.name, not weight.learns)
            term.owner = tuple(name.split(".")[:-1])
            value = Value(name, dtype_name(array.dtype), array.shape, True, lambda: array, auxiliary)
            term.value = self.trace.graph.add_value(value)
        return term.value

    def _kept(self, term: Term) -> int:
        if (value := self._value_of(term)) not in self.trace.store:
            self.trace.store.put(value, term.array)
        return value
