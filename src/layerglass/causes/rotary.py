"""Hypotheses that a rotary position embedding pairs or turns its channels otherwise."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from layerglass.base.arrays import Array, is_complex, widened
from layerglass.base.distance import relative_error
from layerglass.base.printing import number
from layerglass.causes.rotations import Rotation
from layerglass.causes.scene import Guess, Scene, Weight
from layerglass.causes.segment import Operation, Segment
from layerglass.causes.weights import Change, weight_hypothesis
from layerglass.graph.operators import Op

_HALVES, _NEIGHBOURS = "the two halves of a head", "neighbouring channels (interleaved)"
_BACKWARDS = "The rotary embedding turns the other way."
_SWAPPED = "The rotary embedding's cosines and sines are swapped."
_SAME_TABLE = 1e-3
"""Late positions have large angles, which float32 rounds coarsely."""


def _by_halves(x: Array) -> Array:
    first, second = np.split(x, 2, -1)
    return np.concatenate((-second, first), -1)


def _by_neighbours(x: Array) -> Array:
    return np.stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape)


_PAIRINGS: dict[str, Callable[[Array], Array]] = {_HALVES: _by_halves, _NEIGHBOURS: _by_neighbours}


def other_pairing(scene: Scene) -> Iterator[Guess]:
    golden = scene.golden
    turns = {}
    for value, last in golden.spans():
        shape = golden.flow.shapes[value]
        if not last.works and shape and shape[-1] % 2 == 0 and shape[-1] > 2:
            x = widened(golden.tensor(value))
            for name, turn in _PAIRINGS.items():
                if x.any() and np.array_equal(turn(x), widened(last.result)):
                    turns[last.made], own = x, name
    if not turns:
        return
    other = _NEIGHBOURS if own == _HALVES else _HALVES
    turned = {made: _PAIRINGS[other](x) for made, x in turns.items()}
    yield _paired(own, other, golden.result_if({}, turned))
    size = next(iter(turns.values())).shape[-1]
    shapes = {x.shape for x in turns.values()}
    tables = {
        value: golden.tensor(value)
        for operation in golden.operations
        if operation.canonical is Op.MUL and operation.result.shape in shapes
        for value in golden.flow.reads[operation.step]
        if not golden.flow.signal[value] and golden.flow.real[value] and golden.flow.shapes[value][-1:] == (size,)
    }
    order = np.arange(size).reshape((2, -1) if own == _HALVES else (-1, 2)).T.ravel()
    laid_out = {value: table[..., order] for value, table in tables.items()}
    yield _paired(own, other, golden.result_if({}, turned | laid_out))
    backwards = {made: -_PAIRINGS[own](x) for made, x in turns.items()}
    yield Guess("rotary-direction", _BACKWARDS, golden.result_if({}, backwards))
    if len(tables) == 2:
        swapped = dict(zip(tables, reversed(tables.values()), strict=True))
        yield Guess("operand-order", _SWAPPED, golden.result_if({}, swapped))


def other_complex_rotation(scene: Scene) -> Iterator[Guess]:
    """The golden reads neighbouring channels as complex numbers, and multiplies them by factors of size one."""
    golden = scene.golden
    tables = {op: position for op in golden.operations if (position := _table_position(golden, op)) is not None}
    if not tables:
        return

    def with_tables(change: Callable[[Array], Array]) -> Array | None:
        return golden.result_if({op: op.with_inputs({at: change(op.inputs[at])}) for op, at in tables.items()})

    yield Guess("rotary-direction", _BACKWARDS, with_tables(np.conj))
    yield Guess("operand-order", _SWAPPED, with_tables(lambda table: 1j * table.conj()))
    turned = {}
    for operation, position in tables.items():
        x = widened(operation.inputs[1 - position])
        turns = Rotation(operation.inputs[position], interleaved=False)
        turned[operation.made] = turns.apply(x.reshape(*x.shape[:-2], -1)).reshape(x.shape)
    yield _paired(_NEIGHBOURS, _HALVES, golden.result_if({}, turned))


@weight_hypothesis
def other_base(scene: Scene, weight: Weight) -> Iterator[Change]:
    """For a complex table, with a row for each position from the first."""
    if weight.suspect is None or not is_complex(weight.golden) or np.squeeze(weight.golden).ndim != 2:
        return
    own, theirs = (_base_of(np.squeeze(table)) for table in (weight.golden, weight.suspect))
    if own and theirs and own != theirs:
        text = f"holds rotary turns for the base {number(theirs)} where the golden's is {number(own)}"
        yield Change("rotary-base", text, weight.suspect, {"golden": own, "suspect": theirs})


def _base_of(table: Array) -> float | None:
    positions, pairs = table.shape
    if not (slowest := float(np.angle(table[1, -1]))) > 0:
        return None
    base = float(f"{np.float64(slowest) ** (-pairs / (pairs - 1)):.4g}")
    angles = np.outer(np.arange(positions), base ** -(np.arange(pairs) / pairs))
    return base if relative_error(table, np.exp(1j * angles)) <= _SAME_TABLE else None


def _table_position(segment: Segment, operation: Operation) -> int | None:
    flow = segment.flow
    if operation.canonical is not Op.MUL or len(operation.inputs) != 2 or len(operation.signals) != 1:
        return None
    (position,) = operation.signals
    value, x, table = operation.node.inputs[position], operation.inputs[position], operation.inputs[1 - position]
    if not is_complex(table) or table.shape[-1:] != x.shape[-1:] or x.shape != operation.result.shape:
        return None
    moves = flow.cone([value], {flow.source[value]})
    is_viewed = any(flow.canonical[step] is Op.AS_COMPLEX for step in moves)
    return 1 - position if is_viewed and table.ndim and np.allclose(np.abs(table), 1, atol=1e-2) else None


def _paired(own: str, other: str, result: Array | None) -> Guess:
    text = f"The rotary embedding pairs {other} where the golden pairs {own}."
    return Guess("rotary-pairing", text, result, {"golden": own, "suspect": other})
