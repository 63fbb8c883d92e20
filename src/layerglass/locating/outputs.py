"""Pairs the two models' outputs, and measures how far apart they are."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from layerglass.base.arrays import Array, dtype_name, is_float, is_numeric
from layerglass.base.distance import comparable, norm, ratio, without_padding
from layerglass.base.layouts import SAME_ORDER, Layout, likely_layouts
from layerglass.locating.output_kinds import holds_ids
from layerglass.runtimes.trace import GRADIENT, Trace

_POSITIONAL = re.compile(r"(gradient of )?(output|out|y|t)?[\W_]*[\d\W_]*")
_CLEARLY_ALIKE = 0.5


class OutputPair(NamedTuple):
    golden: str
    suspect: str
    layout: Layout | None
    """None if the two differ in size."""


class Outputs(NamedTuple):
    """Tensors are fetched one at a time, since the gradients of a large model are large too."""

    shapes: Mapping[str, tuple[int, ...]]
    tensor: Callable[[str], Any]

    @classmethod
    def of(cls, tensors: Mapping[str, Any]) -> Outputs:
        return cls({name: x.shape for name, x in tensors.items() if is_numeric(x)}, tensors.__getitem__)

    @classmethod
    def of_run(cls, trace: Trace) -> Outputs:
        graph = trace.graph
        values = {name: graph.values[value] for name, value in graph.outputs.items()}
        shapes: Any = {name: value.shape for name, value in values.items() if value.dtype not in (None, "object")}
        return cls(shapes, lambda name: trace.store.get(graph.outputs[name]))


def pair_outputs(golden: Outputs, suspect: Outputs, known: Mapping[str, str]) -> list[OutputPair]:
    """By `known` pairs, then by name, then by shape and value. What is left over has no partner."""
    pairs = {name: known[name] for name in golden.shapes if known.get(name) in suspect.shapes}
    for name in golden.shapes:
        if name in suspect.shapes and not _POSITIONAL.fullmatch(name) and name not in pairs.values():
            pairs.setdefault(name, name)
    taken = set(pairs.values())
    options = sorted(
        (found[0][0], abs(place - other_place), name, other)
        for place, (name, shape) in enumerate(golden.shapes.items())
        for other_place, (other, other_shape) in enumerate(suspect.shapes.items())
        if name not in pairs and other not in taken and math.prod(shape) == math.prod(other_shape) > 0
        if (found := _layouts(golden.tensor(name), suspect.tensor(other)))
    )
    # Outputs that look unlike are still partners if the models have as many, or if nothing else would be compared.
    as_many = len(golden.shapes) == len(suspect.shapes)
    for unlike, distance, name, other in options:
        positional = _by_position(name, other)
        fitting = unlike < _CLEARLY_ALIKE or not pairs or (positional and (as_many or not distance))
        if fitting and name not in pairs and other not in taken:
            pairs[name] = other
            taken.add(other)
    forward = [[name for name in side.shapes if not name.startswith(GRADIENT)] for side in (golden, suspect)]
    for name, other in zip(*forward, strict=True) if len(forward[0]) == len(forward[1]) else ():
        # Only its place names such an output, so one of another size or kind there is a wrong one.
        if name not in pairs and other not in taken and _by_position(name, other):
            pairs[name] = other
    if not pairs and len(golden.shapes) == len(suspect.shapes) == 1:
        pairs = dict(zip(golden.shapes, suspect.shapes, strict=True))
    paired = []
    for name in (name for name in golden.shapes if name in pairs):
        own, theirs = golden.tensor(name), suspect.tensor(pairs[name])
        found = likely_layouts(own, theirs) if own.size == theirs.size > 0 else []
        if own.shape == theirs.shape:
            found = [(0.0, SAME_ORDER)]  # An output with its axes swapped is a wrong output.
        paired.append(OutputPair(name, pairs[name], found[0][1] if found else None))
    return paired


def pairing_notes(golden: Outputs, suspect: Outputs, pairs: list[OutputPair]) -> list[str]:
    """What pairing by value forgives, and the code that calls the suspect may not."""
    pairs = [pair for pair in pairs if pair.layout and not pair.golden.startswith(GRADIENT)]
    places = {name: place for place, name in enumerate(suspect.shapes)}
    unnamed = [pair for pair in pairs if _by_position(pair.golden, pair.suspect)]
    notes = [
        f"The outputs come in another order: the suspect's {early.suspect} is the golden's {early.golden}."
        for early, late in itertools.pairwise(unnamed)
        if places[early.suspect] > places[late.suspect]
    ][:1]
    if reshaped := [pair for pair in pairs if golden.shapes[pair.golden] != suspect.shapes[pair.suspect]]:
        own, theirs = list(golden.shapes[reshaped[0].golden]), list(suspect.shapes[reshaped[0].suspect])
        more = f" The same goes for {len(reshaped) - 1} more." if reshaped[1:] else ""
        outcome = "was rearranged for the comparison" if math.prod(own) == math.prod(theirs) else "has no error figure"
        notes.append(
            f"The output {reshaped[0].suspect} has the shape {theirs} where the golden's is {own}, and {outcome}.{more}"
        )
    return notes


def _by_position(name: str, other: str) -> bool:
    return bool(_POSITIONAL.fullmatch(name) or _POSITIONAL.fullmatch(other))


def _layouts(own: Array, theirs: Array) -> list[tuple[float, Layout]]:
    return likely_layouts(own, theirs) if is_float(dtype_name(own.dtype)) == is_float(dtype_name(theirs.dtype)) else []


def output_errors(
    golden: Outputs, suspect: Outputs, pairs: list[OutputPair], padding: Array | None
) -> tuple[float | None, dict[str, float | None]]:
    """The error over all floating outputs together, and that of each output, by the suspect's name for it.

    The error of ids is the share of them that differ, since their sizes mean nothing.
    """
    each: dict[str, float | None] = {}
    squares = {True: [0.0, 0.0], False: [0.0, 0.0]}
    kinds = set()
    ids: list[int] = []
    for pair in pairs:
        each[pair.suspect] = None
        own, theirs = golden.tensor(pair.golden), suspect.tensor(pair.suspect)
        if pair.layout is None or own.size != theirs.size:
            continue
        theirs = pair.layout.arrange(theirs, own.shape)
        floating = own.dtype.kind not in "biu"
        if padding is not None and (real := without_padding(own, padding)) is not None:
            own, theirs = real, without_padding(theirs, padding)
        if holds_ids(own):
            changed = int((own != theirs).sum())
            each[pair.suspect] = changed / (own.size or 1)
            ids = [ids[0] + changed, ids[1] + own.size] if ids else [changed, own.size]
            continue
        own, theirs = comparable(own, theirs)
        difference, size = norm(own - theirs), norm(own)
        each[pair.suspect] = ratio(difference, size)
        squares[floating][0] += difference * difference
        squares[floating][1] += size * size
        kinds.add(floating)
    if kinds:
        return ratio(*map(math.sqrt, squares[max(kinds)])), each
    return (ratio(*ids) if ids else None), each
