"""Converts any framework's tensors into the numbers, histograms and images that a log holds."""

from __future__ import annotations

import math
import struct
import zlib
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.formats.logs.entries import Histogram, Image

_PNG = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_TILES_IN_A_ROW = 8


def is_torch(thing: Any) -> bool:
    return hasattr(thing, "detach") and hasattr(thing, "requires_grad")


def as_array(tensor: Any) -> Array:
    if is_torch(tensor):
        from layerglass.formats.pytorch.tensors import to_array

        return to_array(tensor)
    array = np.asarray(tensor)
    if array.dtype.kind in "OUS":
        raise ValueError("it does not hold numbers")
    return array


def as_number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def histogram_of(tensor: Any, bins: int) -> Histogram:
    values = widened(as_array(tensor)).ravel()
    finite = np.isfinite(values)
    nan = pos_inf = neg_inf = 0
    if not finite.all():
        nan, pos_inf, neg_inf = (int(test(values).sum()) for test in (np.isnan, np.isposinf, np.isneginf))
        values = values[finite]
    if not len(values):
        return Histogram(np.zeros(0), np.zeros(0), math.nan, math.nan, 0.0, nan, pos_inf, neg_inf)
    low, high = float(values.min()), float(values.max())
    half = high / 2 - low / 2  # The whole range may overflow.
    if half > 0:
        shares = (values.astype(np.float64) / 2 - low / 2) / half
        counts = np.bincount(np.minimum((shares * bins).astype(np.int64), bins - 1), minlength=bins)
        edges = np.linspace(low / 2, high / 2, bins + 1) * 2
    else:
        counts, edges = np.array([len(values)]), np.array([low, high])
    with np.errstate(over="ignore", invalid="ignore"):
        return Histogram(edges, counts, low, high, float(values.sum(dtype=np.float64)), nan, pos_inf, neg_inf)


def image_of(picture: Any) -> Image:
    if isinstance(picture, bytes):
        if not picture.startswith(_PNG):
            raise ValueError("bytes must be a PNG file")
        return Image(int.from_bytes(picture[20:24], "big"), int.from_bytes(picture[16:20], "big"), picture)
    pixels = as_array(picture.convert("RGBA") if hasattr(picture, "convert") else picture)
    pixels = _as_bytes(pixels[..., None] if pixels.ndim == 2 else pixels)
    if pixels.ndim in (3, 4) and pixels.shape[-3] in (1, 3, 4) and (is_torch(picture) or pixels.shape[-1] > 4):
        pixels = pixels if len(np.shape(picture)) == 2 else np.moveaxis(pixels, -3, -1)
    if pixels.ndim not in (3, 4) or pixels.shape[-1] not in _COLOUR_TYPES or not pixels.size:
        raise ValueError(f"the shape {list(np.shape(picture))} is not HW, HWC, CHW or a batch of those")
    return _png(_tiled(pixels) if pixels.ndim == 4 else pixels)


def _as_bytes(pixels: Array) -> Array:
    """Floats from 0 to 1 and integers from 0 to 255 keep their scale. Any other range is stretched to fit."""
    top = 255 if pixels.dtype.kind in "iu" else 1
    values = np.nan_to_num(pixels.astype(np.float64), posinf=top, neginf=0)
    low, high = values.min(initial=0), values.max(initial=top)
    return np.rint((values - low) * (255 / (high - low))).astype(np.uint8)


def _tiled(batch: Array) -> Array:
    count, height, width, channels = batch.shape
    across = min(count, _TILES_IN_A_ROW)
    padded = np.concatenate([batch, np.zeros((-count % across, height, width, channels), np.uint8)])
    return padded.reshape(-1, across, height, width, channels).swapaxes(1, 2).reshape(-1, across * width, channels)


def _png(pixels: Array) -> Image:
    """A PNG file is three chunks, which does not call for an imaging library in every training job."""
    height, width, channels = pixels.shape
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # Each starts with the number of its filter: none.
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0),
        b"IDAT" + zlib.compress(lines.tobytes(), 3),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return Image(height, width, _PNG + b"".join(framed))
