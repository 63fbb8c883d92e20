"""Makes two trees of calls that can be compared one to one, from batches that are split or sharded differently."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import structs

from layerglass.base.arrays import FLOAT32_FLOOR, Array, is_float, roundoff, widened
from layerglass.base.distance import norm, relative_error
from layerglass.base.pieces import Joining, Way, best_joining, joinings
from layerglass.formats.calls import GRADIENTS, MODULE, OPERATOR, Call, CallTree, Slot
from layerglass.locating.recorded.alignment import Alignment
from layerglass.locating.recorded.mapping import Overrides
from layerglass.locating.recorded.measure import JUMP, statistics_error
from layerglass.locating.training.batches import Batch, Overlap

_ROLES = ("inputs", "outputs", "parameters")
_Key = tuple[Any, ...]


def keyed(calls: Sequence[Call]) -> Iterator[tuple[_Key, Call]]:
    """Each call, under a key that its counterparts in the run's other batches and ranks have too."""
    counts: Counter[_Key] = Counter()
    for call in (inner for top in calls for inner in (*top.walk(), top)):
        key = (call.kind, call.module, call.backward, call.outputs[0].key if call.kind == GRADIENTS else call.op)
        counts[key] += 1
        yield (*key, counts[key]), call


def _copied(calls: Sequence[Call], kinds: set[str], copies: dict[Call, Call]) -> list[Call]:
    """Without single numbers: a loss depends on the split and on its scale, and is judged by its gradient."""
    kept = []
    for call in calls:
        if call.kind in kinds or call.collective:
            copy = copies[call] = structs.replace(call, children=_copied(call.children, kinds, copies))
            copy.forward = copies.get(call.forward) if call.forward else None
            copy.inputs, copy.outputs = ([s for s in slots if s.shape] for slots in (call.inputs, call.outputs))
            is_loss = call.kind == MODULE and (call.forward or call).outputs and not call.children
            if is_loss and not any(slot.shape for slot in (call.forward or call).outputs):
                continue
            if copy.outputs or copy.children or (call.kind == MODULE and (copy.inputs or not call.backward)):
                kept.append(copy)
    return kept


def _without_inner_gradients(root: Call) -> None:
    """Level "op" has the gradients of its operators, and of the modules only those that enter the model."""
    for top in (call for call in root.children if call.backward and call.kind == MODULE):
        top.outputs = []
        for call in (*top.walk(), top):
            call.children = [inner for inner in call.children if inner.children or inner.kind != MODULE]
            if call is not top and call.kind == MODULE:
                call.inputs, call.outputs = [], []


class PairedBatch:
    """Copies of the calls of an overlap, whose tensors hold the same samples, whole."""

    def __init__(self, overlap: Overlap, overrides: Overrides, with_gradients: bool, ids: dict[Any, int]) -> None:
        """`ids` numbers the tensors of all the overlaps of one step."""
        self.overlap, self._ids = overlap, ids
        self.batches = overlap.golden, overlap.suspect
        self.is_plain = overlap.rows is None and not any(batch.twins for batch in self.batches)
        levels = [any(c.kind == OPERATOR for top in batch.calls for c in top.walk()) for batch in self.batches]
        with_operators = self.is_plain and all(levels)
        kinds = {MODULE, *[OPERATOR] * with_operators, *[GRADIENTS] * (with_gradients and overlap.rows is None)}
        self.roots: list[Call] = []
        self._twins: dict[Call, list[Call]] = {}
        for batch in self.batches:
            copies: dict[Call, Call] = {}
            self.roots.append(Call("step", MODULE, "step", "", children=_copied(batch.calls, kinds, copies)))
            if any(levels) and not with_operators:
                _without_inner_gradients(self.roots[-1])
            others = [dict(keyed(twin.calls)) for twin in batch.twins]
            for key, call in keyed(batch.calls) if others else ():
                if call in copies:
                    self._twins[copies[call]] = [other[key] for other in others if key in other]
        golden, suspect = (CallTree(root, "capture") for root in self.roots)
        self.alignment = Alignment(golden, suspect, overrides)
        self.partners = self.alignment.partners
        self._known: dict[Any, tuple[Slot, Slot] | None] = {}
        for side, root in enumerate(self.roots):
            for call in root.walk():
                self._renumber(side, call)
        for theirs, own in self.partners.items() if not self.is_plain else ():
            for role in _ROLES[::-1]:
                self._fit(own, theirs, role)

    def scale_backward(self, factor: float) -> None:
        """Takes a factor of the loss out of the suspect's gradients."""
        scaled: dict[int | None, Slot] = {}
        for root in self.roots:
            for call in (root, *root.walk()):  # An operator also reads what the forward pass saved.
                call.children = [c for c in call.children if not (c.backward and c.kind == OPERATOR)]
        for call in (call for call in self.roots[1].walk() if call.backward):
            for role in _ROLES[:2]:
                slots = getattr(call, role)
                for slot in slots:
                    if slot.value not in scaled:
                        scaled[slot.value] = _times(slot, 1 / factor, self._id(id(self), "scaled", slot.value))
                setattr(call, role, [structs.replace(scaled[slot.value], key=slot.key) for slot in slots])

    def drop_backward(self) -> None:
        for root in self.roots:
            root.children = [call for call in root.children if not call.backward]

    def _id(self, *key: Any) -> int:
        return self._ids.setdefault(key, len(self._ids))

    def _renumber(self, side: int, call: Call) -> None:
        for role in _ROLES:
            rank = self.batches[side].rank
            setattr(call, role, [structs.replace(s, value=self._id(side, rank, s.value)) for s in getattr(call, role)])

    def _fit(self, own: Call, theirs: Call, role: str) -> None:
        slots = getattr(own, role), getattr(theirs, role)
        named = {slot.key: slot for slot in slots[0]}
        pairs = [(named[slot.key], slot) for slot in slots[1] if slot.key in named]
        if not pairs and len(slots[0]) == len(slots[1]):
            pairs = list(zip(*slots, strict=True))
        fitted: list[tuple[Slot, Slot]] = []
        for pair in pairs:
            key = pair[0].value, pair[1].value
            if key not in self._known:
                pieces = [self._pieces(call, role, slot) for call, slot in zip((own, theirs), pair, strict=True)]
                has_rows = role != "parameters" and own.kind != GRADIENTS
                self._known[key] = self._fitted(pieces, (own, theirs), has_rows, role == "outputs")
            if found := self._known[key]:
                fitted.append((structs.replace(found[0], key=pair[1].key), structs.replace(found[1], key=pair[1].key)))
        for side, call in enumerate((own, theirs)):
            setattr(call, role, [pair[side] for pair in fitted])

    def _pieces(self, call: Call, role: str, slot: Slot) -> list[Slot]:
        others = (other for twin in self._twins.get(call, ()) for other in getattr(twin, role))
        return [slot, *(other for other in others if other.key == slot.key)]

    def _fitted(
        self, pieces: list[list[Slot]], calls: tuple[Call, Call], has_rows: bool, is_result: bool
    ) -> tuple[Slot, Slot] | None:
        """None if the two cannot be laid side by side."""
        value = pieces[0][0].value, pieces[1][0].value
        if has_rows and self.overlap.rows is not None:
            cut = _cut_to_overlap(pieces, self.overlap, calls[0].backward)
            if cut is None:
                return None
            pieces = cut
            value = (*value, id(self))  # type: ignore[assignment]
        if len(pieces[0]) == len(pieces[1]) == 1:
            joined: tuple[Slot, Slot] | None = pieces[0][0], pieces[1][0]
        else:
            joined = _joined(pieces, _bias_of(calls[0]) if is_result else None)
        if joined is None or joined[0].size != joined[1].size:
            return None
        own, theirs = (
            structs.replace(slot, value=self._id(side, *value, "fitted")) for side, slot in enumerate(joined)
        )
        return own, theirs


def _bias_of(call: Call) -> Array | None:
    return next((widened(slot.load()) for slot in call.parameters if slot.key == "bias" and slot.load), None)


def _cut_to_overlap(pieces: list[list[Slot]], overlap: Overlap, backward: bool) -> list[list[Slot]] | None:
    shapes, counts = [side[0].shape for side in pieces], overlap.counts
    if len(shapes[0]) != len(shapes[1]) or not all(slot.load for side in pieces for slot in side):
        return None
    samples = [batch.samples.shape for batch in (overlap.golden, overlap.suspect)]  # type: ignore[union-attr]
    lengths = [math.prod(shape[:2]) // count for shape, count in zip(samples, counts, strict=True)]
    axes = list(zip(*shapes, strict=True))
    axis = next((at for at, sizes in enumerate(axes) if sizes == counts), None)
    folds = [1, 1]
    if axis is None and axes[0][0] % counts[0] == 0 == axes[0][1] % counts[1]:  # Folded with tokens or heads.
        folds = [size // count for size, count in zip(axes[0], counts, strict=True)]
        axis = 0 if all(folds) and (folds[0] == folds[1] or folds == lengths) else None
    if axis is None and backward:  # All the samples add to the gradient of what they share, such as positions.
        return None

    def cut(side: int, load: Callable[[], Array]) -> Array:
        array = load()
        if axis is not None:
            array = array if folds == [1, 1] else array.reshape(counts[side], folds[side], *array.shape[1:])
            array = array.take(overlap.rows[side], axis)  # type: ignore[index]
        padded = [
            at for at, sizes in enumerate(axes) if list(sizes) == lengths and at != axis and lengths[0] != lengths[1]
        ]
        padded = (
            [1] if folds == lengths != [lengths[0]] * 2 else padded if folds == [1, 1] else [at + 1 for at in padded]
        )
        kept = slice(-min(lengths), None) if overlap.pads_left else slice(min(lengths))
        return array[tuple(kept if at in padded else slice(None) for at in range(array.ndim))]

    found = [
        [_computed(slot, functools.partial(cut, side, slot.load)) for slot in slots]  # type: ignore[arg-type]
        for side, slots in enumerate(pieces)
    ]
    if folds != [1, 1] and found[0][0].shape == found[1][0].shape:
        # The other axis may be the outer one, or a router may have sorted the tokens.
        is_unrelated = relative_error(found[0][0].load(), found[1][0].load()) > 0.5  # type: ignore[misc]
        return None if is_unrelated and not backward and is_float(found[0][0].dtype) else found
    return found


def _joined(pieces: list[list[Slot]], bias: Array | None) -> tuple[Slot, Slot] | None:
    """Each side's tensor, put together from its ranks."""
    if len(pieces[0]) > 1 and len(pieces[1]) > 1:
        return (pieces[0][0], pieces[1][0]) if pieces[0][0].shape == pieces[1][0].shape else None
    side = int(len(pieces[1]) > 1)
    whole, parts = pieces[1 - side][0], pieces[side]
    ways = joinings(whole.shape, [part.shape for part in parts])
    is_copied = ways and ways[0].way is Way.COPIES and len({(p.max, p.min, p.mean, p.norm) for p in parts}) == 1
    if not ways:
        return None
    if not all(slot.load for slot in (whole, *parts)):
        joined = parts[0] if is_copied else pooled_slot(parts, whole.shape) if ways[0].way is Way.SLICES else None
    else:
        joined = _best(whole, parts, bias if side else None, bool(is_copied))
    return None if joined is None else (whole, joined) if side else (joined, whole)


def _best(whole: Slot, parts: list[Slot], bias: Array | None, is_copied: bool) -> Slot | None:
    if is_copied:  # A sum of equal terms would hide a factor of the world size.
        return parts[0]
    expected, arrays = whole.load(), [part.load() for part in parts]  # type: ignore[misc]
    found = best_joining(expected, arrays)
    assert found
    if bias is not None and expected.shape == arrays[0].shape and expected.shape[-1:] == bias.shape:
        unbiased = relative_error(expected, Joining(Way.SUM).join(arrays, whole.shape) + bias)
        if found.error > JUMP * unbiased and found.error > max(FLOAT32_FLOOR, roundoff(parts[0].dtype)):
            return None  # The bias is added once the ranks' terms have been, and the next call shows whether it is.
    if found.joining.way is Way.COPIES:
        return max(parts, key=lambda part: relative_error(expected, part.load()))  # type: ignore[misc]
    return _computed(parts[0], lambda: found.joining.join([part.load() for part in parts], whole.shape))  # type: ignore[misc]


def _computed(like: Slot, load: Callable[[], Array]) -> Slot:
    """The array is made again when it is needed, so that a step's tensors are never all in memory."""
    array = load()
    slot = structs.replace(like, shape=array.shape, load=load, max=None, min=None, mean=None, norm=None)
    if array.size:
        flat = widened(array).reshape(-1)
        slot.max, slot.min, slot.mean, slot.norm = float(flat.max()), float(flat.min()), float(flat.mean()), norm(flat)
    return slot


def _times(slot: Slot, factor: float, value: int) -> Slot:
    scaled, load = structs.replace(slot, value=value), slot.load
    for name in ("max", "min", "mean", "norm"):
        setattr(scaled, name, None if getattr(slot, name) is None else getattr(slot, name) * factor)
    scaled.load = load and (lambda: widened(load()) * factor)
    return scaled


def pooled_slot(parts: Sequence[Slot], shape: tuple[int, ...]) -> Slot | None:
    """The statistics of several tensors, taken as one."""
    parts = [part for part in parts if part.size]
    rows = np.array([[part.max, part.min, part.mean, part.norm, part.size] for part in parts], np.float64)
    if not parts or any(part.max is None for part in parts) or rows[:, 4].sum() != math.prod(shape):
        return None
    high, low, mean, size, count = rows.T
    figures = float(high.max()), float(low.min()), float(mean @ count / count.sum()), math.hypot(*size)
    return Slot(parts[0].key, parts[0].dtype, shape, *figures, value=parts[0].value, detail=parts[0].detail)


def pooled_batch(batches: Sequence[Batch], other: Sequence[Batch]) -> Batch:
    """One batch that stands for all, where only statistics were recorded. `other` are the other run's."""
    rest = [dict(keyed(batch.calls)) for batch in batches[1:]]
    others = [dict(keyed(batch.calls)) for batch in other]
    twins = [
        pooled_batch([batch.twins[at] for batch in batches], other) for at in range(min(len(b.twins) for b in batches))
    ]
    copies: dict[Call, Call] = {}
    pooled = Batch(batches[0].rank, _copied(batches[0].calls, {MODULE}, copies), twins)
    for key, call in keyed(batches[0].calls):
        for role in _ROLES[:2] if call in copies else ():
            slots = []
            for slot in getattr(copies[call], role):
                parts = [
                    slot,
                    *(s for calls in rest if key in calls for s in getattr(calls[key], role) if s.key == slot.key),
                ]
                theirs = [s for calls in others if key in calls for s in getattr(calls[key], role) if s.key == slot.key]
                # What does not depend on the samples, such as positions, is the same in every batch.
                is_shared = any(
                    side[1:] and not any(statistics_error(side[0], s) for s in side[1:]) for side in (parts, theirs)
                )
                if not is_shared and (joined := pooled_slot(parts, (sum(part.size for part in parts),))):
                    slots.append(joined)
                elif is_shared and not call.backward and all(s.shape == slot.shape for s in theirs):
                    slots.append(slot)
            sizes = {
                s.key: sum(
                    t.size for calls in others if key in calls for t in getattr(calls[key], role) if t.key == s.key
                )
                for s in slots
            }
            is_top = call in batches[0].calls and not call.backward and role == "inputs"
            setattr(
                copies[call],
                role,
                [
                    s
                    for s in slots
                    if is_top
                    or len(s.shape) > 1
                    or not sizes[s.key]
                    or twins
                    or other[0].twins
                    or sizes[s.key] == s.size
                ],
            )
    return pooled
