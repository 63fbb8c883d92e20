"""Scans a file of events, in TensorBoard's dialect or MindSpore's.

Protobuf decodes one scalar event, and all events that have the same bytes apart from time, step, tag and value are
then read as columns of a table. Whatever is left goes through protobuf one by one.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from layerglass.base.arrays import Array
from layerglass.formats.logs import records
from layerglass.formats.logs.index import Index, Points, by_code
from layerglass.formats.logs.records import HEADER, Records, column

LoneScalar = Callable[[bytes], "tuple[bytes, float] | None"]
"""The tag and value of an event that holds one scalar and nothing else."""

_START = re.compile(rb"\x09.{8}\x10([\x80-\xff]{0,8}[\x00-\x7f])\x2a", re.DOTALL)  # Time, step, summary.
_FEWEST_ROWS = 24
_MOST_MISSES = 6
_PROBE = 1234.567138671875  # A float32 with no zero byte.


class _Layout(NamedTuple):
    step: range
    tag: range
    value: range


def scan(block: bytes, index: Index, add: Callable[[bytes, int, Index], None], lone: LoneScalar | None = None) -> int:
    groups, left, end, skipped = records.split(block)
    for group in groups:
        rest = group if lone is None else _add_alike(group, lone, index)
        left += [(start, rest.payload(row)) for row, start in enumerate(rest.starts.tolist())]
    for start, payload in sorted(left):
        try:
            add(payload, index.offset + start, index)
        except (DecodeError, ValueError, RecursionError):
            skipped += len(payload) + records.FRAME
    index.skipped += skipped
    return end


def _add_alike(group: Records, lone: LoneScalar, index: Index) -> Records:
    """Returns the records that fit no layout."""
    misses = 0
    while len(group.rows) >= _FEWEST_ROWS and misses < _MOST_MISSES:
        sample = int(len(group.rows) * ((0.5 + misses * 0.618) % 1))  # Irregular, as logs repeat with a period.
        layout = _layout_of(group.payload(sample), lone)
        if layout is None:
            misses += 1
            continue
        fits = _fitting(group.rows, sample, layout, group.length)
        chosen = slice(None) if fits.all() else fits
        _add_rows(group.rows[chosen], group.starts[chosen] + index.offset, layout, index)
        misses += int(np.count_nonzero(fits) < _FEWEST_ROWS)
        group = Records(group.starts[~fits], group.rows[~fits], group.length)
    return group


def _layout_of(payload: bytes, lone: LoneScalar) -> _Layout | None:
    """Where the tag and the value lie is proved by changing those bytes and decoding again."""

    def decoded(at: int = 0, replacement: bytes = b"") -> tuple[bytes, float] | None:
        try:
            return lone(payload[:at] + replacement + payload[at + len(replacement) :])
        except (DecodeError, ValueError):
            return None

    start, found = _START.match(payload), decoded()
    if start is None or found is None or not found[0] or found[1] != found[1]:
        return None
    tag, value = found

    def located(now: bytes, probe: bytes, expected: tuple[bytes, float]) -> range | None:
        at = -1
        while (at := payload.find(now, at + 1)) >= 0:
            if decoded(at, probe) == expected:
                return range(HEADER + at, HEADER + at + len(now))
        return None

    other = bytes(byte ^ 1 for byte in tag)
    tag_at = located(tag, other, (other, value))
    for code in ("<f", "<d") if abs(value) < 3.4e38 else ("<d",):
        value_at = located(struct.pack(code, value), struct.pack(code, _PROBE), (tag, _PROBE))
        if tag_at and value_at:
            return _Layout(range(HEADER + start.start(1), HEADER + start.end(1)), tag_at, value_at)
    return None


def _fitting(rows: Array, sample: int, layout: _Layout, length: int) -> Array:
    fixed = np.zeros(rows.shape[1], np.uint8)
    fixed[HEADER : HEADER + length] = 0xFF
    fixed[[*range(HEADER + 1, HEADER + 9), *layout.tag, *layout.value]] = 0
    fixed[list(layout.step)] = 0x80
    words, differs = rows.view(np.uint64), np.zeros(len(rows), np.uint64)
    for at, mask in enumerate(fixed.view(np.uint64)):
        if mask:
            differs |= (words[:, at] ^ words[sample, at]) & mask
    return differs == 0


def _add_rows(rows: Array, places: Array, layout: _Layout, index: Index) -> None:
    steps = np.zeros(len(rows), np.int64)
    for position, at in enumerate(layout.step):
        steps |= (rows[:, at] & 0x7F).astype(np.int64) << 7 * position
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        values = column(rows, layout.value.start, f"<f{len(layout.value)}").astype(np.float64)
    points = Points(steps, column(rows, HEADER + 1, "<f8").copy(), values, places)
    for name, series in _by_tag(column(rows, layout.tag.start, f"V{len(layout.tag)}").tobytes(), points):
        index.extend("scalar", as_text(name), series)


def _by_tag(spelled: bytes, points: Points) -> list[tuple[bytes, Points]]:
    """`spelled` holds each point's tag, all of one length."""
    count = len(points.steps)
    first = spelled[: len(spelled) // count]
    if spelled == first * count:
        return [(first, points)]
    import pyarrow as pa  # Slow to import, and needed only where two tags are equally long.

    tags = pa.Array.from_buffers(pa.binary(len(first)), count, [None, pa.py_buffer(spelled)]).dictionary_encode()
    names, codes = tags.dictionary.to_pylist(), np.frombuffer(tags.indices.buffers()[1], np.int32, count)
    return [(names[code], series) for code, series in by_code(codes, points)]


def as_text(data: bytes) -> str:
    return data.decode(errors="replace")
