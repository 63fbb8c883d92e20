"""Hypotheses that one number differs: an epsilon, a scale, an exponent, a slope or a bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import MASKED_BELOW, gain
from layerglass.base.printing import number
from layerglass.causes.number_fit import fit
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation, Segment
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op, Setting
from layerglass.runtimes.dataflow import Dataflow

_SCALAR_SETTINGS = (Setting.OPERAND, Setting.MINIMUM, Setting.MAXIMUM)
_IDLE_SETTINGS = (Setting.MOMENTUM, Setting.PROBABILITY)
_ROLES = {Op.MUL: "scale", Op.DIV: "divisor", Op.POW: "exponent", Op.ADD: "offset", Op.SUB: "offset"}
_ROOTS = {Op.SQRT, Op.RSQRT, Op.POW}
_EXPONENTS = (2.0, 3.0, 4.0, 1.0)  # No fit finds these, since a negative number has no powers in between.
_MOST_SCALARS = 10
_STEPS_TO_EPSILON = 3
_STEPS_TO_SOFTMAX = 12


@dataclass(frozen=True, slots=True)
class Scalar:
    """A single number that a step computes with."""

    operation: Operation
    place: str | int
    """A setting's name, or an input's position."""
    value: float
    role: str


def other_number(scene: Scene) -> Iterator[Guess]:
    """The numbers that the suspect holds come first, since those need no fitting."""
    own = scalars(scene.golden)
    theirs = scalars(scene.suspect) + _epsilons_after(scene.suspect) + _recorded_epsilons(scene.suspect)
    close = 1e-3 if scene.rounds else 1e-6

    def count(among: list[Scalar], value: float) -> int:
        return sum(math.isclose(scalar.value, value, rel_tol=close) for scalar in among)

    groups: dict[tuple[float, str], list[Scalar]] = {}
    for scalar in own:
        if count(theirs, scalar.value) != count(own, scalar.value):
            groups.setdefault((scalar.value, scalar.role), []).append(scalar)
    sets = [*groups.values(), *([scalar] for group in groups.values() if group[1:] for scalar in group)][:_MOST_SCALARS]
    foreign = [scalar for scalar in theirs if count(own, scalar.value) < count(theirs, scalar.value)]
    for group in sets:
        held = [_short(scalar.value) for scalar in foreign if scalar.role == group[0].role]
        for value in dict.fromkeys((*held, *(_EXPONENTS if group[0].role == "exponent" else ()))):
            yield _guess(scene, group, value, number(value), _with(scene, group, value))
    for group in sets:
        start = group[0].value
        probe = max(1e-4, 3 * start) if group[0].role == "epsilon" else 0.9 * start if start else 0.1
        if found := fit(scene, lambda value, group=group: _with(scene, group, value), start, probe):  # type: ignore[misc]
            yield _guess(scene, group, found.value, found.text, found.result)


def extra_factor(scene: Scene) -> Iterator[Guess]:
    """Only if the suspect holds that number. A factor from nowhere is a pattern, and no cause."""
    factor = gain(scene.golden.result, scene.suspect.result)
    for scalar in scalars(scene.suspect):
        if scalar.role in ("scale", "divisor") and scalar.value:
            held = _short(scalar.value) ** (1 if scalar.role == "scale" else -1)
            if math.isclose(held, factor, rel_tol=0.05):
                what = "gradient" if scene.backward else "result"
                verb = "multiplies" if scalar.role == "scale" else "divides"
                text = f"{scalar.operation.op} {verb} the {what} by {number(_short(scalar.value))}, unlike the golden."
                yield Guess("scale", text, widened(scene.golden.result) * held, {"golden": 1.0, "suspect": held})


def _epsilons_after(segment: Segment) -> list[Scalar]:
    """A tiny epsilon changes the variance by less than rounding, so a scene may end just before it is added."""
    flow, value = segment.flow, segment.target
    operations: list[Operation] = []
    while len(operations) < _STEPS_TO_EPSILON and len(flow.consumers[value]) == 1:
        operations.append(Operation(segment, flow.consumers[value][0]))
        value = operations[-1].made
    sums = [operation for operation in operations if operation.canonical is Op.ADD]
    return [scalar for scalar in scalars(segment, sums) if scalar.role == "epsilon"]


def _recorded_epsilons(segment: Segment) -> list[Scalar]:
    """A captured step has no settings to change, but it may have noted those that it ran with."""
    return [
        Scalar(operation, name, value, "epsilon")
        for operation in segment.operations
        for name, value in ({} if operation.takes_settings else operation.node.attributes).items()
        if name in ("eps", "epsilon") and isinstance(value, float)
    ]


def scalars(segment: Segment, operations: list[Operation] | None = None) -> list[Scalar]:
    found = []
    for operation in segment.operations if operations is None else operations:
        places: dict[str | int, float] = {}
        for name, setting in (operation.defaults | operation.settings).items():
            meaning = operation.table.setting(name)
            whole = type(setting) is int and meaning in _SCALAR_SETTINGS
            if (isinstance(setting, float) or whole) and meaning not in _IDLE_SETTINGS:
                places[name] = float(setting)
        if operation.works and segment.flow.real[operation.made]:
            places.update({i: float(widened(operation.inputs[i]).item()) for i in operation.positions(_is_scalar)})
            scale = operation.name_of(Setting.SCALE) if operation.canonical is Op.ATTENTION else None
            if scale and operation.setting(Setting.SCALE) is None:
                places[scale] = operation.inputs[0].shape[-1] ** -0.5
            found += [
                Scalar(operation, place, value, _role(segment.flow, operation, place, value))
                for place, value in places.items()
                if not math.isnan(value)
            ]
    return found


def _is_scalar(flow: Dataflow, value: int) -> bool:
    return flow.sizes[value] == 1 and flow.real[value] and not (flow.signal[value] or flow.is_complex(value))


def _short(value: float) -> float:
    """The shortest decimal that gives the same float32."""
    return float(str(np.float32(value)))


def _role(flow: Dataflow, operation: Operation, place: str | int, value: float) -> str:
    readers = {flow.canonical[step] for step in flow.consumers[operation.made]}
    op, meaning = operation.canonical, operation.table.setting(place) if isinstance(place, str) else None
    if value < MASKED_BELOW:
        return "mask value"
    if meaning is Setting.EPSILON or (op is Op.ADD and 0 <= value <= 0.1 and readers & _ROOTS):
        return "epsilon"
    if op is Op.CLIP:
        return "lower bound" if place == 1 or meaning is Setting.MINIMUM else "upper bound"
    if op is Op.LEAKY_RELU:
        return "slope"
    if isinstance(place, str) and meaning not in _SCALAR_SETTINGS:
        return "scale" if meaning is Setting.SCALE else place
    return _ROLES.get(op, "constant")


def _with(scene: Scene, group: list[Scalar], value: float) -> Array | None:
    replaced = {}
    for scalar in group:
        operation = scalar.operation
        if isinstance(scalar.place, str):
            replaced[operation] = operation.with_settings({scalar.place: value})
        else:
            replaced[operation] = operation.with_inputs(
                {scalar.place: np.full_like(operation.inputs[scalar.place], value)}
            )
    return scene.golden.result_if(replaced)


def _guess(scene: Scene, group: list[Scalar], value: float, text: str, result: Array | None) -> Guess:
    scalar = group[0]
    own, role = _short(scalar.value), scalar.role
    subject = scalar.operation.label
    flow = scene.golden.flow
    # Exporters split the scale between queries and keys.
    halves = [other for other in scalars(scene.golden) if (other.value, other.role) == (scalar.value, role)]
    whole = len(halves) == 2 or not _may_be_half(flow, scalar)
    parts = halves if _may_be_half(flow, scalar) else group
    if role in ("scale", "divisor") and value and own and whole and _all_scale_scores(flow, parts):
        sign = 1 if role == "scale" else -1
        own, value = own ** (sign * len(parts)), (value ** len(group) * own ** (len(parts) - len(group))) ** sign
        about = "about " if text.startswith("about") else ""
        sentence = f"Attention scales its scores by {about}{_as_root(value)} where the golden uses {_as_root(own)}."
        return Guess("scale", sentence, result, {"golden": own, "suspect": value})
    if role == "epsilon" and scalar.operation.canonical is Op.ADD:
        subject = "The normalization"
    elif role in ("scale", "divisor", "offset", "constant") and isinstance(scalar.place, int):
        subject = scene.operator
    kind = {"epsilon": "epsilon", "scale": "scale", "divisor": "scale"}.get(role, "constant")
    name = role if role == "epsilon" else f"the {role}"
    sentence = f"{subject} uses {name} {text} where the golden uses {number(own)}."
    return Guess(kind, sentence, result, {"setting": role, "golden": own, "suspect": value})


def _may_be_half(flow: Dataflow, scalar: Scalar) -> bool:
    """The factor comes before the product, where it may be only the queries' or the keys' half of the scale."""
    return scalar.operation.canonical is not Op.ATTENTION and not _follows_product(flow, scalar.operation)


def _follows_product(flow: Dataflow, operation: Operation) -> bool:
    maker = flow.producer[flow.source[flow.reads[operation.step][0]]]
    return maker != ABSENT and _may_give_scores(flow, maker)


def _may_give_scores(flow: Dataflow, step: int) -> bool:
    """A product, other than that of two matrices of which one is a weight."""
    is_projection = flow.is_layer(step) and len(flow.shapes[flow.outputs_of(step)[0]]) == 2
    return flow.canonical[step] in (Op.MATMUL, Op.EINSUM) and not is_projection


def _all_scale_scores(flow: Dataflow, group: list[Scalar]) -> bool:
    return all(scales_scores(flow, scalar.operation) for scalar in group)


def scales_scores(flow: Dataflow, operation: Operation, after_product: bool = False) -> bool:
    """`after_product` says that the operation is known to come after any product."""
    if operation.canonical is Op.ATTENTION:
        return True
    frontier, products = {operation.made}, 0
    for _ in range(_STEPS_TO_SOFTMAX):
        steps = {step for value in frontier for step in flow.consumers[value] if not flow.is_layer(step)}
        products += any(_may_give_scores(flow, step) for step in steps)
        if any(flow.canonical[step] is Op.SOFTMAX for step in steps):
            return after_product or bool(products) or _follows_product(flow, operation)
        frontier = {value for step in steps for value in flow.outputs_of(step)}
    return False


def _as_root(scale: float) -> str:
    size = scale**-2
    whole = round(size)
    return f"{scale:.4g} (1/√{whole})" if whole > 1 and abs(size - whole) < 2e-4 * whole else f"{scale:.4g}"
