"""Records the arrays that a user adds by hand, with what they declare of each one's precision and inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float, is_numeric, numpy_dtype, widened
from layerglass.base.errors import LayerglassError
from layerglass.formats.calls import MODULE, OPERATOR
from layerglass.formats.capture.lines import BY_HAND, WEIGHT, Returned, spread
from layerglass.formats.capture.writer import StepWriter
from layerglass.formats.precisions import integer_bits
from layerglass.runtimes.trace import Grid

_FLOATS = ("float32", "tfloat32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_OFF_THE_GRID = 0.26
"""In steps. A level times its scale may have been rounded to 16 bits."""


@dataclass(frozen=True, slots=True)
class Added:
    name: str
    numbers: Array
    """Real numbers, if the array came as integers with a scale."""
    role: str | None
    precision: str | None
    accumulator: str | None
    inputs: Sequence[str] | None
    grid: Grid | None
    levels: Array | None


def checked(
    name: str,
    array: Any,
    role: str | None,
    precision: Any,
    scale: Any,
    zero_point: Any,
    accumulator: Any,
    inputs: str | Sequence[str] | None,
) -> Added:
    if role not in (None, "input", "output", WEIGHT):
        raise LayerglassError(f"{name}: the role is {role!r}; choose 'input', 'output' or 'weight', or leave it out")
    numbers = np.asarray(array)
    if not is_numeric(numbers):
        raise LayerglassError(f"{name}: a {type(array).__name__} is not an array of numbers; convert it first")
    precision, accumulator = _name_of(precision), _name_of(accumulator)
    if precision and precision not in _FLOATS and not integer_bits(precision):
        raise LayerglassError(f"{name}: the precision is {precision!r}; choose {', '.join(_FLOATS)}, int8 or int4")
    if accumulator and accumulator not in _FLOATS:
        raise LayerglassError(f"{name}: the accumulator is {accumulator!r}; choose float32, float16 or bfloat16")
    if role in ("input", WEIGHT) and (inputs is not None or accumulator):
        raise LayerglassError(f"{name}: only a result has inputs or an accumulator; leave them out")
    grid = levels = None
    if scale is not None:
        precision = precision or (dtype_name(numbers.dtype) if integer_bits(dtype_name(numbers.dtype)) else "int8")
        grid, levels = _on_grid(name, numbers, precision, scale, zero_point)
        numbers = grid.real(levels)
    elif zero_point is not None or (integer_bits(precision) and (role == WEIGHT or numbers.dtype.kind in "iu")):
        raise LayerglassError(f"{name}: its integers have no scale; give one with scale=")
    elif role == WEIGHT and precision in ("float16", "bfloat16"):
        numbers = _as_stored(name, numbers, precision)
    names = [inputs] if isinstance(inputs, str) else inputs
    return Added(name, numbers, role, precision, accumulator, names, grid, levels)


def _name_of(dtype: Any) -> str | None:
    """From a string, or the dtype of any framework."""
    return None if dtype is None else str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]


def _as_stored(name: str, weight: Array, dtype: str) -> Array:
    stored = weight.astype(numpy_dtype(dtype))
    if not np.array_equal(widened(stored), widened(weight), equal_nan=True):
        raise LayerglassError(f"{name}: its values do not fit {dtype}; add the weight as the model holds it")
    return stored


def _on_grid(name: str, numbers: Array, precision: str, scale: Any, zero_point: Any) -> tuple[Grid, Array]:
    if not (bits := integer_bits(precision)):
        raise LayerglassError(f"{name}: a scale goes with integers, and the precision is {precision}; leave one out")
    try:
        parts = [np.asarray(part, np.float32) for part in (scale, 0 if zero_point is None else zero_point)]
        grid = Grid(*(spread(part, numbers.shape) for part in parts))
    except (TypeError, ValueError) as error:
        raise LayerglassError(
            f"{name}: its scale or zero point does not fit its shape {list(numbers.shape)}; "
            "give one number, or an array with as many axes whose lengths divide those"
        ) from error
    if not (np.isfinite(grid.scale).all() and grid.scale.all() and np.isfinite(grid.zero_point).all()):
        raise LayerglassError(f"{name}: its scale or zero point is not finite, or a scale is 0; check them")
    places = (
        widened(numbers) / grid.scale + grid.zero_point if is_float(dtype_name(numbers.dtype)) else widened(numbers)
    )
    levels = np.rint(places)
    if levels.size and not (np.abs(places - levels).max() <= _OFF_THE_GRID and np.ptp(levels) < 2**bits):
        raise LayerglassError(
            f"{name}: its values do not lie on a grid of {precision} with this scale and zero point; "
            "give the integers as an integer array, or the real numbers that they stand for as floats"
        )
    return grid, levels.astype(np.int32 if np.abs(levels).max(initial=0) >= 2**15 else np.int16)


class ArrayRecorder:
    """Arrays added by hand, as one call of a model. A step reads the one before, unless it names its inputs."""

    def run_eagerly(self) -> None:
        """Nothing is run here."""

    def start(self, writer: StepWriter) -> None:
        self._writer = writer
        self._call: int | None = None
        self._latest: dict[str, int] = {}
        self._outputs: dict[str, int] = {}
        self._arrays: dict[str, int] = {}
        self._weights: dict[str, int] = {}
        self._unread: list[str] = []
        """The weights since the last result, which belong to the next."""
        self._calls = 0

    def add(self, added: Added) -> None:
        writer, name = self._writer, added.name
        if unknown := [read for read in added.inputs or () if read not in self._arrays and read not in self._weights]:
            raise LayerglassError(f"{name}: its input {unknown[0]!r} was not added in this step; add it first")
        if added.role == WEIGHT:
            levels = writer.levels(added.levels, added.grid.scale, added.grid.zero_point) if added.grid else None
            self._weights[name] = writer.array(added.numbers, name=name, role=WEIGHT, levels=levels)
            self._unread.append(name)
            return
        if added.role == "input" and self._call is not None:
            self.stop()
        value = writer.array(added.numbers, name=name, spacing=_spacing(added))
        if added.role == "input":
            self._latest[name] = self._arrays[name] = value
            return
        if self._call is None:
            writer.micro_step, self._calls = self._calls, self._calls + 1
            self._call = writer.call(MODULE, "model", module="", inputs=self._latest)
        named = [self._arrays[read] for read in added.inputs or () if read in self._arrays]
        weights = [read for read in added.inputs or () if read not in self._arrays] or self._unread
        writer.call(
            OPERATOR,
            BY_HAND,
            module=name,
            name=name,
            parent=self._call,
            inputs={f"input{index or ''}": read for index, read in enumerate(named)} or self._latest,
            parameters={weight: self._weights[weight] for weight in weights},
            outputs={"output": value},
            precision=added.precision,
            accumulator=added.accumulator,
        )
        self._latest, self._arrays[name] = {"input": value}, value
        self._unread = []
        if added.role == "output":
            self._outputs[name] = value

    def stop(self) -> bool:
        if self._call is not None:
            self._writer.add(Returned(self._call, self._outputs or {"output": self._latest["input"]}))
        self._call, self._latest, self._outputs, self._arrays = None, {}, {}, {}
        return self._calls > 0


def _spacing(added: Added) -> tuple[float, float, float] | None:
    if added.grid is None or not added.numbers.size:
        return None
    return float(np.abs(added.grid.scale).max()), float(added.numbers.min()), float(added.numbers.max())
