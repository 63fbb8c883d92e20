"""Reads a capture: `rank<R>/` with capture.json, and `step<N>.jsonl` and `step<N>.bin` for each step."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.errors import LayerglassError, refuse_newer
from layerglass.base.limits import LARGEST_TABLE, check_memory, checked_shape, read_within
from layerglass.formats.calls import (
    DEEPEST,
    GRADIENTS,
    MODULE,
    OPERATOR,
    Approximation,
    Call,
    CallTree,
    Collective,
    Part,
    Place,
    Sides,
    Slot,
    ValueGrid,
)
from layerglass.formats.capture.lines import FORMAT, VERSION, Called, Differentiated, End, Returned, Stack, Tensor
from layerglass.formats.capture.training import TrainingStep, read_training, training_path
from layerglass.formats.contents import damaged
from layerglass.formats.onnx.operators import ONNX_OPERATORS
from layerglass.formats.pytorch.operators import PYTORCH_OPERATORS
from layerglass.formats.recordings import CAPTURE_MARKER, levels_in
from layerglass.graph.operators import Op

_STEP = re.compile(r"step(\d+)\.jsonl")
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")
_CANONICAL = {op.value: op for op in Op}
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError)
_LINE = msgspec.json.Decoder(Tensor | Stack | Called | Returned | Differentiated | End)


def capture_parts(path: Path) -> dict[Place, Part]:
    parts: dict[Place, Part] = {}
    for folder in _rank_folders(path):
        header = read_header(folder)
        parts.update({Place(step, header["rank"]): partial(_read_step, folder, step) for step in steps_in(folder)})
    return parts


def training_parts(path: Path) -> dict[Place, Callable[[], TrainingStep]]:
    """For the steps that hold an update."""
    return {
        Place(step, read_header(folder)["rank"]): partial(read_training, training_path(folder, step))
        for folder in _rank_folders(path)
        for step in steps_in(folder)
        if training_path(folder, step).is_file()
    }


def _rank_folders(path: Path) -> list[Path]:
    return [folder for folder in (path, *levels_in(path)) if (folder / CAPTURE_MARKER).is_file()]


def steps_in(folder: Path) -> list[int]:
    return sorted(int(found[1]) for file in folder.iterdir() if (found := _STEP.fullmatch(file.name)))


def read_header(folder: Path) -> dict[str, Any]:
    path = folder / CAPTURE_MARKER
    try:
        header = json.loads(read_within(path, LARGEST_TABLE))
        if header["format"] != FORMAT:
            raise ValueError("it names another format")
        refuse_newer(f"{path}: the capture", header["version"], VERSION)
        return {**header, "rank": int(header["rank"])}
    except _DAMAGE as error:
        raise damaged(path, "a capture", error) from error


def _read_step(folder: Path, step: int) -> Sides:
    path, data = folder / f"step{step}.jsonl", folder / f"step{step}.bin"
    for file in (path, data):
        if file.resolve().parent != folder.resolve():
            raise LayerglassError(f"{file}: a link that leads out of the capture; put the file itself there")
    try:
        builder = _Builder(data)
        lines = read_within(path).removeprefix(b"\xef\xbb\xbf").rstrip(b"\0 \r\n").splitlines()
        for number, text in enumerate(lines, 1):
            try:
                if text and not text.isspace():
                    builder.add(_LINE.decode(text))
            except msgspec.DecodeError as error:
                if number < len(lines):  # A crash can cut off the last line only.
                    raise ValueError(f"line {number}: {error}") from error
    except OSError as error:
        raise LayerglassError(f"{path}: {error.strerror}; check the path") from error
    except _DAMAGE as error:
        raise damaged(path, "a capture's step", error) from error
    return Sides(builder.tree)


class _Builder:
    def __init__(self, data: Path) -> None:
        self._data = data
        self._stored = data.stat().st_size if data.is_file() else 0
        self._tensors: dict[int, Tensor] = {}
        self._stacks: dict[int | None, list[str]] = {None: []}
        self._root = Call("step", MODULE, "step", "")
        self._calls: dict[int | None, Call] = {None: self._root}
        self._backward_calls: dict[int | None, Call] = {None: self._root}
        self._depths = {self._root: 0}
        self._names: Counter[str] = Counter()
        self.tree = CallTree(self._root, "capture", finished=False, tensors=partial(self._slot, ""))

    def add(self, line: Any) -> None:
        if isinstance(line, Tensor):
            self._tensors[line.id] = line
        elif isinstance(line, Called):
            self._add_call(line)
        elif isinstance(line, Returned):
            self._calls[line.id].outputs, self._calls[line.id].seconds = self._slots(line.outputs), line.seconds
            self._calls[line.id].random = line.random
        elif isinstance(line, Differentiated):
            call = self._backward_of(line.id)
            call.inputs, call.outputs, call.seconds = self._slots(line.inputs), self._slots(line.outputs), line.seconds
        elif isinstance(line, Stack):
            self._stacks[line.id] = line.frames
        else:
            self.tree.finished = True

    def _add_call(self, line: Called) -> None:
        if line.kind not in (MODULE, OPERATOR, GRADIENTS) or line.id in self._calls:
            raise ValueError(f"call {line.id} is of no known kind, or is there twice")
        parent = self._backward_of(line.parent) if line.in_backward else self._calls[line.parent]
        module = parent.module if line.module is None and parent is not self._root else line.module
        last = f"gradient of {next(iter(line.outputs), '')}" if line.kind == GRADIENTS else line.op
        name = f"{module or ''}/{'backward/' * line.backward}{last}".lstrip("/")
        name = self._unique(line.name or (module or line.op if line.kind == MODULE else name))
        call = self._calls[line.id] = Call(name, line.kind, line.op, module, line.backward, detail=line)
        call.inputs, call.outputs, call.parameters = map(self._slots, (line.inputs, line.outputs, line.parameters))
        call.settings, call.stack, call.seconds = line.settings, self._stacks[line.stack], line.seconds
        call.precision, call.accumulator = line.precision, line.accumulator
        if line.canonical:
            call.canonical = _CANONICAL.get(line.canonical, Op.OTHER)  # A later release may know more of them.
        else:
            call.canonical = (ONNX_OPERATORS if line.domain == "onnx" else PYTORCH_OPERATORS).canonical(line.op)
        if line.domain in _COLLECTIVES:
            call.collective = Collective.of(line.op)
        elif line.domain == "onnx" and call.outputs:
            call.graph_node = line.name or call.outputs[0].detail.name
        self._nest(call, parent)

    def _backward_of(self, forward: int | None) -> Call:
        """The backward pass of a module's call. It takes its place in the tree when it is first mentioned."""
        if forward not in self._backward_calls:
            call = self._calls[forward]
            backward = Call(f"{call.name}/backward", MODULE, call.op, call.module, True, call.canonical, forward=call)
            backward.stack, backward.detail = call.stack, call.detail
            self._nest(backward, self._backward_of(call.detail.parent))
            self._backward_calls[forward] = backward
        return self._backward_calls[forward]

    def _nest(self, call: Call, parent: Call) -> None:
        self._depths[call] = self._depths[parent] + 1
        if self._depths[call] > DEEPEST:
            raise RecursionError
        parent.children.append(call)

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else self._unique(f"{name}_{self._names[name] - 1}")

    def _slots(self, tensors: dict[str, int]) -> list[Slot]:
        return [self._slot(key, value) for key, value in tensors.items()]

    def _slot(self, key: str, value: int) -> Slot:
        line = self._tensors[value]
        slot = Slot(key, line.dtype, checked_shape(line.shape), value=value, detail=line)
        if line.statistics:
            slot.max, slot.min, slot.mean, slot.norm = map(float, line.statistics)
        if line.spacing:
            slot.grid = ValueGrid(*line.spacing)
        if line.approximation:
            slot.approximation = Approximation(*(abs(float(size)) for size in line.approximation))
        if line.at is not None and (self._stored or not slot.size):
            slot.load = partial(_load, self._data, line)
        return slot


def _load(path: Path, line: Tensor) -> Array:
    try:
        dtype = numpy_dtype(line.dtype)
        if dtype.hasobject:
            raise ValueError("it is not made of numbers")
        count = math.prod(line.shape)
        if not count:
            return np.empty(line.shape, dtype)
        if line.strides:
            count = 1 + sum((size - 1) * stride for size, stride in zip(line.shape, line.strides, strict=True))
        if count < 0 or (line.at or 0) + count * dtype.itemsize > path.stat().st_size:
            raise ValueError(f"tensor {line.id} lies beyond its end")
        check_memory(f"{path}, tensor {line.id}", math.prod(line.shape) * dtype.itemsize)  # Strides may repeat it.
        content = np.fromfile(path, np.uint8, count * dtype.itemsize, offset=line.at or 0)
        strides = [stride * dtype.itemsize for stride in line.strides] if line.strides else None
        return np.ndarray(line.shape, dtype, content, 0, strides)
    except (*_DAMAGE, OSError) as error:
        raise damaged(path, "a capture's tensors", error) from error
