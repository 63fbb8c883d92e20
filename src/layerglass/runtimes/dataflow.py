"""A trace, indexed for the questions that a comparison asks of it."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import FLOAT32_ROUNDOFF, Array, is_float, is_numeric, numpy_dtype, roundoff
from layerglass.base.distance import Sketch, sketch
from layerglass.base.errors import LayerglassError
from layerglass.base.limits import lack_of_memory
from layerglass.base.pages import release
from layerglass.graph import ABSENT, Node
from layerglass.graph.operators import PRODUCTS, Op
from layerglass.runtimes.abilities import Quantized, Replacing
from layerglass.runtimes.model import Model
from layerglass.runtimes.store import LARGE_MODEL, Converted, RecentTensors, note_passing
from layerglass.runtimes.trace import Kind, RealForms, StepError, Trace

_SMALL_WEIGHT = 1 << 16
_PIXELS = "uint8"
CONVERSIONS = (Op.CAST, Op.QUANTIZE, Op.DEQUANTIZE)


class Uncertain(NamedTuple):
    """A stored tensor whose rounding could not be taken out, and so has to be simulated."""

    error: float
    """Relative to its size."""
    shaken: Callable[[np.random.Generator], Array]


class Dataflow:
    """Values are *signal* (activations and gradients) or *static* (weights, masks, positions and shapes).

    Only signal is matched in the usual course. Two right implementations build their masks and tables too
    differently for that, so static values are judged by the signal that they go into.
    """

    def __init__(self, model: Model, feeds: Mapping[str, Any], keep_all: bool, trace: Trace | None = None) -> None:
        """Traces the model, unless `trace` is given."""
        self.model, self.feeds, self._keep_all = model, feeds, keep_all
        self.trace = trace = model.trace(feeds, keep_all) if trace is None else trace
        self.can_rerun = None not in trace.kernels
        """Every step can run again, on other inputs."""
        graph = trace.graph
        self.steps, self.values, self.canonical = graph.nodes, graph.values, trace.canonical
        self.producer = graph.producers()
        self.consumers: list[list[int]] = [[] for _ in graph.values]
        self.reads: list[Sequence[int]] = []
        self.shapes: list[tuple[int, ...]] = [value.shape or () for value in graph.values]  # type: ignore[misc]
        self.sizes = [math.prod(shape) if v.dtype else 0 for shape, v in zip(self.shapes, graph.values, strict=True)]
        self.real = [is_float(value.dtype) or "complex" in (value.dtype or "") for value in graph.values]
        """Whether a value holds real numbers, as floats or on a grid."""
        self.signal = [False] * len(graph.values)
        self.source = list(range(len(graph.values)))
        """The value that each one was moved from, through reshapes, slices and casts."""
        self.works: list[bool] = []
        """Whether each step computes something new."""
        self._classify()
        self.by_hand: dict[int, str] = {}
        """The steps of a quantization that is written in ordinary operators, each with the name of its precision."""
        self.inexact = dict(trace.inexact)
        """Steps that lose more digits than float32 does, each with its relative error."""
        self.uncertain: dict[int, Uncertain] = {}
        self.corrected: dict[int, Array] = {}
        """The biases that may still hold a quantizer's correction, each with the usual size of one."""
        self.shared_weights: set[int] = set()
        """Those that hold the other model's rounded values, so that no rounding of them is simulated."""
        self.damage: dict[int, Any] = {}
        """What is wrong with each quantized weight that is no rounding of the golden's."""
        self.tipped: dict[int, Array] = {}
        """Choices that rounding tipped, each as it would be without rounding."""
        self.weight_count = sum(size for size, value in zip(self.sizes, graph.values, strict=True) if value.constant)
        self.is_large = self.weight_count >= LARGE_MODEL
        self._mapped: deque[Array] = deque(maxlen=8)
        self._recent = RecentTensors()
        self.shaken_tables: dict[tuple[Any, ...], dict[int, Any]] = {}
        """Static values with simulated rounding. Every layer reads the same ones."""
        self._sketches: dict[int, Sketch] = {}
        dtypes = {value.dtype for value in graph.values} | {
            *trace.compute_dtypes.values(),
            *trace.accumulators.values(),
        }
        self.roundoff = max(map(roundoff, dtypes), default=0)
        self.is_float32 = self.roundoff <= FLOAT32_ROUNDOFF and not trace.quantization

    def retraced(self, replaced: Mapping[int, Array]) -> Dataflow | None:
        """The model traced again with some values replaced. None if it lacks that ability, or then does not run."""
        if not isinstance(self.model, Replacing):
            return None
        try:
            trace = self.model.trace_with(self.feeds, self._keep_all, replaced)
        except LayerglassError:
            return None
        return Dataflow(self.model, self.feeds, self._keep_all, trace)

    def real_forms(self) -> RealForms:
        return self._real_forms

    @functools.cached_property
    def _real_forms(self) -> RealForms:
        """A runtime may run layers to find them."""
        return self.model.real_forms(self) if isinstance(self.model, Quantized) else RealForms()

    def _classify(self) -> None:
        trace, signal, source = self.trace, self.signal, self.source
        varies = [False] * len(signal)
        for value in trace.graph.inputs.values():
            varies[value] = True
            signal[value] = self.real[value] or self.values[value].dtype == _PIXELS
        for value in trace.grids:
            self.real[value] = True
        for step, (node, kind) in enumerate(zip(self.steps, trace.kinds, strict=True)):
            reads = [] if kind in (Kind.SHAPE, Kind.RANDOM) else [value for value in node.inputs if value != ABSENT]
            self.reads.append(reads)
            for value in reads:
                self.consumers[value].append(step)
            varying = any(varies[value] for value in reads) or kind is Kind.RANDOM
            weighted = varying and any(self.is_matrix(value) for value in reads)
            is_signal = weighted or kind is Kind.RANDOM or any(signal[value] for value in reads)
            # Looking rows up in a table, or appending learned tokens, brings in values that can be wrong.
            works = kind is Kind.ARITHMETIC or (weighted and self.canonical[step] not in CONVERSIONS)
            works = works or (is_signal and self.canonical[step] is Op.CONCAT and any(map(self.is_weight, reads)))
            self.works.append(works)
            carried = {source[value] for value in reads if signal[value]} or {source[value] for value in reads[:1]}
            for value in node.outputs:
                if value != ABSENT:
                    varies[value], signal[value] = varying, is_signal
                    if not works and len(carried) == 1:
                        (source[value],) = carried

    @functools.cached_property
    def used_steps(self) -> set[int]:
        """Those whose results go into an output or a decision. Of the others, at most the shapes matter."""
        return set(self.cone([*self.trace.graph.outputs.values(), *self.trace.guards], (), static=True))

    @property
    def random_draws(self) -> list[int]:
        steps = [step for step, kind in enumerate(self.trace.kinds) if kind is Kind.RANDOM]
        return [value for step in steps for value in self.outputs_of(step)]

    def is_weight(self, value: int) -> bool:
        """A stored tensor of real numbers, or of the integers that stand for them, perhaps moved about."""
        stored = self.values[self.source[value]]
        counts = stored.dtype in ("int64", "bool") or (stored.dtype == "int32" and not self.real[value])
        return stored.constant and not counts and self.sizes[self.source[value]] > 1

    def sample(self, value: int, positions: Array) -> Array:
        """Some elements of the flattened tensor, without converting a large weight whole."""
        if isinstance(load := self.values[value].load, Converted) and value not in self.trace.store:
            found = load.source[np.unravel_index(positions, load.source.shape)]
            release(load.source)
            return found.astype(numpy_dtype(self.values[value].dtype or "float32"))
        return self.tensor(value).reshape(-1)[positions]

    def is_loaded_late(self, value: int) -> bool:
        """A large model's weight is loaded for each step that reads it, and never kept in between."""
        return self.is_large and self.producer[value] == ABSENT and self.values[value].load is not None

    def is_complex(self, value: int) -> bool:
        return "complex" in (self.values[value].dtype or "")

    def is_matrix(self, value: int) -> bool:
        return self.is_weight(value) and sum(size > 1 for size in self.shapes[self.source[value]]) >= 2

    def is_product(self, step: int) -> bool:
        return self.canonical[step] in PRODUCTS

    def is_layer(self, step: int) -> bool:
        """The step multiplies by a matrix of weights, rather than adding a table or picking rows from one."""
        return self.is_product(step) and any(map(self.is_matrix, self.reads[step]))

    def levels_behind(self, value: int) -> int:
        """The integers that an activation was last held in, if it has only been moved since. Pooling keeps them too."""
        while value not in self.trace.grids and (step := self.producer[value]) != ABSENT:
            if not self.reads[step] or (self.works[step] and self.canonical[step] is not Op.MAX_POOL):
                break
            value = self.reads[step][0]
        return value

    def label(self, step: int) -> str:
        """The step's operator as people call it, such as "LayerNorm"."""
        return self.trace.operators.label(self.steps[step].op)

    def cost(self, step: int) -> int:
        """A rough measure of work: the elements read, and some for making the call."""
        return 20_000 + sum(self.sizes[value] for value in self.reads[step])

    def total_cost(self) -> int:
        return sum(map(self.cost, range(len(self.steps))))

    def activation_count(self) -> int:
        """How many numbers a full recording keeps, at the least."""
        made = (value for step, works in enumerate(self.works) if works for value in self.outputs_of(step))
        return sum(self.sizes[value] for value in made if self.signal[value])

    def whole(self, value: int) -> int:
        """The value's source, unless the value is only a part of it."""
        return self.source[value] if self.sizes[self.source[value]] == self.sizes[value] else value

    def outputs_of(self, step: int) -> list[int]:
        return [value for value in self.steps[step].outputs if value != ABSENT]

    def node_of(self, value: int) -> Node | None:
        return self.steps[self.producer[value]] if self.producer[value] != ABSENT else None

    def cone(self, targets: Iterable[int], boundary: Container[int], static: bool = False) -> list[int]:
        """The steps, in order, that make `targets` from the values in `boundary`. Static ones only if asked."""
        steps: set[int] = set()
        stack = list(targets)
        while stack:
            value = stack.pop()
            step = self.producer[value]
            if step != ABSENT and step not in steps and value not in boundary and (static or self.signal[value]):
                steps.add(step)
                stack.extend(self.reads[step])
        return sorted(steps)

    def take(self, step: int, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        """Run a step again. Raises StepError, or MemoryError if it has no room for what it did before."""
        if (kernel := self.trace.kernels[step]) is None:
            raise StepError(f"{self.steps[step].name} cannot run again")
        try:
            return kernel(inputs, exact)
        except StepError as error:
            # A trial with a made-up size may ask for any amount, which only shows that the trial is wrong.
            if (cause := lack_of_memory(error)) and all(map(self._sizes_as_recorded, self.steps[step].inputs, inputs)):
                raise MemoryError(cause) from error
            raise

    def _sizes_as_recorded(self, value: int, tensor: Any) -> bool:
        if not is_numeric(tensor):
            return True
        if value in self.trace.guards or (tensor.dtype.kind == "i" and tensor.ndim <= 1):
            return np.array_equal(tensor, self.tensor(value))
        return tensor.shape == self.shapes[value]

    def evaluate(self, target: int, known: Callable[[int], Any], keep: Callable[[int, Any], None], exact: bool) -> Any:
        """Compute a value from whichever of its ancestors `known` has. Raises StepError."""
        result = known(target) if target != ABSENT else None
        for value, tensor in self._computed([target] if result is None else [], known, exact):
            if not (self.is_large and self.is_weight(value)):
                keep(value, tensor)
            result = tensor if value == target else result
        return result

    def tensors(self, values: Collection[int], exact: bool = False) -> Iterator[tuple[int, Any]]:
        """What each value held in the recorded run, or with `exact`, in a run in float32. Raises StepError.

        No step runs twice. Asked for one by one, large tensors would push what later steps read out of the cache.
        """
        missing, known = set(), self.given if exact else self._stored
        for value in values:
            if (tensor := known(value)) is None:
                missing.add(value)
            else:
                yield value, tensor
        yield from (made for made in self._computed(missing, known, exact) if made[0] in missing)

    def _computed(self, targets: Iterable[int], known: Callable[[int], Any], exact: bool) -> Iterator[tuple[int, Any]]:
        """The targets, and the ancestors that `known` lacks, in order. Each is held only until its last reader."""
        found: dict[int, Any] = {ABSENT: None}
        waiting = {value: 0 for value in targets if value != ABSENT}
        steps = {self.producer[value] for value in waiting}
        stack = [value for step in steps for value in self.steps[step].inputs]
        while stack:
            value = stack.pop()
            is_new, waiting[value] = value not in waiting, waiting.get(value, 0) + 1
            if is_new and value != ABSENT and not self.is_loaded_late(value):
                if (tensor := known(value)) is not None:
                    found[value] = tensor
                elif self.producer[value] not in steps:
                    steps.add(self.producer[value])
                    stack.extend(self.steps[self.producer[value]].inputs)
        for step in sorted(steps):
            node = self.steps[step]
            results = self.take(step, [found[x] if x in found else known(x) for x in node.inputs], exact)
            if len(results) != len(node.outputs):
                raise StepError(f"{node.name} gives another number of results")
            for value, tensor in zip(node.outputs, results, strict=True):
                if value in waiting and value not in found:
                    if waiting[value]:
                        found[value] = tensor
                    yield value, tensor
            for value in node.inputs:
                waiting[value] -= 1
                if not waiting[value] and value != ABSENT:
                    found.pop(value, None)

    def value_if(self, target: int, replaced: Mapping[int, Any], boundary: Container[int]) -> Any:
        """What a value would be with some of its ancestors replaced. Those in `boundary` stay. Raises StepError."""
        changed = set(replaced)
        for step in self.cone([target], boundary, static=True):
            if not changed.isdisjoint(self.reads[step]):
                changed.update(self.outputs_of(step))

        def known(value: int) -> Any:
            return replaced.get(value) if value in changed and value not in boundary else self.tensor(value)

        return self.evaluate(target, known, lambda *_: None, exact=False)

    def given(self, value: int) -> Any:
        """The tensor if no step can make it anew: a constant, an input, a shape or a random draw. Else None."""
        step = self.producer[value]
        if step == ABSENT or not self.reads[step]:
            return self._stored(value)
        return None

    def tensor(self, value: int) -> Any:
        """What the value held in the recorded run."""
        tensor = self._stored(value)
        return self.evaluate(value, self._stored, self._recent.put, exact=False) if tensor is None else tensor

    def numbers(self, value: int) -> Array:
        """The same, with quantized integers turned into the numbers that they stand for."""
        grid = self.trace.grids.get(value)
        return grid.real(self.tensor(value)) if grid else self.tensor(value)

    def sketch(self, value: int) -> Sketch:
        if value not in self._sketches:
            self._sketches[value] = sketch(self.numbers(value))
        return self._sketches[value]

    def _stored(self, value: int) -> Any:
        if value in self.trace.store:
            return self.trace.store.get(value)
        if (load := self.values[value].load) is None:
            return self._recent.get(value)
        if not self.is_large or self.sizes[value] < _SMALL_WEIGHT:
            return load()
        for earlier in self._mapped:  # A step may read a weight's pages long after it was loaded.
            release(earlier)
        note_passing(4 * self.sizes[value])
        if is_numeric(tensor := load()) and not tensor.flags.writeable:
            self._mapped.append(tensor)
        return tensor
