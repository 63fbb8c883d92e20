"""Which rounding a segment of the suspect does, and how far that moves the golden's result."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerglass.base.arrays import (
    FLOAT32_ROUNDOFF,
    Array,
    dtype_name,
    finite,
    is_float,
    is_numeric,
    numpy_dtype,
    roundoff,
    widened,
)
from layerglass.base.distance import MASKED_BELOW, norm
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.ranges import saturates
from layerglass.locating.noise.recorded_grids import InputGrid, input_grid
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import UNIFORM_ERROR

_ROUNDING_RMS = 0.43  # Of the roundoff, for values spread over many powers of two.
_SMALLEST_FLOAT16 = 2.0**-24
_UNDERFLOW_SHARE = 0.005  # Underflow that costs more of a tensor than this is a fault.
_APPROXIMATED = {
    Op.RELU,
    Op.LEAKY_RELU,
    Op.GELU,
    Op.SILU,
    Op.SIGMOID,
    Op.TANH,
    Op.ERF,
    Op.OTHER_ACTIVATION,
    Op.RECURRENT,
}
_APPROXIMATION_ERROR = 1e-7
_STEPS_FROM_INDICES = 4
_POOL_SIZE = 65537  # A prime, so that no axis lines up with the errors' period.
MAGNIFIED = 32
"""float32 cannot hold errors as small as its own roundoff, so they are simulated this much larger."""


@dataclass(slots=True)
class Rounding:
    dtype: str = "float32"
    """The narrowest float that the segment computes in or reads."""
    table_dtype: str = "float32"
    """The same for the static values that it computes for itself, such as rotary tables."""
    stored_dtype: str = "float32"
    """The same for the stored tensors that those are computed from."""
    assumed: float = 0.0
    """An error to expect without simulating it."""
    is_unmeasured: bool = False
    """It may hold approximate kernels whose error is not known."""
    weights: dict[int, float] = field(default_factory=dict)
    input_step: float = 0.0
    output_step: float = 0.0
    result: tuple[float, float, float] | None = None
    accumulator: float = 0.0
    """The roundoff of the narrowest type that a product adds up in, if that is declared."""
    label: str = ""
    read_steps: dict[int, float] = field(default_factory=dict)
    """For each value that the segment quantizes: the spacing of the grid that it is put on."""
    read_grids: dict[int, InputGrid] = field(default_factory=dict)
    """The same with its range, for a suspect that cannot run again."""
    bits: int = 0
    """The width of the integers that its products round to, where their grids were not recorded."""

    @property
    def quantized(self) -> bool:
        return bool(self.weights or self.input_step or self.output_step or self.result or self.bits)

    @property
    def precision(self) -> str:
        return self.label or self.dtype

    def include(self, flow: Dataflow, steps: Sequence[int], target: int) -> None:
        trace = flow.trace
        static = [value for step in steps for value in flow.reads[step] if not flow.signal[value]]
        tables = flow.cone(static, (), static=True)
        dtypes = {flow.values[target].dtype, *(trace.compute_dtypes.get(step) for step in steps)}
        dtypes.update(flow.values[value].dtype for step in (*steps, *tables) for value in flow.reads[step])
        self.dtype = _narrowest(self.dtype, dtypes)
        self.include_tables(flow, tables)
        self.accumulator = max(
            [self.accumulator, *(roundoff(trace.accumulators[s]) for s in steps if s in trace.accumulators)]
        )
        self.include_inexact(flow, steps)
        self.label = self.label or min(
            (flow.by_hand[step] for step in (*steps, *tables) if step in flow.by_hand), default=""
        )
        smoothing: set[int] = set()  # Their grids are in other units than any tensor of the golden.
        for step in (step for step in steps if flow.canonical[step] is Op.QUANTIZE):
            if grid := trace.grids.get(flow.steps[step].outputs[0]):
                self.read_steps[flow.source[flow.reads[step][0]]] = float(grid.scale.max())
                if found := input_grid(flow, step):
                    self.read_grids[found.value] = found
                    smoothing |= {step} if found.factors is not None else set()
        for step in (*steps, *tables):
            if self.result and flow.is_layer(step):  # That range is an earlier tensor's, and would cut this one's off.
                self.input_step, self.result = max(self.input_step, self.result[0]), None
            if quantization := trace.quantization.get(step):
                self.label = min(self.label or quantization.label, quantization.label)
                self.input_step = max(self.input_step, quantization.input_step)
                self.bits = min(self.bits or quantization.bits, quantization.bits or self.bits)
                takes_over = quantization.bits or quantization.weights or not self.result
                if quantization.result and takes_over and step not in smoothing:
                    self.result = quantization.result
                for size, error in quantization.weights.items():
                    self.weights[size] = max(error, self.weights.get(size, 0.0))

    def include_inexact(self, flow: Dataflow, steps: Sequence[int]) -> None:
        """A step's error includes that of the steps before it, so only the last of each chain counts."""
        inexact = {step for step in steps if step in flow.inexact}
        ends = inexact - {flow.producer[read] for step in inexact for read in flow.reads[step]}
        errors = [flow.inexact[step] for step in ends]
        self.assumed = max([self.assumed, *filter(math.isfinite, errors)])
        self.is_unmeasured |= math.inf in errors

    def include_tables(self, flow: Dataflow, steps: Sequence[int]) -> None:
        reads = [value for step in steps if flow.works[step] for value in flow.reads[step]]
        self.table_dtype = _narrowest(self.table_dtype, {flow.values[value].dtype for value in reads})
        self.stored_dtype = _narrowest(self.stored_dtype, {flow.values[flow.source[value]].dtype for value in reads})


def _narrowest(dtype: str, others: set[str | None]) -> str:
    return max([dtype, *sorted(other for other in others if other and is_float(other))], key=roundoff)


class Shadow:
    """Runs golden steps again, with errors of the suspect's size put into their inputs, weights and results."""

    def __init__(self, replay: Replay, rounding: Rounding, seed: int, scale: float = 1.0) -> None:
        self._replay = replay
        self._rounding = rounding
        self._seed = seed
        self._offset = 7919 * abs(seed)
        self._scale = scale if seed >= 0 else -scale  # Opposite seeds push each value opposite ways.

    def run(self, target: int, steps: Sequence[int], exact: bool) -> Any:
        """Raises StepError."""
        golden, replay = self._replay.golden, self._replay
        weighted = [step for step in steps if any(map(golden.is_matrix, golden.reads[step]))]
        last = (weighted[-1:] if not self._rounding.bits else []) or steps[-1:]
        dtype = self._rounding.dtype
        shaken: dict[int, Any] = {ABSENT: None}
        for step in (step for step in steps if golden.signal[target] and golden.reads[step]):
            inputs = []
            for value in golden.steps[step].inputs:
                if value not in shaken:
                    shaken[value] = self._read(value, self._table(value, exact), dtype)
                quantized = golden.works[step] and (step in weighted or not weighted) and golden.signal[value]
                inputs.append(on_grid(shaken[value], self._rounding.input_step) if quantized else shaken[value])
                if self._rounding.bits and golden.is_product(step) and golden.signal[value]:
                    inputs[-1] = self._on_unknown_grid(inputs[-1])
            for value, tensor in self._take(step, inputs, dtype, exact):
                if value not in replay.anchors:
                    shaken[value] = _as_integers(tensor, self._rounding.result) if step in last else tensor
        if target not in shaken:
            shaken[target] = self._read(target, self._table(target, exact), dtype)
        return on_grid(self._rounded(shaken[target], dtype), self._rounding.output_step)

    def _on_unknown_grid(self, activation: Any) -> Any:
        """As dynamic quantization rounds it, with seven bits: x86 kernels saturate with eight.

        It is really rounded, since many small values that all become zero move a result steadily.
        """
        if not _is_float(activation) or not activation.size:
            return activation
        width = float(activation.max(initial=0)) - float(activation.min(initial=0))
        return on_grid(activation, width / (_highest_level(max(self._rounding.bits, 8)) + 8 * abs(self._seed)))

    def _take(self, step: int, inputs: list[Any], dtype: str, exact: bool) -> list[tuple[int, Any]]:
        golden = self._replay.golden
        op = golden.canonical[step]
        if self._rounding.accumulator and golden.is_product(step):
            first, *others = golden.take(step, inputs, exact)
            summed = self._added(first, accumulation_error(golden, step, first, self._rounding.accumulator))
            return [
                (v, self._rounded(x, dtype))
                for v, x in zip(golden.steps[step].outputs, (summed, *others), strict=False)
                if v != ABSENT
            ]
        results = zip(golden.steps[step].outputs, golden.take(step, inputs, exact), strict=False)
        return [
            (v, self._result(op, x, dtype) if golden.works[step] and not _holds_counts(golden, v, x) else x)
            for v, x in results
            if v != ABSENT
        ]

    def _table(self, target: int, exact: bool) -> Any:
        """A value from outside the segment. If the model computes it, as it does rotary tables, that rounds too."""
        golden, dtype = self._replay.golden, self._rounding.table_dtype
        if golden.signal[target] or not golden.real[target] or golden.values[golden.source[target]].constant:
            return self._replay.tensor(target)
        shaken = golden.shaken_tables.setdefault(
            (dtype, self._rounding.stored_dtype, self._seed, self._scale, exact), {ABSENT: None}
        )
        for step in golden.cone([target], shaken, static=True):
            if golden.reads[step] and golden.real[golden.outputs_of(step)[0]]:
                reads = golden.steps[step].inputs
                inputs = [shaken[v] if v in shaken else self._read(v, self._as_stored(v), dtype) for v in reads]
                shaken.update(self._take(step, inputs, dtype, exact))
        return shaken[target] if target in shaken else self._replay.tensor(target)

    def _as_stored(self, value: int) -> Any:
        """Really rounded, since positions multiply this error: a made-up one would excuse far too much."""
        tensor, dtype = self._replay.tensor(value), self._rounding.stored_dtype
        if dtype not in ("float16", "bfloat16") or not _is_float(tensor) or tensor.size < 2:
            return tensor
        return widened(tensor).clip(-6e4, 6e4).astype(numpy_dtype(dtype)).astype(tensor.dtype)

    def _read(self, value: int, tensor: Any, dtype: str) -> Any:
        golden, weights = self._replay.golden, self._rounding.weights
        size, bits = golden.sizes[golden.source[value]], self._rounding.bits
        if (anchor := self._replay.anchors.get(value)) and self._rounding.read_steps:
            source = self._replay.suspect.source[anchor.counterpart]
            grids = self._rounding.read_grids
            grid = grids.get(anchor.counterpart) or grids.get(source)
            if grid and _is_float(tensor) and (grid.factors is None or grid.value == anchor.counterpart):
                tensor = grid.rounded(widened(tensor), anchor.layout)
            else:
                tensor = on_grid(tensor, self._rounding.read_steps.get(source, 0.0))
        if golden.source[value] in golden.shared_weights:
            return tensor
        if bits and size not in weights and _is_float(tensor) and golden.is_matrix(value):
            # With eight bits one scale may serve a whole matrix. With fewer, each row has its own at the least.
            rows = np.abs(widened(self._replay.tensor(golden.source[value])))
            reach = rows.max() if bits >= 8 else np.sqrt(np.square(rows.reshape(len(rows), -1).max(1)).mean())
            if reach < -MASKED_BELOW:
                return self._added(tensor, UNIFORM_ERROR * float(reach) / _highest_level(bits))
        if weights and _is_float(tensor) and golden.is_weight(value):
            error = weights.get(size, max(weights.values()) if golden.is_matrix(value) else 0.0)
            tensor = widened(tensor)
            if tensor.min() > MASKED_BELOW:
                return self._added(tensor, error * norm(tensor) / math.sqrt(tensor.size))
        # Exponents and the like are whole numbers, which every float holds.
        whole = _is_float(tensor) and tensor.size == 1 and not golden.signal[value] and widened(tensor) % 1 == 0
        return tensor if whole or _holds_counts(golden, value, tensor) else self._rounded(tensor, dtype)

    def _result(self, op: Op, tensor: Any, dtype: str) -> Any:
        if _is_float(tensor) and op in _APPROXIMATED:
            tensor = self._added(tensor, _APPROXIMATION_ERROR)
        return self._rounded(tensor, dtype)

    def _rounded(self, tensor: Any, dtype: str) -> Any:
        if not _is_float(tensor) or not tensor.size:
            return tensor
        tensor = widened(tensor)
        shaken = _cyclic(np.multiply, tensor, 1 + self._errors(tensor, _ROUNDING_RMS * roundoff(dtype)))
        if tensor.min() < -1e30:  # A mask at the dtype's limit would overflow.
            np.copyto(shaken, tensor, where=tensor < -1e30)
        if dtype == "float16":
            typical = norm(tensor) / math.sqrt(tensor.size)
            shaken = np.where(
                tensor == 0, 0, self._added(shaken, min(_SMALLEST_FLOAT16 / 2, _UNDERFLOW_SHARE * typical))
            )
            shaken = np.copysign(shaken, tensor)
        return np.asarray(shaken, tensor.dtype)

    def _added(self, tensor: Array, rms: float) -> Array:
        tensor = widened(tensor)
        return _cyclic(np.add, tensor, self._errors(tensor, rms))

    def _errors(self, like: Array, rms: float) -> Array:
        self._offset = (self._offset + 10007) % _POOL_SIZE
        return _pool()[self._offset :][: min(like.size, _POOL_SIZE)] * np.float32(rms * self._scale)


def _cyclic(operation: np.ufunc, tensor: Array, operand: Array) -> Array:
    """The operation with `operand` repeated to the tensor's size, with no copy of that size."""
    flat, result = tensor.reshape(-1), np.empty(tensor.size, tensor.dtype)
    for start in range(0, flat.size, _POOL_SIZE):
        piece = flat[start : start + _POOL_SIZE]
        operation(piece, operand[: piece.size], out=result[start : start + _POOL_SIZE])
    return result.reshape(tensor.shape)


def accumulation_error(flow: Dataflow, step: int, result: Array, unit: float) -> float:
    """The root mean square error of a product whose running sum is rounded after each term.

    The sum grows like a random walk, so over n terms the roundings add up to √(n/2) times that of the result.
    """
    sizes = sorted(flow.sizes[read] for read in flow.reads[step])[-2:]
    terms = math.sqrt(math.prod(sizes) / max(result.size, 1))  # As for a product of two matrices.
    return _ROUNDING_RMS * unit * math.sqrt(terms / 2) * norm(finite(widened(result))) / math.sqrt(max(result.size, 1))


def magnification(rounding: Rounding) -> int:
    return (
        MAGNIFIED
        if roundoff(rounding.dtype) <= FLOAT32_ROUNDOFF and not (rounding.quantized or rounding.accumulator)
        else 1
    )


def on_grid(tensor: Any, step: float) -> Any:
    if not step or not _is_float(tensor):
        return tensor
    tensor = widened(tensor)
    rounded = np.asarray(np.rint(tensor / step) * step, tensor.dtype)
    np.copyto(rounded, tensor, where=tensor <= MASKED_BELOW)
    return rounded


def _highest_level(bits: int) -> int:
    return (1 << bits - 1) - 1


def _as_integers(tensor: Any, result: tuple[float, float, float] | None) -> Any:
    if result is None or not _is_float(tensor):
        return tensor
    step, low, high = result
    tensor = on_grid(tensor, step)
    is_fault = saturates(np.maximum(low - tensor, tensor - high), high - low)
    return tensor if is_fault else np.asarray(tensor.clip(low, high))


def _holds_counts(flow: Dataflow, value: int, tensor: Any) -> bool:
    """Whole numbers that were worked out from indices, such as the tokens of each expert.

    They are exact. Shaken and cast to integers, they would come out one too small.
    """
    if not flow.signal[value] or not _is_float(tensor):
        return False
    for _ in range(_STEPS_FROM_INDICES):
        step = flow.producer[value]
        reads = [read for read in flow.reads[step] if flow.signal[read]] if step != ABSENT else []
        if len(reads) != 1:
            break
        if flow.values[value := reads[0]].dtype in ("int64", "int32", "bool") and not flow.real[value]:
            return bool((np.rint(tensor) == tensor).all())
    return False


def _is_float(tensor: Any) -> bool:
    return is_numeric(tensor) and is_float(dtype_name(tensor.dtype))


@functools.cache
def _pool() -> Array:
    """Uniform errors with a root mean square of 1."""
    return np.random.default_rng(0).uniform(-(3**0.5), 3**0.5, 2 * _POOL_SIZE).astype(np.float32)
