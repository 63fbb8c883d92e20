"""The framing that TensorBoard and MindSpore share: a length and a payload, each with a masked CRC-32C.

A long log is mostly millions of short records. Those are found and checked with array operations.
"""

from __future__ import annotations

import functools
import re
import struct
from typing import BinaryIO, NamedTuple

import google_crc32c
import numpy as np

from layerglass.base.arrays import Array

HEADER, FRAME = 12, 16
SHORT = 256
_MASK = 0xA282EAD8
_HEADER = struct.Struct("<QI")
_LENGTH_END = re.compile(rb"[^\0]\0\0\0\0")  # The last byte of a length that is not zero, and the high bytes.


class Records(NamedTuple):
    """Records of one length with valid checksums."""

    starts: Array
    rows: Array
    """Each record from its header on, padded with zeros to a multiple of eight bytes."""
    length: int

    def payload(self, row: int) -> bytes:
        return self.rows[row, HEADER : HEADER + self.length].tobytes()


def checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF


def split(block: bytes) -> tuple[list[Records], list[tuple[int, bytes]], int, int]:
    """The short records by length; the long ones with their starts; where the last one ends; damaged bytes before."""
    data = np.frombuffer(block + bytes(16 - len(block) % 8), np.uint8)
    starts, long = _frames(block, data)
    lengths = data[starts]
    groups = [
        _checked(data, starts[lengths == length], length) for length in np.flatnonzero(np.bincount(lengths)).tolist()
    ]
    groups = [group for group in groups if len(group.starts)]
    ends = [int(group.starts[-1]) + group.length + FRAME for group in groups]
    end = max(ends + [start + len(payload) + FRAME for start, payload in long[-1:]], default=0)
    valid = sum(len(group.starts) * (group.length + FRAME) for group in groups)
    return groups, long, end, end - valid - sum(len(payload) + FRAME for _, payload in long)


def read_payload(file: BinaryIO, place: int) -> bytes:
    file.seek(place)
    header = file.read(HEADER)
    length = _length_at(header, 0)
    payload = None if length is None else _payload_at(header + file.read(length + 4), 0, length)
    if payload is None:
        raise ValueError("the record has changed since the file was read")
    return payload


def _frames(block: bytes, data: Array) -> tuple[Array, list[tuple[int, bytes]]]:
    """Follow the lengths from the first record. An unbroken chain of short records is passed in one move."""
    starts = _short_headers(data)
    ends = starts + data[starts] + FRAME
    starts, ends = starts[ends <= len(block)], ends[ends <= len(block)]
    chain_ends = np.append(np.flatnonzero(ends[:-1] != starts[1:]), len(starts) - 1)
    chains, long = [starts[:0]], []
    at = 0
    while at + FRAME <= len(block):
        length = _length_at(block, at)
        if length is None:
            at = _next_header(block, at + 1)
        elif at + length + FRAME > len(block):
            break
        elif 0 < length < SHORT:
            first = int(starts.searchsorted(at))
            last = chain_ends[chain_ends.searchsorted(first)]
            chains.append(starts[first : last + 1])
            at = int(ends[last])
            if at + HEADER <= len(block) and _length_at(block, at) is None:
                at = _next_header(block, int(starts[last]) + 1)  # It may be torn, with the next record inside it.
        elif (payload := _payload_at(block, at, length)) is not None:
            long.append((at, payload))
            at += length + FRAME
        else:
            at = _next_header(block, at + 1)
    return np.concatenate(chains), long


def _short_headers(data: Array) -> Array:
    """A length under 256 is one byte and seven zeros, so it holds an aligned word of zeros after one that is not."""
    words = data.view("<u4")
    zero = words == 0
    before = np.flatnonzero(zero[1:] > zero[:-1])
    word = words[before]
    starts = before * 4 + (word >= 1 << 8) + (word >= 1 << 16) + (word >= 1 << 24)
    starts = starts[starts + HEADER <= len(data)]
    headers = np.ndarray((max(len(data) - HEADER + 1, 0),), f"V{HEADER}", data, strides=(1,))[starts]
    length, high, crc = headers.view("<u4").reshape(-1, 3).T
    return starts[(length < SHORT) & (high == 0) & (crc == _length_checksums()[length % SHORT])]


@functools.cache
def _length_checksums() -> Array:
    return np.array([checksum(struct.pack("<Q", length)) for length in range(SHORT)], np.uint32)


def _checked(data: Array, starts: Array, length: int) -> Records:
    """One CRC checks a whole group.

    A payload followed by its own plain CRC changes a running CRC in a way that depends only on its length. So
    valid rows, once unmasked, have the same CRC together as that many copies of one valid row.
    """
    size = length + FRAME
    width = size + -size % 8
    windows = np.ndarray((len(data) - width + 1,), f"V{width}", data, strides=(1,))
    rows = windows[starts].view(np.uint8).reshape(-1, width)
    rows[:, size:] = 0
    stored = column(rows, size - 4, "<u4")
    rotated = stored - np.uint32(_MASK)
    stored[:] = rotated << 15 | rotated >> 17
    records = Records(starts, rows, length)

    def is_valid(row: int) -> bool:
        return google_crc32c.value(records.payload(row)) == int(stored[row])

    if is_valid(0) and google_crc32c.value(rows.tobytes()) == google_crc32c.value(rows[0].tobytes() * len(rows)):
        return records
    valid = np.array([is_valid(row) for row in range(len(rows))])
    return Records(starts[valid], rows[valid], length)


def column(rows: Array, at: int, dtype: str) -> Array:
    """A view of the number that each row has at the byte `at`."""
    return np.ndarray((len(rows),), dtype, rows, at, rows.strides[:1])


def _length_at(block: bytes, at: int) -> int | None:
    if at + HEADER > len(block):
        return None
    length, crc = _HEADER.unpack_from(block, at)
    return length if crc == checksum(block[at : at + 8]) else None


def _payload_at(block: bytes, at: int, length: int) -> bytes | None:
    end = at + HEADER + length
    payload = block[at + HEADER : end]
    return payload if block[end : end + 4] == struct.pack("<I", checksum(payload)) else None


def _next_header(block: bytes, at: int) -> int:
    for match in _LENGTH_END.finditer(block, at):
        for start in range(max(at, match.start() - 3), match.start() + 1):
            if _length_at(block, start) is not None:
                return start
    return len(block)
