"""Runs the suspect without its rounding, and puts chosen rounding errors back in.

A step's rounding error is its recorded result minus the exact result of its recorded inputs. With every error put
back, the run gives the suspect's outputs. With none, it gives the golden's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from layerglass.base.arrays import PLAIN_FLOAT32, Array, is_numeric, widened
from layerglass.base.distance import MASKED_BELOW, norm, ratio
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.noise.unrounded import Unrounded
from layerglass.runtimes.dataflow import CONVERSIONS, Dataflow
from layerglass.runtimes.store import TensorStore
from layerglass.runtimes.trace import StepError

Changes = Mapping[int, Callable[[Array], Array]]
"""By value: what happens to its tensor before other steps read it."""

_PRODUCTS_PER_ELEMENT = 50
"""A matrix product does about this many multiplications in the time that another step takes for one element."""


class Injector:
    """Its methods raise StepError if a step does not run."""

    def __init__(self, exact: Unrounded, outputs: Iterable[str]) -> None:
        self.exact, self.rounded = exact, exact.rounded
        self.outputs = {name: exact.trace.graph.outputs[name] for name in outputs}
        self.steps = [step for step in exact.cone(self.outputs.values(), (), static=True) if exact.reads[step]]
        self._last_read = {value: step for step in self.steps for value in exact.reads[step]}
        # The recorded steps follow from choices such as routing, so those stay. A zero point is no choice.
        self._held = {
            value
            for step in exact.cone(exact.trace.guards, ())
            for value in exact.outputs_of(step)
            if not exact.real[value] and "int8" not in (exact.values[value].dtype or "")
        }
        self._costs = {step: _cost(exact, step) for step in self.steps}
        self.cost_of_a_run = sum(self._costs.values())
        self.spent = 0
        self._errors = TensorStore()

    @functools.cached_property
    def sizes(self) -> dict[int, float]:
        """For each step that rounds, its error as a share of its result. Finding them costs one run."""
        self.spent += self.cost_of_a_run
        sizes = {step: self._record_errors(step) for step in self.steps if self._may_round(step)}
        return {step: size for step, size in sizes.items() if size}

    def rounding(self, steps: Iterable[int]) -> dict[int, Callable[[Array], Array]]:
        """The changes that put these steps' errors back."""
        made = (value for step in steps if step in self.sizes for value in self.exact.outputs_of(step))
        return {value: functools.partial(self._with_error, value) for value in made if value in self._errors}

    def run(self, changes: Changes) -> dict[str, Any]:
        """The outputs. Only the steps that a change reaches run again."""
        exact, changed = self.exact, dict[int, Any]()

        def tensor(value: int) -> Any:
            if value == ABSENT or value in changed:
                return changed.get(value)
            return changes[value](exact.tensor(value)) if value in changes else exact.tensor(value)

        for step in self.steps:
            node, reads = exact.steps[step], exact.reads[step]
            if not any(value in changed or value in changes for value in reads):
                continue
            self.spent += self._costs[step]
            for value, result in zip(node.outputs, exact.take(step, list(map(tensor, node.inputs))), strict=False):
                if value == ABSENT or value in self._held:
                    continue
                if is_numeric(result) and result.shape != exact.shapes[value]:
                    raise StepError(f"{node.name} gives another shape")
                changed[value] = changes[value](result) if value in changes else result
            for value in reads:
                if self._last_read[value] == step and value not in self.outputs.values():
                    changed.pop(value, None)
        return {name: tensor(value) for name, value in self.outputs.items()}

    def is_stored(self, value: int) -> bool:
        """A weight, perhaps moved or converted. Its rounding counts for the step that uses it."""
        exact = self.exact
        if exact.signal[value] or not exact.values[exact.source[value]].constant:
            return False
        step = exact.producer[value]
        return (
            step == ABSENT
            or not exact.reads[step]
            or (not self._looks_up(step) and self.is_stored(exact.reads[step][0]))
        )

    def _looks_up(self, step: int) -> bool:
        return self.rounded.canonical[step] is Op.GATHER and self.rounded.is_matrix(self.rounded.reads[step][0])

    def feeds_products(self, step: int) -> bool:
        """It quantizes for products alone, with a scale from the data. Its rounding counts for each of them."""
        flow = self.rounded
        return quantizes_dynamically(flow, step) and all(map(flow.is_product, flow.consumers[flow.outputs_of(step)[0]]))

    def _may_round(self, step: int) -> bool:
        exact, rounded = self.exact, self.rounded
        if self.feeds_products(step):
            return False
        converts = rounded.canonical[step] in CONVERSIONS or step in rounded.trace.quantization
        return (exact.works[step] or converts or self._looks_up(step)) and not all(
            map(self.is_stored, exact.outputs_of(step))
        )

    def _record_errors(self, step: int) -> float:
        exact, largest = self.exact, 0.0
        node = exact.steps[step]
        for value, result in zip(node.outputs, exact.take(step, list(map(self._recorded, node.inputs))), strict=False):
            if value == ABSENT or not is_numeric(result) or result.dtype.kind != "f":
                continue
            if (recorded := self._recorded(value)).shape == result.shape:
                counts = np.isfinite(error := recorded - result)
                if not exact.is_layer(step):  # A layer's sums of integers can be as low as a mask.
                    counts &= result > MASKED_BELOW
                if not counts.all():
                    error, result = np.where(counts, error, 0), np.where(counts, result, 0)
                if (size := ratio(norm(error), norm(result))) > PLAIN_FLOAT32:
                    self._errors.put(value, np.asarray(error, np.float32))
                    largest = max(largest, size)
        return largest

    def _recorded(self, value: int) -> Any:
        """What the suspect had, in the form that the exact steps take."""
        if value == ABSENT:
            return None
        if self.is_stored(value):
            return self._unrounded_weight(value)
        if self.feeds_products(step := self.exact.producer[value]):
            node = self.exact.steps[step]
            return self.exact.take(step, list(map(self._recorded, node.inputs)))[node.outputs.index(value)]
        tensor, dtype = self.rounded.tensor(value), self.exact.values[value].dtype
        if not is_numeric(tensor) or dtype not in ("float32", "float64"):
            return tensor
        grid = self.exact.grids.get(value)
        return np.asarray(grid.real(tensor) if grid else widened(tensor), dtype)

    def _unrounded_weight(self, value: int) -> Any:
        """A weight that the golden does not have keeps its rounding. A simulated error then stands for the real one."""
        exact, weight = self.exact, self.exact.source[value]
        uncertain, load = exact.uncertain.get(weight), exact.weights.get(weight)
        if uncertain and load and np.array_equal(exact.tensor(weight), load().real):
            return exact.value_if(value, {weight: uncertain.shaken(np.random.default_rng(weight))}, ())
        return exact.tensor(value)

    def _with_error(self, value: int, tensor: Array) -> Array:
        return np.asarray(tensor + self._errors.get(value), tensor.dtype)


def quantizes_dynamically(flow: Dataflow, step: int) -> bool:
    """It turns real numbers into integers that have no stored grid."""
    return (
        step in flow.trace.quantization and flow.real[flow.reads[step][0]] and not flow.real[flow.outputs_of(step)[0]]
    )


def _cost(flow: Dataflow, step: int) -> int:
    if not flow.is_product(step):
        return flow.cost(step)
    sizes = sorted(flow.sizes[value] for value in (*flow.reads[step], *flow.outputs_of(step)))
    return flow.cost(step) + math.isqrt(math.prod(sizes[-3:])) // _PRODUCTS_PER_ELEMENT
