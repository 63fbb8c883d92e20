"""Reads tensors whose elements are smaller than a byte."""

from __future__ import annotations

import math

import numpy as np

from layerglass.base.arrays import Array


def unpacked(data: Array, bits: int, signed: bool, shape: tuple[int, ...]) -> Array:
    """One element to a byte, from bytes that hold the first element in their lowest bits."""
    count = 8 // bits
    fields = np.empty((data.size, count), np.int8 if signed else np.uint8)
    for place in range(count):  # Shifting up and then down again extends the sign.
        fields[:, place] = (data << (8 - bits * (place + 1))).view(fields.dtype) >> (8 - bits)
    return fields.reshape(-1)[: math.prod(shape)].reshape(shape)
