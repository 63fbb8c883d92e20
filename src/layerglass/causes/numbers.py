"""Hypotheses that one number differs: an epsilon, a scale, an exponent, a slope or a bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import MASKED_BELOW, gain
from layerglass.causes.fitting import fit
from layerglass.causes.scene import Guess, Scene, label, number
from layerglass.causes.segment import Operation, Segment, family_of
from layerglass.runtimes.dataflow import Dataflow

_DEFAULTS: dict[str, dict[str, float]] = {
    **{op: {"epsilon": 1e-5} for op in ("LayerNormalization", "BatchNormalization", "InstanceNormalization")},
    **{op: {"epsilon": 1e-5} for op in ("GroupNormalization", "RMSNormalization", "SimplifiedLayerNormalization")},
    "LeakyRelu": {"alpha": 0.01},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
}
_SCALAR_SETTINGS = ("other", "exponent", "min", "max", "min_val", "max_val", "value")
_IDLE_SETTINGS = ("momentum", "dropout_p", "p")
_ROLES = {"mul": "scale", "div": "divisor", "pow": "exponent", "add": "offset", "sub": "offset"}
_ROOTS = ("sqrt", "rsqrt", "pow")
_PRODUCTS = ("bmm", "matmul", "einsum")
_EXPONENTS = (2.0, 3.0, 4.0, 1.0)  # No fit finds these, since a negative number has no powers in between.
_MOST_KNOBS = 10
_STEPS_TO_SOFTMAX = 12


@dataclass(frozen=True, slots=True)
class Knob:
    operation: Operation
    place: str | int
    """A setting's name, or an input's position."""
    value: float
    role: str


def other_number(scene: Scene) -> Iterator[Guess]:
    """The numbers that the suspect holds come first, since those need no fitting."""
    own, theirs = knobs(scene.golden), knobs(scene.suspect)
    close = 1e-3 if scene.rounds else 1e-6

    def count(among: list[Knob], value: float) -> int:
        return sum(math.isclose(knob.value, value, rel_tol=close) for knob in among)

    groups: dict[tuple[float, str], list[Knob]] = {}
    for knob in own:
        if count(theirs, knob.value) != count(own, knob.value):
            groups.setdefault((knob.value, knob.role), []).append(knob)
    sets = [*groups.values(), *([knob] for group in groups.values() if group[1:] for knob in group)][:_MOST_KNOBS]
    foreign = [knob for knob in theirs if count(own, knob.value) < count(theirs, knob.value)]
    for group in sets:
        held = [_short(knob.value) for knob in foreign if knob.role == group[0].role]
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
    for knob in knobs(scene.suspect):
        if knob.role in ("scale", "divisor") and knob.value:
            held = _short(knob.value) ** (1 if knob.role == "scale" else -1)
            if math.isclose(held, factor, rel_tol=0.05):
                what = "gradient" if scene.backward else "result"
                verb = "multiplies" if knob.role == "scale" else "divides"
                text = f"{knob.operation.op} {verb} the {what} by {number(_short(knob.value))}, unlike the golden."
                yield Guess("scale", text, widened(scene.golden.result) * held, {"golden": 1.0, "suspect": held})


def knobs(segment: Segment) -> list[Knob]:
    found = []
    for operation in segment.operations:
        places: dict[str | int, float] = {}
        for name, setting in (_DEFAULTS.get(operation.op, {}) | operation.settings).items():
            whole = type(setting) is int and name in _SCALAR_SETTINGS
            if (isinstance(setting, float) or whole) and name not in _IDLE_SETTINGS:
                places[name] = float(setting)
        if operation.works and segment.flow.real[operation.made]:
            places.update({i: float(widened(operation.inputs[i]).item()) for i in operation.positions(_is_scalar)})
            if "scale" in operation.settings and operation.settings["scale"] is None and "attention" in operation.op:
                places["scale"] = operation.inputs[0].shape[-1] ** -0.5
            found += [
                Knob(operation, place, value, _role(segment.flow, operation, place, value))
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
    readers = {family_of(flow.steps[step].op) for step in flow.consumers[operation.made]}
    if value < MASKED_BELOW:
        return "mask value"
    if "eps" in str(place) or (operation.family == "add" and 0 <= value <= 0.1 and readers.intersection(_ROOTS)):
        return "epsilon"
    if operation.family in ("clip", "clamp", "clampmin", "clampmax", "hardtanh"):
        return "lower bound" if place in (1, "min", "min_val") else "upper bound"
    if operation.family == "leakyrelu":
        return "slope"
    if isinstance(place, str) and place not in _SCALAR_SETTINGS:
        return place
    return _ROLES.get(operation.family, "constant")


def _with(scene: Scene, group: list[Knob], value: float) -> Array | None:
    replaced = {}
    for knob in group:
        operation = knob.operation
        if isinstance(knob.place, str):
            replaced[operation] = operation.with_settings({knob.place: value})
        else:
            replaced[operation] = operation.with_inputs({knob.place: np.full_like(operation.inputs[knob.place], value)})
    return scene.golden.result_if(replaced)


def _guess(scene: Scene, group: list[Knob], value: float, text: str, result: Array | None) -> Guess:
    knob = group[0]
    own, role = _short(knob.value), knob.role
    subject = label(knob.operation.op)
    flow = scene.golden.flow
    # Exporters split the scale between queries and keys.
    halves = [other for other in knobs(scene.golden) if (other.value, other.role) == (knob.value, role)]
    whole = len(halves) == 2 or not _may_be_half(flow, knob)
    parts = halves if _may_be_half(flow, knob) else group
    if role in ("scale", "divisor") and value and own and whole and _all_scale_scores(flow, parts):
        sign = 1 if role == "scale" else -1
        own, value = own ** (sign * len(parts)), (value ** len(group) * own ** (len(parts) - len(group))) ** sign
        about = "about " if text.startswith("about") else ""
        sentence = f"Attention scales its scores by {about}{_as_root(value)} where the golden uses {_as_root(own)}."
        return Guess("scale", sentence, result, {"golden": own, "suspect": value})
    if role == "epsilon" and knob.operation.family == "add":
        subject = "The normalization"
    elif role in ("scale", "divisor", "offset", "constant") and isinstance(knob.place, int):
        subject = scene.operator
    kind = {"epsilon": "epsilon", "scale": "scale", "divisor": "scale"}.get(role, "constant")
    name = role if role == "epsilon" else f"the {role}"
    sentence = f"{subject} uses {name} {text} where the golden uses {number(own)}."
    return Guess(kind, sentence, result, {"setting": role, "golden": own, "suspect": value})


def _may_be_half(flow: Dataflow, knob: Knob) -> bool:
    """The factor comes before the product, where it may be only the queries' or the keys' half of the scale."""
    maker = flow.node_of(flow.source[flow.reads[knob.operation.step][0]])
    return "attention" not in knob.operation.family and not (maker and family_of(maker.op) in _PRODUCTS)


def _all_scale_scores(flow: Dataflow, group: list[Knob]) -> bool:
    return all(_scales_scores(flow, knob.operation) for knob in group)


def _scales_scores(flow: Dataflow, operation: Operation) -> bool:
    if "attention" in operation.family:
        return True
    frontier, products = {operation.made}, 0
    for _ in range(_STEPS_TO_SOFTMAX):
        steps = {step for value in frontier for step in flow.consumers[value] if not flow.is_layer(step)}
        families = {family_of(flow.steps[step].op) for step in steps}
        products += bool(families.intersection(_PRODUCTS))
        if any("softmax" in family for family in families):
            maker = flow.node_of(flow.source[flow.reads[operation.step][0]])
            return bool(products) or (maker is not None and family_of(maker.op) in _PRODUCTS)
        frontier = {value for step in steps for value in flow.outputs_of(step)}
    return False


def _as_root(scale: float) -> str:
    size = scale**-2
    whole = round(size)
    return f"{scale:.4g} (1/√{whole})" if whole > 1 and abs(size - whole) < 2e-4 * whole else f"{scale:.4g}"
