"""A few of one model's steps, on real inputs, that can run again with changes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, is_complex, is_numeric
from layerglass.graph import ABSENT
from layerglass.graph.operators import Setting
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import Adjustable, Kind, StepError

Replacement = Callable[[list[Any]], Any]
"""Takes an operation's inputs, and gives its first output or a list of all."""

_MOST_OPERATIONS = 48


class OutOfWorkError(Exception):
    """The trials for one culprit have cost as much as they may."""


class Budget:
    def __init__(self, work: int) -> None:
        self._left = work

    def spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise OutOfWorkError


class Operation:
    """One step. `op` and `settings` are in its framework's words; `canonical` and `setting` are the same in all."""

    def __init__(self, segment: Segment, step: int) -> None:
        self._segment = segment
        self._kernel: Any = segment.flow.trace.kernels[step]
        self.step = step
        self.node = segment.flow.steps[step]
        self.op, self.name = self.node.op, self.node.name
        self.canonical, self.label = segment.flow.canonical[step], segment.flow.label(step)
        self.table = segment.flow.trace.operators
        self.takes_settings = isinstance(self._kernel, Adjustable)
        self.choices = self.table.choices.get(self.op, {}) if self.takes_settings else {}
        self.works = segment.flow.works[step]
        self.is_random = segment.flow.trace.kinds[step] is Kind.RANDOM

    @functools.cached_property
    def inputs(self) -> list[Any]:
        return [None if value == ABSENT else self._segment.tensor(value) for value in self.node.inputs]

    @functools.cached_property
    def result(self) -> Any:
        return self._segment.tensor(self.made)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return self._kernel.settings() if self.takes_settings else {}

    @property
    def defaults(self) -> dict[str, Any]:
        """The settings that the framework leaves out when they have these values."""
        return {name: options[0] for name, options in self.choices.items()}

    def name_of(self, setting: Setting) -> str | None:
        """The framework's name for a canonical setting, if the step has it."""
        return next((name for name in self.settings | self.defaults if self.table.setting(name) == setting), None)

    def setting(self, setting: Setting, default: Any = None) -> Any:
        return (self.defaults | self.settings).get(self.name_of(setting) or "", default)

    @property
    def made(self) -> int:
        return self._segment.flow.outputs_of(self.step)[0]

    def run(self, inputs: Sequence[Any], settings: Mapping[str, Any] | None = None, exact: bool = False) -> list[Any]:
        """All its outputs, for other inputs or settings."""
        if settings:
            return list(self._kernel.changed(settings)(inputs, exact))
        return list(self._segment.flow.take(self.step, inputs, exact))

    def with_inputs(self, changed: Mapping[int, Any], settings: Mapping[str, Any] | None = None) -> Replacement:
        def replaced(inputs: list[Any]) -> list[Any]:
            return self.run([_like(changed[i], x) if i in changed else x for i, x in enumerate(inputs)], settings)

        return replaced

    def with_settings(self, settings: Mapping[str, Any]) -> Replacement:
        return self.with_inputs({}, settings)

    @property
    def signals(self) -> list[int]:
        """The positions of the inputs that are activations or gradients."""
        return self.positions(lambda flow, value: flow.signal[value] and flow.real[value])

    @property
    def weights(self) -> list[int]:
        return self.positions(lambda flow, value: flow.is_weight(value) and flow.real[value])

    def positions(self, wanted: Callable[[Dataflow, int], bool]) -> list[int]:
        flow = self._segment.flow
        return [i for i, value in enumerate(self.node.inputs) if value != ABSENT and wanted(flow, value)]


class Segment:
    """`result` is in the golden's layout on both sides."""

    def __init__(
        self,
        flow: Dataflow,
        steps: list[int],
        target: int,
        tensor: Callable[[int], Any],
        finish: Callable[[Array], Array],
        budget: Budget,
    ) -> None:
        """`steps` include the static ones, such as those that transpose a weight."""
        self.flow = flow
        self.steps = steps
        self.target = target
        self.tensor = tensor
        self._finish = finish
        self._budget = budget
        self.result = finish(tensor(target))
        shown = [step for step in steps if flow.signal[flow.outputs_of(step)[0]] or not flow.signal[target]]
        self.operations = [Operation(self, step) for step in shown[-_MOST_OPERATIONS:]]

    def result_if(
        self, replaced: Mapping[Operation, Replacement], values: Mapping[int, Array] | None = None
    ) -> Array | None:
        """The result with some operations replaced by functions of their inputs. None if that cannot run."""
        tensor = self.value_if(self.target, replaced, values or {})
        return None if tensor is None else self._finish(tensor)

    def value_if(
        self, target: int, replaced: Mapping[Operation, Replacement], values: Mapping[int, Array]
    ) -> Array | None:
        flow = self.flow
        functions = {operation.step: function for operation, function in replaced.items()}
        try:
            changed = {value: _like(tensor, self.tensor(value)) for value, tensor in values.items()}
            for step in self.steps:
                if step <= flow.producer[target] and (step in functions or changed.keys() & flow.reads[step]):
                    changed = dict(self._take(step, functions.get(step), changed)) | changed
        except (StepError, ValueError, IndexError):
            return None
        tensor = changed.get(target)
        return tensor if is_numeric(tensor) and tensor.shape == flow.shapes[target] else None  # type: ignore[union-attr]

    def _take(self, step: int, function: Replacement | None, changed: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        node = self.flow.steps[step]
        self._budget.spend(self.flow.cost(step))
        inputs = [changed[v] if v in changed else None if v == ABSENT else self.tensor(v) for v in node.inputs]
        results = function(inputs) if function else self.flow.take(step, inputs)
        for value, tensor in zip(node.outputs, results if isinstance(results, Sequence) else [results], strict=False):
            if value != ABSENT:
                # A lone array comes from NumPy, in whichever dtype. A list comes from a kernel.
                yield value, tensor if isinstance(results, Sequence) else _like(tensor, self.tensor(value))

    def spans(self) -> Iterator[tuple[int, Operation]]:
        """Each value and later operation of the same size whose signal all comes through it, the longest first.

        Neither end is complex, whatever lies between them.
        """
        flow = self.flow
        through: dict[int, set[int]] = {}
        found = []
        for operation in self.operations:
            reads = [read for read in flow.reads[operation.step] if flow.signal[read]]
            common = set.intersection(*({read} | through.get(read, set()) for read in reads)) if reads else set()
            through.update(dict.fromkeys(flow.outputs_of(operation.step), common))
            same = (v for v in common if flow.shapes[v] == flow.shapes[operation.made] and flow.real[v])
            found += [(value, operation) for value in same if flow.real[operation.made] and flow.sizes[value]]
        found = [(value, last) for value, last in found if not (flow.is_complex(value) or flow.is_complex(last.made))]
        return iter(sorted(found, key=lambda span: span[0] - span[1].made))


def complex_like(tensor: Array, model: Array) -> Array:
    """Complex again, if `tensor` holds the two parts of the model's numbers as `widened` lays them out."""
    is_split = is_complex(model) and not is_complex(tensor) and np.shape(tensor) == (*model.shape, 2)
    return np.asarray(tensor[..., 0] + 1j * tensor[..., 1]) if is_split else tensor


def _like(tensor: Any, model: Any) -> Any:
    if not is_numeric(model) or tensor is None:
        return tensor
    if is_complex(tensor) and not is_complex(model):
        raise StepError("a complex tensor cannot take the place of a real one")
    return np.asarray(complex_like(tensor, model), model.dtype, order="C")
