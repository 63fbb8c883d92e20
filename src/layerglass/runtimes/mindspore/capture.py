"""Records the user's own calls of a cell in one step of a capture. Each operator runs exactly as it was called."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError
from layerglass.base.files import strict
from layerglass.formats.calls import GRADIENTS, MODULE, OPERATOR, Approximation
from layerglass.formats.capture.lines import BUFFER, WEIGHT, Returned
from layerglass.formats.capture.writer import StepWriter
from layerglass.graph.operators import Op
from layerglass.runtimes.inputs.nesting import enclosing_paths
from layerglass.runtimes.mindspore.approximations import Approximations, runs_on_cpu
from layerglass.runtimes.mindspore.calls import Call
from layerglass.runtimes.mindspore.follower import UNSEEN, Follower, OpenCell
from layerglass.runtimes.mindspore.interception import is_graph_mode, uncompiled, watching_cells, watching_operators
from layerglass.runtimes.mindspore.operators import MINDSPORE_OPERATORS, kind_of
from layerglass.runtimes.mindspore.tensors import learns, named_tensors, stored_tensors, to_array

_FRAMES_KEPT = 8
_GRADIENT_GROWTH = 3
"""The backward steps are not seen, so what approximate kernels do to a gradient is an estimate."""
_MOST_IN_GRADIENTS = 5e-3
"""The derivative of a tanh that is at its ends is all error. That must not excuse every other gradient."""


class CellRecorder:
    def __init__(self, model: Any, operators: bool, patterns: Sequence[str]) -> None:
        self._model, self._operators, self._eager = model, operators, False
        self._chosen = paths = {path for path, _ in model.cells_and_names()}
        if patterns:
            matches = {pattern: {path for path in paths if fnmatch.fnmatchcase(path, pattern)} for pattern in patterns}
            if unknown := [pattern for pattern in patterns if not matches[pattern]]:
                raise LayerglassError(f"modules: the model has no cell {unknown[0]!r}; see its cells_and_names()")
            named = set().union(*matches.values())
            self._chosen = {path for path in paths if not named.isdisjoint(enclosing_paths(path))}

    def run_eagerly(self) -> None:
        self._eager = True

    def start(self, writer: StepWriter) -> None:
        self._hooks = contextlib.ExitStack()
        if self._eager:
            self._hooks.enter_context(uncompiled())
        self._step = step = _Step(self._model, writer, self._operators and not is_graph_mode(), self._chosen)
        self._hooks.enter_context(watching_cells(step.call_cell))
        for name, tensor in stored_tensors(self._model).items() if not is_graph_mode() else ():
            if learns(tensor) and name.rpartition(".")[0] in self._chosen:
                self._hooks.callback(tensor.register_hook(functools.partial(step.gradient, name)).remove)

    def stop(self) -> bool:
        self._hooks.close()
        return self._step.model_calls > 0


class _Step(Follower):
    def __init__(self, model: Any, writer: StepWriter, operators: bool, chosen: set[str]) -> None:
        super().__init__(model, Approximations())
        self._writer, self._operators, self._chosen = writer, operators, chosen
        self._followed = {above for path in chosen for above in enclosing_paths(path)}
        self._calls: list[int] = []
        self._first_calls: dict[str, int] = {}
        self._unfollowed: dict[int, float] = {}
        """By call of a cell: the largest error of approximate kernels that went into code where it is not followed."""
        self.model_calls = 0

    def call_cell(self, cell: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self.paths.get(id(cell))
        if self.paused or self._writer.failed or path not in self._followed or (path and not self.open):
            return call(*args, **kwargs)
        assert path is not None
        with self.pausing():
            if is_outermost := not self.open:
                self.begin()
                self._writer.micro_step, self.model_calls = self.model_calls, self.model_calls + 1
                self._first_calls.clear()
            self._enter(path, cell, args, kwargs)
        if is_graph_mode():
            self._note_compiled()
        # Even where only cells are recorded, a CPU's approximate kernels have to be measured.
        watches = is_outermost and not is_graph_mode() and (self._operators or runs_on_cpu())
        try:
            with watching_operators(self) if watches else contextlib.nullcontext():
                result = call(*args, **kwargs)
            with self.pausing():
                outputs = self._values(named_tensors(result)) if path in self._chosen else {}
                self._writer.add(Returned(self._calls[-1], outputs))
        finally:
            self.open.pop()
            self._calls.pop()
        if self.open:
            self.open[-1].latest = list(outputs.values())
        return result

    def _enter(self, path: str, cell: Any, args: Any, kwargs: Any) -> None:
        fields: dict[str, Any] = {}
        if path in self._chosen:
            # The model's own arguments are named, so that a golden can be run on them.
            parameters = inspect.signature(cell.construct).parameters.values() if not path else ()
            names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
            named = {names[i] if i < len(names) else str(i): x for i, x in enumerate(args)} | kwargs
            tensors = {key: x for name, thing in named.items() for key, x in named_tensors(thing, name).items()}
            fields["inputs"] = self._values(tensors) if self.open else {k: self._new(x) for k, x in tensors.items()}
            fields["parameters"] = self._values({k: x for k, x in cell._params.items() if x is not None})
            fields["settings"] = strict({k: v for k, v in named.items() if type(v) in (int, float, str, bool)}) or None
        op = type(cell).__name__
        fields |= {"parent": self._calls[-1] if self._calls else None, "stack": self._stack(), "domain": "mindspore"}
        self._calls.append(self._writer.call(MODULE, op, module=path, canonical=self._canonical(op), **fields))
        self._first_calls.setdefault(path, self._calls[-1])
        self.open.append(OpenCell(path, cell, list(fields.get("inputs", {}).values())))

    def _values(self, tensors: dict[str, Any]) -> dict[str, int]:
        return {key: self.value_of(tensor) for key, tensor in tensors.items()}

    def _new(self, tensor: Any) -> int:
        return self.note(tensor, array := to_array(tensor), self._writer.array(array))

    def operator(self, op: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        with self.pausing():
            if self.open[-1].path not in self._chosen:
                return function(*args)
            if op == "jit":
                self._note_compiled()
            if not self.approximations.concerns(op):
                return super().operator(op, function, args) if self._operators else function(*args)
            call, tensors = Call.of(op, function, args)
            self.approximations.note_slope(op, tensors)
            return super().operator(op, function, args) if self._operators else self._unrecorded(call, tensors, args)

    def _unrecorded(self, call: Call, tensors: Sequence[Any], args: Sequence[Any]) -> Any:
        measure, returned = self.approximations.before(call, tensors), call.function(*args)
        if measure:
            measure(returned)
        elif call.results(returned):
            self._note_unfollowed(self.approximations.error_of(self.approximations.may_be_off(tensors)))
        return returned

    def _note_compiled(self) -> None:
        self._note_unfollowed(math.inf if runs_on_cpu() else 0.0)

    def _note_unfollowed(self, error: float) -> None:
        if error > self._unfollowed.get(self._calls[-1], 0.0):
            self._unfollowed[self._calls[-1]] = error

    def _result(self, array: Array) -> int:
        effect, error = self.approximations.of(array), self._unfollowed.get(self._calls[-1], 0.0)
        if error > (effect.error if effect else 0.0) and array.dtype == np.float32:
            effect = Approximation(error, error)
        return self._writer.array(array, effect)

    def read_by_python(self, tensor: Any) -> None:
        if self._operators:
            super().read_by_python(tensor)

    def made_by_python(self, tensor: Any) -> None:
        if self._operators:
            super().made_by_python(tensor)

    def add_constant(self, array: Array, name: str | None, tensor: Any) -> int:
        return self._writer.array(array, name=name, role=WEIGHT if learns(tensor) else BUFFER if name else None)

    def add_step(self, call: Call | None, reads: Sequence[int], results: Sequence[Array]) -> Sequence[int]:
        made = list(map(self._result, results))
        if self._operators and self.open[-1].path in self._chosen:
            op = call.op if call else UNSEEN
            self._writer.call(
                OPERATOR,
                op,
                parent=self._calls[-1],
                inputs={str(place): value for place, value in enumerate(reads)},
                outputs={str(place): value for place, value in enumerate(made)},
                settings=strict(self.attributes(call)) or None,
                stack=self._stack(),
                domain="mindspore",
                effect=kind_of(op).name.lower(),
                canonical=Op.OTHER_PRODUCT.value if call and call.weights else self._canonical(op),
            )
        return made

    def gradient(self, name: str, gradient: Any) -> None:
        """This rank's own gradient, before it is averaged."""
        path, _, key = name.rpartition(".")
        parent = next((self._first_calls[p] for p in enclosing_paths(path) if p in self._first_calls), None)
        error = min(_GRADIENT_GROWTH * self.approximations.in_gradients, _MOST_IN_GRADIENTS)
        error = math.inf if math.inf in self._unfollowed.values() else error
        with self.pausing():
            outputs = {key: self._writer.array(to_array(gradient), Approximation(error, error) if error else None)}
        self._writer.call(
            GRADIENTS, "gradient", module=path, parent=parent, in_backward=True, backward=True, outputs=outputs
        )

    def _canonical(self, op: str) -> str:
        return str(MINDSPORE_OPERATORS.canonical(op).value)

    def _stack(self) -> int:
        return self._writer.stack(tuple(self.user_lines(_FRAMES_KEPT)))
