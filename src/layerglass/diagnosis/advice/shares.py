"""How much of the output error each layer's rounding makes: how far the outputs move if that layer alone rounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerglass.base.arrays import Array
from layerglass.base.distance import comparable, norm, without_padding
from layerglass.diagnosis.harm.injection import Injector
from layerglass.diagnosis.harm.places import Place, places_of
from layerglass.locating.noise.unrounded import Unrounded
from layerglass.locating.replay.log import ReplayLog
from layerglass.runtimes.low_precision import LowPrecision, Part

MOST_RUNS = 200
"""Each costs half a run of the suspect. More layers than this are measured in groups of neighbours."""


@dataclass(slots=True)
class Layer:
    part: Part
    """The part that it is named after."""
    needs: frozenset[str]
    """The parts to keep in float to be rid of its error."""
    error: float = 0.0
    """As a share of its own result."""
    energy: float = 0.0
    """The squared distance by which it moves the outputs."""
    steps: list[int] = field(default_factory=list)


def measure_layers(log: ReplayLog, low: LowPrecision, progress: Callable[[int, int], None]) -> list[Layer]:
    """Raises StepError."""
    if log.exact is None or not isinstance(exact := log.exact.suspect, Unrounded):
        return []
    padding = log.replay.padding if log.excused_padding else None
    pairs = [pair for pair in log.pairs if pair.layout and exact.real[exact.trace.graph.outputs[pair.suspect]]]
    injector = Injector(exact, [pair.suspect for pair in pairs])
    unrounded = injector.run({})
    layers = _layers(low, places_of(injector))
    size = math.ceil(len(layers) / MOST_RUNS)
    for start in range(0, len(layers), size or 1):
        progress(start, len(layers))
        group = layers[start : start + size]
        outputs = injector.run(injector.rounding(step for layer in group for step in layer.steps))
        _share_out(_energy(unrounded, outputs, padding), group)
    # Some operators have no exact form. What still sets the two models apart is theirs.
    if inexact := _layers(low, _places_that_still_round(log, exact)):
        golden = log.exact.golden.trace.outputs()
        own = {pair.suspect: golden[pair.golden] for pair in pairs}
        theirs = {p.suspect: p.layout.arrange(unrounded[p.suspect], own[p.suspect].shape) for p in pairs if p.layout}
        _share_out(_energy(own, theirs, padding), inexact)
    return layers + inexact


def _layers(low: LowPrecision, places: list[Place]) -> list[Layer]:
    layers: dict[frozenset[str], Layer] = {}
    for place in places:
        if needs := low.to_keep([place.step, *place.steps]):
            part = low.parts.get(place.step) or next(part for part in low.parts.values() if part.name in needs)
            layer = layers.setdefault(needs, Layer(part, needs))
            layer.part = max(layer.part, part, key=lambda part: part.weights)
            layer.steps += place.steps
            layer.error = max(layer.error, place.error)
    return list(layers.values())


def _places_that_still_round(log: ReplayLog, exact: Unrounded) -> list[Place]:
    replay, places = log.replay, []
    for anchor in (*replay.anchors.values(), *log.closing) if exact.kept else ():
        steps = replay.suspect.cone([anchor.counterpart], replay.taken.keys() - {anchor.counterpart})
        if anchor.error and (kept := sorted(exact.kept.intersection(steps))):
            places.append(Place(kept[-1], kept, anchor.error))
    return places


def _share_out(energy: float, layers: list[Layer]) -> None:
    for layer in layers:
        layer.energy = energy * layer.error**2 / sum(other.error**2 for other in layers)


def _energy(before: Mapping[str, Any], after: Mapping[str, Any], padding: Array | None) -> float:
    total = 0.0
    for name, first in before.items():
        second = after[name]
        if padding is not None and (real := without_padding(first, padding)) is not None:
            first, second = real, without_padding(second, padding)
        first, second = comparable(first, second)
        total += move * move if math.isfinite(move := norm(first - second)) else 0.0
    return total
