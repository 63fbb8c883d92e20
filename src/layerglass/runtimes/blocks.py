"""Weights that are quantized in blocks whose levels cannot be read, or are no plain grid, as those of GGUF."""

from __future__ import annotations

from typing import NamedTuple

from layerglass.base.arrays import Array


class BlockRounding(NamedTuple):
    """What a sound quantizer does to each run of `block` elements along the last axis."""

    block: int
    error: float
    """The root mean square of the errors over the block's largest value, if the values are evenly spread."""
    floor: float = 0.0
    """The error that may remain however small the values are, since a scale has a smallest step too."""
    shrink: float = 0.0
    """The share by which the weight may shrink because the largest values are cut off."""
    fitted: bool = False
    """Scales may be fitted to the values that matter most, so now and then a block is far off."""


class BlockWeight(NamedTuple):
    real: Array
    """Dequantized, in float32."""
    rounding: BlockRounding
