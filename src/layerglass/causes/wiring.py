"""Hypotheses that a step is left out, added, or given its operands in other places."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator

import numpy as np

from layerglass.arrays import is_complex
from layerglass.causes.scene import Guess, Scene, label
from layerglass.causes.segment import Operation, Replacement, Segment
from layerglass.compare.trace import Trace

_ORDERED = ("sub", "div", "pow", "cat", "concat", "stack", "matmul", "mm", "bmm", "where", "complex", "polar")
_BIASES = {"addmm": 0, "gemm": 2, "conv": 2, "convolution": 2, "convtranspose": 2, "layernorm": 2, "groupnorm": 2}
_LOOKUPS = ("embedding", "gather", "index", "indexselect")
_MOST_ROOTS = 6


def missing_bias(scene: Scene) -> Iterator[Guess]:
    trace = scene.golden.trace
    for operation in scene.golden.operations:
        for position in operation.weights:
            value = operation.node.inputs[position]
            if not trace.is_matrix(value) and (operation.family == "add" or _BIASES.get(operation.family) == position):
                name = trace.values[trace.source[value]].name
                zeros = operation.with_inputs({position: np.zeros_like(operation.inputs[position])})
                text = f"The suspect does not add the golden's bias {name}."
                yield Guess("missing-bias", text, scene.golden.result_if({operation: zeros}), {"weight": name})


def missing_step(scene: Scene) -> Iterator[Guess]:
    trace = scene.golden.trace
    for operation, position in _skippable(scene.golden):
        others = [value for i, value in enumerate(operation.node.inputs) if i != position and trace.signal[value]]
        what = f"{label(operation.op)} {operation.name}"
        if operation.family == "add" and others:
            earlier = trace.source[others[0]] < trace.source[operation.node.inputs[position]]
            what = f"residual connection, {operation.name}" if earlier else f"branch that {operation.name} adds"
        result = scene.golden.result_if({operation: operator.itemgetter(position)})
        yield Guess("missing-step", f"The suspect leaves out the golden's {what}.", result, {"node": operation.name})


def extra_step(scene: Scene) -> Iterator[Guess]:
    for operation, position in _skippable(scene.suspect):
        result = scene.suspect.result_if({operation: operator.itemgetter(position)})
        text = f"The golden has nothing like this {label(operation.op)}; without {operation.name} the two agree."
        yield Guess("extra-step", text, result, {"node": operation.name}, reference=scene.golden.result)


def _skippable(segment: Segment) -> Iterator[tuple[Operation, int]]:
    shapes = segment.trace.shapes
    for operation in segment.operations:
        for position in operation.signals:
            if shapes[operation.node.inputs[position]] == shapes[operation.made]:
                yield operation, position


def operand_order(scene: Scene) -> Iterator[Guess]:
    golden, trace = scene.golden, scene.golden.trace
    for operation in golden.operations:
        subject = label(operation.op)
        operands = operation.positions(lambda trace, value: trace.real[value])
        if operation.family in _ORDERED or "attention" in operation.family:
            for first, second in itertools.combinations(operands[:4], 2):
                swapped = operation.with_inputs({first: operation.inputs[second], second: operation.inputs[first]})
                text = f"{subject} has its operands {first + 1} and {second + 1} in each other's place."
                yield Guess(
                    "operand-order", text, golden.result_if({operation: swapped}), {"operands": [first, second]}
                )
        parts = trace.outputs_of(operation.step) if "split" in operation.family else []
        if operation.family == "slice":
            slices = (other for other in golden.operations if other.family == "slice")
            parts = [other.made for other in slices if other.node.inputs[0] == operation.node.inputs[0]]
        for first, second in itertools.combinations(range(len(parts)), 2):
            if second < 4 and trace.shapes[parts[first]] == trace.shapes[parts[second]]:
                values = {parts[first]: golden.tensor(parts[second]), parts[second]: golden.tensor(parts[first])}
                text = f"The parts {first + 1} and {second + 1} of {subject} are used in each other's place."
                yield Guess("operand-order", text, golden.result_if({}, values), {"parts": [first, second]})
    working = [operation for operation in golden.operations if operation.works and operation.signals == [0]]
    for early, late in itertools.pairwise(working):
        if late.node.inputs[0] == early.made and early.result.shape == early.inputs[0].shape == late.result.shape:
            result = golden.result_if({early: _on_first(late), late: _on_first(early)})
            text = f"The suspect applies {label(late.op)} before {label(early.op)}; the golden applies it after."
            yield Guess("step-order", text, result, {"nodes": [late.name, early.name]})


def _on_first(operation: Operation) -> Replacement:
    return lambda inputs: operation.run([inputs[0], *operation.inputs[1:]])[0]


def swapped_inputs(scene: Scene) -> Iterator[Guess]:
    golden, trace = scene.golden, scene.golden.trace
    for first, second in itertools.combinations(sorted(_roots(golden)), 2):
        if trace.shapes[first] == trace.shapes[second]:
            result = golden.result_if({}, {first: golden.tensor(second), second: golden.tensor(first)})
            names = [_maker(trace, value) for value in (first, second)]
            if _are_parallel_layers(trace, first, second):
                text = f"The golden's {names[0]} and {names[1]} have changed places: their weights are swapped."
                yield Guess("weight-swapped", text, result, {"layers": sorted(names)})
            elif not any({first, second} <= set(operation.node.inputs) for operation in golden.operations):
                text = f"The results of the golden's {names[0]} and {names[1]} are used in each other's place."
                yield Guess("operand-order", text, result, {"nodes": names})


def wrong_input(scene: Scene) -> Iterator[Guess]:
    golden, suspect = scene.golden, scene.suspect
    for value, twin in itertools.product(_roots(golden), _roots(suspect)):
        own, theirs = golden.tensor(value), suspect.tensor(twin)
        if own.size == theirs.size and own.shape[-1:] == theirs.shape[-1:] and is_complex(own) == is_complex(theirs):
            if np.array_equal(own, theirs := theirs.reshape(own.shape).astype(own.dtype)):
                continue
            names = _maker(suspect.trace, twin), _maker(golden.trace, value)
            text = f"The suspect reads the result of {names[0]} where the golden reads that of its {names[1]}."
            details = {"suspect": names[0], "golden": names[1]}
            yield Guess("wrong-input", text, golden.result_if({}, {value: theirs}), details)


def shifted_indices(scene: Scene) -> Iterator[Guess]:
    starts = [int(operation.inputs[1].min()) for operation in scene.suspect.operations if _is_lookup(operation)]
    for operation in scene.golden.operations:
        if _is_lookup(operation):
            first = int(operation.inputs[1].min())
            for shift in filter(None, dict.fromkeys((1, -1, 2, -2, *(start - first for start in (0, *starts))))):
                shifted = operation.with_inputs({1: operation.inputs[1] + shift})
                side = "past" if shift > 0 else "before"
                text = f"{operation.op} looks up rows that are {abs(shift)} {side} the golden's"
                restarts = first + shift == 0 and shift < -2
                text += ", as when positions leave out the cache's length." if restarts else "."
                yield Guess("index-shift", text, scene.golden.result_if({operation: shifted}), {"shift": shift})


def _is_lookup(operation: Operation) -> bool:
    if operation.family not in _LOOKUPS or len(operation.inputs) != 2:
        return False
    return operation.inputs[1].dtype.kind == "i" and operation.inputs[1].size > 0


def _roots(segment: Segment) -> list[int]:
    trace = segment.trace
    made = {value for operation in segment.operations for value in trace.outputs_of(operation.step)}
    read = (operation.node.inputs[i] for operation in segment.operations for i in operation.signals)
    return [value for value in dict.fromkeys(read) if value not in made][-_MOST_ROOTS:]


def _maker(trace: Trace, value: int) -> str:
    node = trace.node_of(trace.source[value])
    return trace.values[trace.source[value]].name if node is None else ".".join(node.scope) or node.name


def _before_bias(trace: Trace, step: int) -> int:
    if step < 0 or trace.steps[step].op.lower() != "add" or not any(map(trace.is_weight, trace.reads[step])):
        return step
    return next((trace.producer[trace.source[read]] for read in trace.reads[step] if trace.signal[read]), step)


def _are_parallel_layers(trace: Trace, first: int, second: int) -> bool:
    makers = [_before_bias(trace, trace.producer[trace.source[value]]) for value in (first, second)]
    if min(makers) < 0 or not all(map(trace.is_layer, makers)):
        return False
    inputs = [{trace.source[read] for read in trace.reads[step] if trace.signal[read]} for step in makers]
    return inputs[0] == inputs[1]
