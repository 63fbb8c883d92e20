"""The tracer of `diff`: records each operator that a cell runs, with a kernel that can run it again."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import mindspore as ms
import numpy as np

from layerglass.base.arrays import Array, dtype_name
from layerglass.graph import Node, Value
from layerglass.graph.operators import Op
from layerglass.runtimes.mindspore.approximations import Approximations
from layerglass.runtimes.mindspore.calls import Call
from layerglass.runtimes.mindspore.follower import UNSEEN, Follower, OpenCell
from layerglass.runtimes.mindspore.interception import watching_cells, watching_operators
from layerglass.runtimes.mindspore.operators import MINDSPORE_OPERATORS, kind_of
from layerglass.runtimes.mindspore.tensors import learns, mapped, named_tensors, to_array, to_tensor
from layerglass.runtimes.trace import Kind, Trace


class Tracer(Follower):
    def __init__(
        self, model: Any, keep_all: bool, replaced: Mapping[int, Array], whole: Container[str], backward: bool
    ) -> None:
        """Each cell whose path is in `whole` is one step."""
        super().__init__(model, Approximations(keeps_all=backward))
        self.trace = Trace(operators=MINDSPORE_OPERATORS, scopes_are_calls=True)
        self.unseen: set[str] = set()
        """The cells in which a step was not shown."""
        self._keep_all, self._replaced, self._whole = keep_all, replaced, whole
        self._fixed: set[int] = set()
        self._names: Counter[str] = Counter()

    def run(self, inputs: Mapping[str, Any], forward: Callable[[], Any]) -> Any:
        self.begin()
        for name, tensor in inputs.items():
            array = to_array(tensor).copy()
            self.note(tensor, array, self.trace.add_input(name, array))
        with watching_cells(self._call_cell), watching_operators(self):
            result = forward()
        for name, tensor in named_tensors(result).items():
            self.trace.add_output(name, self._kept(tensor))
        return result

    def _call_cell(self, cell: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.paused or (path := self.paths.get(id(cell))) is None:
            return call(*args, **kwargs)
        with self.pausing():
            at_hand = list(map(self.value_of, named_tensors((args, kwargs)).values()))
        first = len(self.trace.kinds)
        self.open.append(OpenCell(path, cell, at_hand))
        try:
            result = self._as_one_step(cell, call, args, kwargs) if path in self._whole else call(*args, **kwargs)
            with self.pausing():
                made = list(map(self.value_of, named_tensors(result).values()))
        finally:
            self.open.pop()
        if self.open:
            self.open[-1].latest = made
        if first == len(self.trace.kinds) and path and "Drop" not in type(cell).__name__:
            self.trace.idle_modules.append((first, tuple(path.split("."))))
        return result

    def _as_one_step(self, cell: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self.pausing():
            step, tensors = Call.of(type(cell).__name__, lambda args, kwargs: call(*args, **kwargs), (args, kwargs))
            step = Call(step.op, step.function, step.args, weights=list(cell.get_parameters()))
            return self.run_step(step, tensors, lambda: call(*args, **kwargs))

    def add_constant(self, array: Array, name: str | None, tensor: Any) -> int:
        held = array if learns(tensor) else array.copy()  # The model may write to anything else.
        value = Value(name or "constant", dtype_name(array.dtype), array.shape, True, lambda: held, not learns(tensor))
        self._fixed.add(index := self.trace.graph.add_value(value))
        return index

    def add_step(self, call: Call | None, reads: Sequence[int], results: Sequence[Array]) -> Sequence[int]:
        path, op = self.open[-1].path, call.op if call else UNSEEN
        if call is None:
            self.unseen.add(path)
        name, kind = self.unique(f"{path}/{op}".lstrip("/")), kind_of(op)
        made = tuple(self.trace.add_tensor(f"{name}:{i}" if i else name, x) for i, x in enumerate(results))
        is_fixed = call is not None and kind is not Kind.RANDOM and self._fixed.issuperset(reads)
        self._fixed.update(made if is_fixed else ())
        if op == "Reshape" and reads[0] in self.trace.store and made[0] not in self._replaced:
            self.trace.store.put_reshaped(made[0], reads[0], results[0].shape)
        elif call is None or kind in (Kind.RANDOM, Kind.SHAPE) or (self._keep_all and not is_fixed):
            for value, array in zip(made, results, strict=True):
                self.trace.store.put(value, self._replacement(value, array).copy())
        (source,) = self.user_lines(1) or (None,)
        scope = tuple(path.split(".")) if path else ()
        node = Node(name, op, tuple(reads), made, scope, "mindspore", self.attributes(call), source=source)
        is_block = call is not None and (op == "jit" or path in self._whole)
        holds_matrix = call is not None and any(weight.ndim > 1 for weight in call.weights)
        self.trace.add_step(node, kind, call, (Op.OTHER_PRODUCT if holds_matrix else Op.OTHER) if is_block else None)
        self.note_inexact(results)
        return made

    def note_inexact(self, results: Sequence[Array]) -> None:
        """They are the latest step's."""
        if error := self.approximations.error_of(results):
            self.trace.inexact[len(self.trace.kinds) - 1] = error

    def unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name] - 1}"

    def _replacement(self, value: int, array: Array) -> Array:
        other = self._replaced.get(value)
        return array if other is None or other.shape != array.shape else np.asarray(other, array.dtype)

    def replaced(
        self, returned: Any, made: list[Any], arrays: list[Array], values: Sequence[int]
    ) -> tuple[Any, list[Any], list[Array]]:
        if not any(value in self._replaced for value in values):
            return returned, made, arrays
        arrays = list(map(self._replacement, values, arrays))
        others = {id(tensor): to_tensor(array) for tensor, array in zip(made, arrays, strict=True)}
        return mapped(returned, ms.Tensor, lambda x: others.get(id(x), x)), [others[id(x)] for x in made], arrays

    def read_by_python(self, tensor: Any) -> None:
        super().read_by_python(tensor)
        with self.pausing(), contextlib.suppress(RuntimeError):
            if (value := self._kept(tensor)) not in self._fixed:
                self.trace.guards.add(value)

    def _kept(self, tensor: Any) -> int:
        if (value := self.value_of(tensor)) not in self.trace.store:
            self.trace.store.put(value, to_array(tensor).copy())
        return value
