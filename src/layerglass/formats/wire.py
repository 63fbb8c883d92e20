"""Copies a serialized protobuf message without its large tensors, whose bytes are never touched."""

from __future__ import annotations

import copy
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError

DATA = "data"

Layout = Mapping[str, Mapping[int, str]]
"""For each message on the way to the tensors, what its fields hold, by number: another message, or DATA."""

_LARGE = 4096
_DEEPEST = 100  # protobuf's own limit
_MOST_MAPPED = 16 * 2**20
_FIXED_WIDTH = {1: 8, 5: 4}
LEFT_IN_FILE = "left_in_file=2047:uint64*"
"""A field for the messages that hold DATA. It lists the number, offset and length of each field that was left out."""


def noted(number: int, offset: int, length: int) -> bytes:
    return b"".join(_encode_varint(2047 << 3) + _encode_varint(part) for part in (number, offset, length))


def with_data(message: Any, read: Callable[[int, int], bytes]) -> Any:
    """A copy of a message, with the fields that `noted` stands for."""
    whole, notes = copy.deepcopy(message), message.left_in_file
    for number, offset, length in zip(notes[::3], notes[1::3], notes[2::3], strict=False):
        whole.MergeFromString(_encode_varint(number << 3 | 2) + _encode_varint(length) + read(offset, length))
    return whole


def without_data(
    data: mmap.mmap, layout: Layout, root: str, replacement: Callable[[int, int, int], bytes] = noted
) -> bytes:
    """The message `root`, each large DATA field swapped for the `replacement` of its number, offset and length."""

    def strip(start: int, end: int, message: str, depth: int) -> bytes:
        if depth > _DEEPEST:
            raise DecodeError("it is nested too deeply")
        pieces, replacements, copied = [], [], start
        for number, head, body, tail in long_fields(data, start, end, _LARGE):
            held = layout[message].get(number)
            if held is None:
                continue
            pieces.append(data[copied:head])
            copied = tail
            if held == DATA:
                replacements.append(replacement(number, body, tail - body))
            else:
                inner = strip(body, tail, held, depth + 1)
                pieces += [_encode_varint(number << 3 | 2), _encode_varint(len(inner)), inner]
        # Replacements come last, so that they win over what the message itself says in the same fields.
        return b"".join([*pieces, data[copied:end], *replacements])

    return strip(0, len(data), root, 0)


def long_fields(data: mmap.mmap, position: int, end: int, longer_than: int) -> Iterator[tuple[int, int, int, int]]:
    """Each long field's number, and where its tag starts, its payload starts and it ends."""
    released = position
    while position < end:
        if position - released > _MOST_MAPPED and hasattr(mmap, "MADV_DONTNEED"):
            # Touching one byte can map megabytes around it, and so in the end the whole of a cached file.
            data.madvise(mmap.MADV_DONTNEED)
            released = position
        head = position
        tag, position = read_varint(data, position, end)
        kind = tag & 7
        if tag < 8 or kind not in (0, 1, 2, 5):
            raise DecodeError("it is not a protobuf message")
        if kind == 0:
            _, position = read_varint(data, position, end)
            continue
        length, body = read_varint(data, position, end) if kind == 2 else (_FIXED_WIDTH[kind], position)
        position = body + length
        if position > end:
            raise DecodeError("it ends too early")
        if length > longer_than:
            yield tag >> 3, head, body, position


def read_varint(data: mmap.mmap | bytes, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise DecodeError("it ends too early")


def _encode_varint(value: int) -> bytes:
    groups = bytearray()
    while value >= 0x80:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    groups.append(value)
    return bytes(groups)
