"""Follows data from operator to operator, for `diff` and for `capture`.

MindSpore wraps each tensor anew and copies views silently, so a tensor is known by its contents.
"""

from __future__ import annotations

import abc
import contextlib
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import mindspore as ms
import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float
from layerglass.runtimes.defaults import CALLED
from layerglass.runtimes.mindspore.approximations import Approximations
from layerglass.runtimes.mindspore.calls import Call
from layerglass.runtimes.mindspore.tensors import contents_key, stored_tensors, to_array

UNSEEN = "unseen"
"""The operator of a step that MindSpore did not show. Only its result is known."""

_NOT_USER_CODE = (f"{Path(ms.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", "<frozen")


@dataclass(slots=True)
class _Known:
    address: int | None
    value: int | None = None
    name: str | None = None
    """For a stored tensor. It gets its value when it is first read."""
    tensor: Any = None


@dataclass
class OpenCell:
    path: str
    cell: Any
    at_hand: list[int] = field(default_factory=list)
    """Its arguments, and the latest result."""
    latest: Sequence[int] = ()


class Follower(abc.ABC):
    def __init__(self, model: Any, approximations: Approximations) -> None:
        self.model, self.paused, self.approximations = model, False, approximations
        self.paths = {
            id(cell): path
            for path, cell in reversed(list(model.cells_and_names()))
            if not (path and _is_internal(cell))
        }
        self.open: list[OpenCell] = []
        self._known: dict[Hashable, list[_Known]] = {}
        self._stored: dict[int, _Known] = {}
        self._python_read_data = False
        self._outermost: FrameType | None = None

    @abc.abstractmethod
    def add_constant(self, array: Array, name: str | None, tensor: Any) -> int:
        """`name` and `tensor` are those of a tensor that the model stores."""

    @abc.abstractmethod
    def add_step(self, call: Call | None, reads: Sequence[int], results: Sequence[Array]) -> Sequence[int]:
        """`call` is None for an unseen step."""

    def begin(self) -> None:
        """Before each call of the whole model, since training changes its weights."""
        self._outermost, self._python_read_data = sys._getframe(1), False
        before, self._known = self._known, {}
        for name, tensor in stored_tensors(self.model).items():
            key, known = contents_key(to_array(tensor)), self._stored.get(id(tensor))
            if not any(known is other for other in before.get(key, ())):
                known = self._stored[id(tensor)] = _Known(_address(tensor), None, name, tensor)
            assert known is not None
            self._known.setdefault(key, []).append(known)

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def note(self, tensor: Any, array: Array, value: int) -> int:
        self._known.setdefault(contents_key(array), []).append(_Known(_address(tensor), value))
        return value

    def value_of(self, tensor: Any) -> int:
        array = to_array(tensor)
        if known := self._find(tensor, array):
            if known.value is None:
                known.value = self.add_constant(array, known.name, known.tensor)
            return known.value
        if not _holds_data(array) or not self.open or isinstance(tensor, ms.Parameter):
            return self.note(tensor, array, self.add_constant(array, None, None))
        around = self.open[-1]
        (value,) = self.add_step(None, list(dict.fromkeys((*around.at_hand, *around.latest))), [array])
        return self.note(tensor, array, value)

    def _find(self, tensor: Any, array: Array) -> _Known | None:
        """Fresh gains and biases hold the same as each other, and as any tensor of ones or zeros."""
        options = self._known.get(contents_key(array), [])[::-1]
        if len(options) == 1 and _varies(array):
            return options[0]
        address, path = _address(tensor), self.open[-1].path if self.open else ""
        for fits in (
            lambda known: known.tensor is tensor,
            lambda known: known.address == address and address is not None,
            lambda known: known.name is not None and known.name.rpartition(".")[0] == path and array.size > 1,
            lambda known: _varies(array),
        ):
            if found := next(filter(fits, options), None):
                return found
        return None

    def operator(self, op: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        with self.pausing():
            call, tensors = Call.of(op, function, args)
            if op == "jit" and self.open:
                call = Call(op, function, call.args, weights=list(self.open[-1].cell.get_parameters()))
            return self.run_step(call, tensors, lambda: function(*args))

    def run_step(self, call: Call, tensors: Sequence[Any], run: Callable[[], Any]) -> Any:
        read = [*tensors, *call.weights]
        # Many operators only look at a shape or a dtype, and give no tensor.
        reads = list(map(self.value_of, read)) if call.writes or call.weights else None
        measure = self.approximations.before(call, tensors)
        returned = run()
        if not (made := call.results(returned)):
            return returned
        reads = list(map(self.value_of, read)) if reads is None else reads
        if measure:
            measure(returned)
        arrays = list(map(to_array, made))
        if drawn := call.as_mask_and_product(to_array(tensors[0]), arrays[0]) if call.is_dropout else None:
            mask, draw, call = drawn
            reads, made, arrays = [reads[0], *self.add_step(draw, [], [mask])], made[:1], arrays[:1]
        values = self.add_step(call, reads, arrays)
        returned, made, arrays = self.replaced(returned, made, arrays, values)
        self.open[-1].latest = [self.note(*result) for result in zip(made, arrays, values, strict=True)]
        return returned

    def replaced(
        self, returned: Any, made: list[Any], arrays: list[Array], values: Sequence[int]
    ) -> tuple[Any, list[Any], list[Array]]:
        """A tracer may put other results in the place of a step's."""
        return returned, made, arrays

    def read_by_python(self, tensor: Any) -> None:
        self._python_read_data |= tensor.size > 1 and id(tensor) not in self._stored

    def made_by_python(self, tensor: Any) -> None:
        """`Tensor(array)` is a constant, unless the array may come from an activation."""
        if tensor.size > 1 and not self._python_read_data and not tensor.has_init:
            with self.pausing():
                if contents_key(array := to_array(tensor)) not in self._known:
                    self._known[contents_key(array)] = [_Known(_address(tensor))]

    def attributes(self, call: Call | None) -> dict[str, Any]:
        kind = type(self.open[-1].cell)
        called = {CALLED: f"mindspore.nn.{kind.__name__}"} if getattr(ms.nn, kind.__name__, None) is kind else {}
        return (call.attributes() if call else {}) | called

    def user_lines(self, most: int) -> list[str]:
        """The innermost "file:line" inside the model's call that are not MindSpore's or ours."""
        lines: list[str] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outermost and len(lines) < most:
            if not frame.f_code.co_filename.startswith(_NOT_USER_CODE):
                lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            frame = frame.f_back
        return lines


def _is_internal(cell: Any) -> bool:
    """A private helper of one of MindSpore's own layers, such as the loop inside `nn.GRU`. It counts as that layer."""
    return type(cell).__module__.startswith("mindspore.") and type(cell).__name__.startswith("_")


def _address(tensor: Any) -> int | None:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return None


def _varies(array: Array) -> bool:
    """A single number counts, unless it is one of those that code is full of."""
    if array.size == 1:
        return float(np.abs(array).item()) not in (0, 0.5, 1, 2)
    return bool(array.size) and bool(array.flat[0] != array.flat[-1] or (array != array.flat[0]).any())


def _holds_data(array: Array) -> bool:
    """Tensors of one number and those of integers that come from nowhere are literals, sizes or fresh zeros."""
    return array.size > 1 and is_float(dtype_name(array.dtype)) and _varies(array)
