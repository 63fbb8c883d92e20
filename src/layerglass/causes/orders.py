"""The orders in which conversions mix up a weight's rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array, widened

_HEAD_SIZES = (64, 128, 32, 16, 8, 80, 96, 256, 48, 24, 12, 4)
_BLOCK_HINTS = {3: ", as when Q, K and V change places", 4: ", as when an LSTM's gates change places"}


class Order(NamedTuple):
    rows: Array
    """For each of the suspect's rows, the golden's."""
    text: str
    details: dict[str, Any]


def named_orders(length: int, thorough: bool) -> Iterator[Order]:
    rows = np.arange(length)
    for count in (2, 3, 4) if thorough else (2, 3):
        if length % count == 0 and length > count:
            for blocks in list(itertools.permutations(range(count)))[1:]:
                listed = ", ".join(str(block + 1) for block in blocks)
                text = f"with its {count} blocks in the order {listed}{_BLOCK_HINTS.get(count, '')}"
                yield Order(rows.reshape(count, -1)[list(blocks)].ravel(), text, {"blocks": list(blocks)})
    sizes = [size for size in dict.fromkeys((*_HEAD_SIZES, length)) if length % size == 0 and size % 2 == 0]
    for size in sizes if thorough else sizes[:4]:
        for shape, how in (((-1, 2, size // 2), "interleaved"), ((-1, size // 2, 2), "split into halves")):
            text = f"with the rotary pairs of each head of {size} {how}"
            if size == length:  # No heads show, so it may as well be a table of sines and cosines.
                text = f"with its {length:,} channels {how}, as with rotary pairs or sines and cosines"
            yield Order(rows.reshape(shape).transpose(0, 2, 1).ravel(), text, {"rotary": how, "head_size": size})
        if length % (3 * size) == 0 and length > 3 * size:
            for shape, how in (((3, -1, size), "grouped by head"), ((-1, 3, size), "no longer grouped by head")):
                text = f"with Q, K and V {how}, in heads of {size}"
                yield Order(rows.reshape(shape).transpose(1, 0, 2).ravel(), text, {"qkv": how, "head_size": size})
    for size in sizes if thorough else ():
        yield from _shared_heads(rows, size)


def _shared_heads(rows: Array, size: int) -> Iterator[Order]:
    """Where several query heads share a key and a value head, a group holds all of them."""
    heads = len(rows) // size
    for groups in (groups for groups in range(2, heads // 4 + 1) if heads % groups == 0):
        parts = np.split(rows, [len(rows) - 2 * groups * size, len(rows) - groups * size])
        grouped = np.concatenate([part.reshape(groups, -1) for part in parts], 1).ravel()
        for order, how in ((grouped, "grouped"), (np.argsort(grouped), "no longer grouped")):
            text = f"with Q, K and V {how} by each of {groups} shared heads of {size}"
            yield Order(order, text, {"qkv": f"{how} by shared head", "head_size": size})


def find_order(golden: Array, suspect: Array, axis: int) -> Order:
    """The likeliest order of the golden's slices along `axis`, named if it is a usual one."""
    own, theirs = (np.moveaxis(widened(x), axis, 0).reshape(x.shape[axis], -1) for x in (golden, suspect))
    directions = np.random.default_rng(0).standard_normal((own.shape[1], 8)).astype(np.float32)
    marks, other_marks = own @ directions, theirs @ directions
    rows = np.empty(len(own), np.int64)
    if len(own) <= 4096:  # The nearest of all survives rounding, which may change the order of close marks.
        rows[:] = (np.square(marks).sum(1) - 2 * other_marks @ marks.T).argmin(1)
    if len(own) > 4096 or own.shape[1] == 1:
        rows[np.argsort(other_marks[:, 0])] = np.argsort(marks[:, 0])
    for order in named_orders(len(own), thorough=True):
        if np.mean(order.rows == rows) > 0.9 and np.array_equal(marks[order.rows], marks[rows]):
            return order
    for size in (size for size in range(len(own) // 2, 1, -1) if len(own) % size == 0):
        blocks = rows.reshape(-1, size)
        if (blocks == blocks[:, :1] + np.arange(size)).all() and not (blocks[:, 0] % size).any():
            text = f"with its {len(blocks)} blocks of {size} in another order, as when heads change places"
            return Order(rows, text, {"blocks": (blocks[:, 0] // size).tolist()})
    moved = int(np.count_nonzero(rows != np.arange(len(own))))
    return Order(rows, f"with {moved:,} of its {len(own):,} slices along one axis in other places", {"moved": moved})
