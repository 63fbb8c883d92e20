"""Hypotheses that a step is left out, added, or given its operands in other places."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator

import numpy as np

from layerglass.base.arrays import is_complex
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation, Replacement, Segment
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow

_ORDERED = (Op.SUB, Op.DIV, Op.POW, Op.CONCAT, Op.STACK, Op.MATMUL, Op.WHERE, Op.COMPLEX, Op.ATTENTION)
_BIAS_POSITIONS: dict[Op, tuple[int, ...]] = {Op.ADD: (0, 1), Op.LINEAR: (0, 2)}
_BIAS_POSITIONS |= dict.fromkeys((Op.CONV, Op.CONV_TRANSPOSE, Op.LAYER_NORM, Op.GROUP_NORM), (2,))
_MOST_ROOTS = 6
_MIXED_UP = ((1, 0), (0, 2, 1), (1, 0, 2), (0, 2, 3, 1), (0, 2, 1, 3))


def missing_bias(scene: Scene) -> Iterator[Guess]:
    flow = scene.golden.flow
    for operation in scene.golden.operations:
        for position in operation.weights:
            value = operation.node.inputs[position]
            if not flow.is_matrix(value) and position in _BIAS_POSITIONS.get(operation.canonical, ()):
                name = flow.values[flow.source[value]].name
                zeros = operation.with_inputs({position: np.zeros_like(operation.inputs[position])})
                text = f"The suspect does not add the golden's bias {name}."
                yield Guess("missing-bias", text, scene.golden.result_if({operation: zeros}), {"weight": name})


def missing_step(scene: Scene) -> Iterator[Guess]:
    flow = scene.golden.flow
    for operation, position in _skippable(scene.golden):
        others = [value for i, value in enumerate(operation.node.inputs) if i != position and flow.signal[value]]
        what = f"{operation.label} {operation.name}"
        if operation.canonical is Op.ADD and others:
            earlier = flow.source[others[0]] < flow.source[operation.node.inputs[position]]
            what = f"residual connection, {operation.name}" if earlier else f"branch that {operation.name} adds"
        result = scene.golden.result_if({operation: operator.itemgetter(position)})
        yield Guess("missing-step", f"The suspect leaves out the golden's {what}.", result, {"node": operation.name})


def extra_step(scene: Scene) -> Iterator[Guess]:
    for operation, position in _skippable(scene.suspect):
        result = scene.suspect.result_if({operation: operator.itemgetter(position)})
        text = f"The golden has nothing like this {operation.label}; without {operation.name} the two agree."
        yield Guess("extra-step", text, result, {"node": operation.name}, reference=scene.golden.result)


def _skippable(segment: Segment) -> Iterator[tuple[Operation, int]]:
    shapes = segment.flow.shapes
    for operation in segment.operations:
        for position in operation.signals:
            if shapes[operation.node.inputs[position]] == shapes[operation.made]:
                yield operation, position


def operand_order(scene: Scene) -> Iterator[Guess]:
    golden, flow = scene.golden, scene.golden.flow
    for operation in golden.operations:
        subject = operation.label
        operands = operation.positions(lambda flow, value: flow.real[value])
        if operation.canonical in _ORDERED:
            for first, second in itertools.combinations(operands[:4], 2):
                swapped = operation.with_inputs({first: operation.inputs[second], second: operation.inputs[first]})
                text = f"{subject} has its operands {first + 1} and {second + 1} in each other's place."
                yield Guess(
                    "operand-order", text, golden.result_if({operation: swapped}), {"operands": [first, second]}
                )
        parts = flow.outputs_of(operation.step) if operation.canonical is Op.SPLIT else []
        if operation.canonical is Op.SLICE:
            slices = (other for other in golden.operations if other.canonical is Op.SLICE)
            parts = [other.made for other in slices if other.node.inputs[0] == operation.node.inputs[0]]
        for first, second in itertools.combinations(range(len(parts)), 2):
            if second < 4 and flow.shapes[parts[first]] == flow.shapes[parts[second]]:
                values = {parts[first]: golden.tensor(parts[second]), parts[second]: golden.tensor(parts[first])}
                text = f"The parts {first + 1} and {second + 1} of {subject} are used in each other's place."
                yield Guess("operand-order", text, golden.result_if({}, values), {"parts": [first, second]})
    working = [operation for operation in golden.operations if operation.works and operation.signals == [0]]
    for early, late in itertools.pairwise(working):
        if late.node.inputs[0] == early.made and early.result.shape == early.inputs[0].shape == late.result.shape:
            result = golden.result_if({early: _on_first(late), late: _on_first(early)})
            text = f"The suspect applies {late.label} before {early.label}; the golden applies it after."
            yield Guess("step-order", text, result, {"nodes": [late.name, early.name]})


def _on_first(operation: Operation) -> Replacement:
    return lambda inputs: operation.run([inputs[0], *operation.inputs[1:]])[0]


def swapped_inputs(scene: Scene) -> Iterator[Guess]:
    golden, flow = scene.golden, scene.golden.flow
    for first, second in itertools.combinations(sorted(_roots(golden)), 2):
        if flow.shapes[first] == flow.shapes[second]:
            result = golden.result_if({}, {first: golden.tensor(second), second: golden.tensor(first)})
            names = [maker_name(flow, value) for value in (first, second)]
            if _are_parallel_layers(flow, first, second):
                text = f"The golden's {names[0]} and {names[1]} have changed places: their weights are swapped."
                yield Guess("weight-swapped", text, result, {"layers": sorted(names)})
            elif not any({first, second} <= set(operation.node.inputs) for operation in golden.operations):
                text = f"The results of the golden's {names[0]} and {names[1]} are used in each other's place."
                yield Guess("operand-order", text, result, {"nodes": names})


def wrong_input(scene: Scene) -> Iterator[Guess]:
    golden, suspect = scene.golden, scene.suspect
    for value, counterpart in itertools.product(_roots(golden), _roots(suspect)):
        own, theirs = golden.tensor(value), suspect.tensor(counterpart)
        if own.size == theirs.size and own.shape[-1:] == theirs.shape[-1:] and is_complex(own) == is_complex(theirs):
            if np.array_equal(own, theirs := theirs.reshape(own.shape).astype(own.dtype)):
                continue
            names = maker_name(suspect.flow, counterpart), maker_name(golden.flow, value)
            text = f"The suspect reads the result of {names[0]} where the golden reads that of its {names[1]}."
            details = {"suspect": names[0], "golden": names[1]}
            yield Guess("wrong-input", text, golden.result_if({}, {value: theirs}), details)


def other_layout(scene: Scene) -> Iterator[Guess]:
    """A tensor's memory is read as if its axes were in another order."""
    golden = scene.golden
    what = "gradient" if scene.backward else "tensor"
    for value in dict.fromkeys((*_roots(golden), golden.target)):
        tensor = golden.tensor(value)
        for order in (order for order in _MIXED_UP if len(order) == tensor.ndim):
            moved = tensor.transpose(order)
            inverse = tensor.reshape(moved.shape).transpose(np.argsort(order))
            is_image = order == (0, 2, 3, 1)
            for other, how in (
                (moved.reshape(tensor.shape), "stored channels-last, but read as if it were contiguous"),
                (inverse, "contiguous, but read as if it were stored channels-last"),
            ):
                if moved.shape != tensor.shape and not np.array_equal(other, tensor):
                    how = how if is_image else f"reshaped where its axes had to be transposed, by {order}"
                    text = f"The {what} of the shape {list(tensor.shape)} is in the wrong layout: {how}."
                    yield Guess("layout", text, golden.result_if({}, {value: other}), {"axes": list(order)})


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
    if operation.canonical is not Op.GATHER or len(operation.inputs) != 2:
        return False
    return operation.inputs[1].dtype.kind == "i" and operation.inputs[1].size > 0


def _roots(segment: Segment) -> list[int]:
    flow = segment.flow
    made = {value for operation in segment.operations for value in flow.outputs_of(operation.step)}
    read = (operation.node.inputs[i] for operation in segment.operations for i in operation.signals)
    return [value for value in dict.fromkeys(read) if value not in made][-_MOST_ROOTS:]


def maker_name(flow: Dataflow, value: int) -> str:
    node = flow.node_of(flow.source[value])
    return flow.values[flow.source[value]].name if node is None else ".".join(node.scope) or node.name


def before_bias(flow: Dataflow, step: int) -> int:
    if step < 0 or flow.canonical[step] is not Op.ADD or not any(map(flow.is_weight, flow.reads[step])):
        return step
    return next((flow.producer[flow.source[read]] for read in flow.reads[step] if flow.signal[read]), step)


def _are_parallel_layers(flow: Dataflow, first: int, second: int) -> bool:
    makers = [before_bias(flow, flow.producer[flow.source[value]]) for value in (first, second)]
    if min(makers) < 0 or not all(map(flow.is_layer, makers)):
        return False
    inputs = [{flow.source[read] for read in flow.reads[step] if flow.signal[read]} for step in makers]
    return inputs[0] == inputs[1]
