"""Groups the steps that round into the places that a user would look for."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from layerglass.base.arrays import FLOAT32_ROUNDOFF, roundoff
from layerglass.diagnosis.harm.injection import Injector, quantizes_dynamically
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import CONVERSIONS, Dataflow

_LONGEST_QUANTIZER = 8
"""Steps between a rounding to integers and the product that reads them: a zero point, a range, casts and reshapes."""


@dataclass(slots=True, eq=False)
class Place:
    """An operator, with the conversions that round for it. The calls of one line of code are one place."""

    step: int
    """The one that it is named after."""
    steps: list[int] = field(default_factory=list)
    """Those that round."""
    error: float = 0.0
    """The largest of their errors, each as a share of its own result."""


def places_of(injector: Injector) -> list[Place]:
    """In execution order."""
    flow, places = injector.rounded, dict[Hashable, Place]()
    for step, size in injector.sizes.items():
        node = flow.steps[owner := _owner(flow, step)]
        place = places.setdefault((node.scope, node.source, node.op) if node.source else owner, Place(owner))
        place.steps.append(step)
        place.error = max(place.error, size)
    return list(places.values())


def precision_of(flow: Dataflow, place: Place) -> str:
    trace = flow.trace
    static = [read for step in place.steps for read in flow.reads[step] if not flow.signal[read]]
    steps = [*place.steps, *flow.cone(static, (), static=True)]
    labels = [trace.quantization[step].label for step in steps if step in trace.quantization]
    labels += [flow.by_hand[step] for step in steps if step in flow.by_hand]
    if labels:
        return min(labels, key=lambda label: label == "integers")
    dtypes = [flow.values[value].dtype for step in steps for value in (*flow.reads[step], *flow.outputs_of(step))]
    if {"int8", "uint8"}.intersection(dtypes) and flow.canonical[place.step] is Op.GATHER:
        return "int8"  # A table whose rows are dequantized only after they are looked up.
    dtypes += [declared.get(step) for step in place.steps for declared in (trace.compute_dtypes, trace.accumulators)]
    return max((x for x in dtypes if x and roundoff(x) > FLOAT32_ROUNDOFF), key=roundoff, default="float32")


def _owner(flow: Dataflow, step: int) -> int:
    """A quantizer with a stored scale belongs to the step whose result it rounds. Others serve the next product."""
    op, made = flow.canonical[step], flow.outputs_of(step)[0]
    if op is Op.QUANTIZE and made in flow.trace.grids:
        choices = [_maker(flow, step), _reader(flow, step)]
    elif quantizes_dynamically(flow, step) or (op in (Op.ROUND, Op.CLIP) and flow.by_hand and flow.signal[made]):
        choices = [_next_product(flow, step)]
    elif op is Op.CAST:
        reader = _reader(flow, step)
        is_near = reader is not None and flow.steps[reader].scope == flow.steps[step].scope
        choices = [reader] if is_near else [_maker(flow, step), reader]
    else:
        choices = []
    return next((choice for choice in choices if choice is not None), step)


def _maker(flow: Dataflow, step: int) -> int | None:
    """The last step before it that computes or joins."""
    while flow.reads[step] and (step := flow.producer[flow.reads[step][0]]) != ABSENT:
        joins = flow.canonical[step] in (Op.CONCAT, Op.STACK)
        if joins or (flow.works[step] and flow.canonical[step] not in CONVERSIONS):
            return step
    return None


def _reader(flow: Dataflow, step: int) -> int | None:
    """The first step after it that computes."""
    while readers := flow.consumers[flow.outputs_of(step)[0]]:
        step = readers[0]
        if flow.works[step] and flow.canonical[step] not in CONVERSIONS:
            return step
    return None


def _next_product(flow: Dataflow, step: int) -> int | None:
    for _ in range(_LONGEST_QUANTIZER):
        if not (readers := flow.consumers[flow.outputs_of(step)[0]]):
            break
        if flow.is_product(step := readers[0]):
            return step
    return None
