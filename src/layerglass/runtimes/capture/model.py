"""One call of the model in a capture with tensors, as a suspect that the golden can be replayed against."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.distance import MASKED_BELOW
from layerglass.base.errors import LayerglassError
from layerglass.formats.calls import GRADIENTS, MODULE, OPERATOR, Call, CallTree, Slot, source_of
from layerglass.formats.capture.lines import BY_HAND, EMPTY, WEIGHT, spread
from layerglass.formats.onnx.operators import ONNX_OPERATORS
from layerglass.formats.precisions import integer_bits
from layerglass.formats.pytorch.operators import PYTORCH_OPERATORS
from layerglass.formats.recordings import open_recording
from layerglass.graph import Node, Value
from layerglass.graph.operators import OperatorTable
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.trace import (
    GRADIENT,
    UNIFORM_ERROR,
    Grid,
    Kind,
    Quantization,
    QuantizedWeight,
    RealForms,
    Trace,
)

_CACHE = re.compile(r"cache\.|past_key_value")
_PACKED_BITS = {"int8": 8, "uint8": 4, "int32": 4}
_NO_TABLE = OperatorTable()
_EFFECTS = {kind.name.lower(): kind for kind in Kind}


def model_calls(tree: CallTree) -> list[Call]:
    """One for each micro step that ran to its end."""
    return [
        call
        for call in tree.root.children
        if call.module == "" and call.kind == MODULE and not call.backward and call.outputs
    ]


def first_call(path: Path) -> CapturedModel:
    tree = next(iter(open_recording(path).parts.values()))().suspect
    if not tree.tensors or not (calls := model_calls(tree)):
        raise LayerglassError(f"{path}: it holds no call of a whole model with its tensors; capture it with tensors")
    return CapturedModel(tree, calls[0], str(path), backward=False)


class CapturedModel(Model):
    """It has run already, so it takes only its own inputs, and its steps have no kernels."""

    def __init__(self, tree: CallTree, call: Call, label: str, backward: bool) -> None:
        super().__init__(label)
        self._tree, self._call = tree, call
        backwards = (other for other in tree.root.children if other.backward and other.detail is call.detail)
        self._backward = next(backwards, None) if backward else None
        self._inputs = {slot.key: slot for slot in call.inputs}
        if backward:
            if (
                not self._backward
                or not self._backward.inputs
                or all(c.kind != OPERATOR for c in self._backward.walk())
            ):
                raise LayerglassError(f"{label}: it holds no backward pass at level 'op'; leave out --backward")
            self._inputs.update({GRADIENT + slot.key: slot for slot in self._seeds(self._backward)})
        arrays = {name: _array(slot) for name, slot in self._inputs.items()}
        self.example = {name: array for name, array in arrays.items() if not name.startswith(GRADIENT)}
        self.seeds = {name.removeprefix(GRADIENT): x for name, x in arrays.items() if name.startswith(GRADIENT)}
        self.settings = call.settings or {}
        self._forms = RealForms()
        self.is_hooked = not any(inner.detail.domain == "onnx" or inner.detail.canonical for inner in call.children)
        """Else it was written from a trace, in which a dot in an input's name means nothing."""
        self.has_operators = any(inner.kind == OPERATOR and inner.op != BY_HAND for inner in call.walk())

    def _seeds(self, backward: Call) -> list[Slot]:
        """The gradients that come from the loss. An output that the model also uses gets one from inside."""
        inside = {slot.value for call in backward.walk() for slot in call.outputs}
        seeds = [slot for slot in backward.inputs if slot.value not in inside]
        of_loss = {s.value for call in self._tree.root.children if call.backward for s in call.outputs} - inside
        read = {slot.value for call in backward.walk() for slot in call.inputs}
        if not seeds or (read & of_loss) - {slot.value for slot in seeds}:
            raise LayerglassError(
                f"{self.label}: its loss uses outputs that depend on each other; leave out --backward"
            )
        return seeds

    def input_specs(self) -> list[InputSpec]:
        return [InputSpec(name, slot.dtype, slot.shape) for name, slot in self._inputs.items() if name in self.example]

    def weights(self) -> dict[str, Slot]:
        """The parameters and buffers as this call found them, by their dotted names. No quantized ones."""
        found: dict[str, Slot] = {}
        for call in (self._call, *self._call.walk()):
            for slot in (*call.parameters, *call.inputs):
                if slot.detail.role and slot.detail.name and slot.load and not slot.detail.levels:
                    found.setdefault(slot.detail.name, slot)
        return found

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The job that was captured is the run as deployed."""
        outputs = {slot.key: _array(slot) for slot in self._call.outputs}
        return outputs | {name: _array(slot) for name, slot in self._gradients().items()}

    def _gradients(self) -> dict[str, Slot]:
        calls = [call for call in self._backward.walk() if call.kind == GRADIENTS] if self._backward else []
        return {GRADIENT + f"{call.module}.{slot.key}".lstrip("."): slot for call in calls for slot in call.outputs}

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        if any(
            not np.array_equal(feeds.get(name, x), x, equal_nan=x.dtype.kind == "f")
            for name, x in self.example.items()
            if x.dtype.kind in "biuf"
        ):
            raise LayerglassError(f"{self.label}: a capture has run already, and takes no other inputs than its own")
        builder = _Builder(self._tree)
        self._forms = builder.forms
        trace, graph = builder.trace, builder.trace.graph
        graph.name = self._call.op
        graph.inputs = {name: builder.stored(name, slot) for name, slot in self._inputs.items()}
        builder.add_inside(self._call)
        graph.outputs = {slot.key: builder.result(slot) for slot in self._call.outputs}
        if self._backward:
            trace.backward_from = len(graph.nodes)
            builder.add_inside(self._backward)
            graph.outputs |= {name: builder.result(slot) for name, slot in self._gradients().items()}
        return trace

    def real_forms(self, flow: Dataflow) -> RealForms:
        """Only the weights and biases: no step can run again."""
        return self._forms


class _Builder:
    def __init__(self, tree: CallTree) -> None:
        self.trace, self.forms = Trace(), RealForms()
        self._tree = tree
        self._values: dict[int | None, int] = {}

    def stored(self, name: str, slot: Slot) -> int:
        value = self._add_value(slot, Value(name, slot.dtype, slot.shape))
        self.trace.store.put(value, _array(slot))
        return value

    def read(self, slot: Slot) -> int:
        """What no step has made is a constant."""
        if slot.value in self._values:
            return self._values[slot.value]
        name, is_auxiliary = slot.detail.name or "constant", slot.detail.role != WEIGHT
        return self._add_value(slot, Value(name, slot.dtype, slot.shape, True, lambda: _array(slot), is_auxiliary))

    def _add_value(self, slot: Slot, value: Value) -> int:
        index = self._values[slot.value] = self.trace.graph.add_value(value)
        if slot.detail.grid and self._tree.tensors:
            self.trace.grids[index] = Grid(*(_array(self._tree.tensors(part)) for part in slot.detail.grid))
        if slot.detail.levels and self._tree.tensors:
            parts = [self._tree.tensors(part) for part in slot.detail.levels]
            self.forms.weights[index] = functools.partial(_quantized_weight, *parts)
        if slot.detail.correction and self._tree.tensors:
            weight, deviation = map(self._tree.tensors, slot.detail.correction)
            if deviation.shape == slot.shape and weight.value in self._values:
                self.forms.corrected[index] = self._values[weight.value], _array(deviation)
        return index

    def result(self, slot: Slot) -> int:
        if (value := self.read(slot)) not in self.trace.store:
            self.trace.store.put(value, _array(slot))
        return value

    def add_inside(self, module: Call) -> None:
        if any(call.kind == OPERATOR for call in module.walk()):
            for call in (call for call in module.walk() if call.kind == OPERATOR and call.outputs):
                reads = [self.read(slot) for slot in (*call.inputs, *call.parameters)]
                self._add_step(call, call.name, reads, call.outputs)
        else:
            self._add_module(module)

    def _add_module(self, module: Call) -> None:
        """With no operators recorded, a module's own code is one step before each child, and one at its end."""
        inputs = [] if _makes_a_table(module) else [slot for slot in module.inputs if slot.value in self._values]
        at_hand = [self.read(slot) for slot in (*inputs, *module.parameters)]
        for child in (*module.children, None):
            # A cache that is handed from layer to layer holds what other layers have put there.
            wanted = [slot for slot in child.inputs if not _CACHE.match(slot.key)] if child else module.outputs
            new = [slot for slot in wanted if slot.value not in self._values]
            name = f"{module.name} before {child.name}" if child else module.name
            if static := [slot for slot in new if child and _is_static(slot)]:
                at_hand += self._add_step(module, f"{name}, indices", [], static)
            if signal := [slot for slot in new if slot not in static]:
                at_hand += self._add_step(module, name, at_hand, signal)
            if child:
                self._add_module(child)
                at_hand += [self.read(slot) for slot in child.outputs]

    def _add_step(self, call: Call, name: str, reads: list[int], results: Sequence[Slot]) -> list[int]:
        trace, line = self.trace, call.detail
        if call.op == BY_HAND and not any("float" in (trace.graph.values[read].dtype or "") for read in reads):
            # Only what comes from real numbers or from a table of weights is matched, and its table is not recorded.
            table = Value("unrecorded weights", "float32", (2, 2), True, lambda: np.zeros((2, 2), np.float32))
            reads = [*reads, trace.graph.add_value(table)]
        made = [self.stored(f"{name}:{index}" if index else name, slot) for index, slot in enumerate(results)]
        scope = tuple(call.module.split(".")) if call.module else ()
        trace.scopes_are_calls = call.module is not None and line.domain != "onnx"
        is_hooked = line.domain != "onnx" and not line.canonical
        trace.operators = PYTORCH_OPERATORS if is_hooked else ONNX_OPERATORS if line.domain == "onnx" else _NO_TABLE
        domain = "aten" if trace.scopes_are_calls and is_hooked else ""
        node = Node(
            name, call.op, tuple(reads), tuple(made), scope, domain, call.settings or {}, source=source_of(call)
        )
        step = trace.add_step(node, _EFFECTS.get(line.effect, Kind.ARITHMETIC), None, call.canonical)
        if errors := [slot.approximation.error for slot in results if slot.approximation]:
            trace.inexact[step] = max(errors)
        self._note_rounding(step, call, reads, results[0])
        return made

    def _note_rounding(self, step: int, call: Call, reads: list[int], result: Slot) -> None:
        trace, bits = self.trace, integer_bits(call.precision) or _packed_bits(call)
        if call.precision and not bits and call.precision != "float32":
            trace.compute_dtypes[step] = call.precision
        if call.accumulator and call.accumulator != "float32":
            trace.accumulators[step] = call.accumulator
        if rounding := call.detail.quantization:
            weights = {int(size): float(error) for size, error in rounding["weights"].items()}
            ends = tuple(rounding["result"]) if rounding["result"] else None
            trace.quantization[step] = Quantization(rounding["label"], weights, rounding["input_step"], ends)
            return
        weights_read = (self.forms.weights[read]() for read in reads if read in self.forms.weights)
        stored = [weight for weight in weights_read if isinstance(weight, QuantizedWeight)]
        if bits or stored:
            width = bits or min(max(int(np.ptp(weight.levels.astype(int))).bit_length(), 2) for weight in stored)
            errors = {weight.levels.size: _rounding_error(weight) for weight in stored}
            label = "int8" if width in (7, 8) else f"{width}-bit"
            trace.quantization[step] = Quantization(label, errors, result=result.grid, bits=bits)


def _packed_bits(call: Call) -> int:
    """For a layer that unpacks its own matrix of integers unseen. Wider or unsigned words hold several weights."""
    matrices = [slot for slot in call.parameters if len(slot.shape) > 1 and (slot.max or 0) > 1]
    largest = max(matrices, key=lambda slot: slot.size, default=None)
    return _PACKED_BITS.get(largest.dtype, 0) if largest and call.kind == MODULE and not call.children else 0


def _quantized_weight(levels: Slot, scale: Slot, zero_point: Slot) -> QuantizedWeight:
    try:
        return QuantizedWeight(_array(levels), Grid(*(spread(_array(x), levels.shape) for x in (scale, zero_point))))
    except ValueError as error:
        raise LayerglassError(f"the capture is damaged ({error}); record it again") from error


def _rounding_error(weight: QuantizedWeight) -> float:
    """Relative to the weight's size. It depends on the integers alone, so that a wrong scale cannot excuse itself."""
    return UNIFORM_ERROR / max(float(np.sqrt(np.square(weight.levels - weight.grid.zero_point).mean())), UNIFORM_ERROR)


def _is_static(slot: Slot) -> bool:
    """Positions and masks. Taken for activations, they would be looked for in the golden, and be missed."""
    return "float" not in slot.dtype or (slot.min is not None and slot.min < MASKED_BELOW)


def _makes_a_table(module: Call) -> bool:
    """It has buffers but no weights, and takes activations only to see their dtype, as a rotary embedding does."""
    buffers = bool(module.parameters) and all(slot.detail.role != WEIGHT for slot in module.parameters)
    sizes = {slot.size for slot in module.inputs if not _is_static(slot)}
    return buffers and not module.children and sizes.isdisjoint(slot.size for slot in module.outputs)


def _array(slot: Slot) -> Array:
    """Fresh memory counts as zeros, as it does in a live run."""
    if slot.load:
        return slot.load()
    if slot.detail.role == EMPTY:
        return np.zeros(slot.shape, numpy_dtype(slot.dtype))
    raise LayerglassError(
        "the capture lacks a tensor that the replay needs; capture the golden too, and compare the two"
    )
