"""The types and the settings of an IR's layers."""

from __future__ import annotations

import contextlib
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.formats.packing import unpacked

ELEMENT_TYPES = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (1, 2, 3, 4, 6, 8, 16, 32, 64)},
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e8m0": "float8_e8m0fnu",
    "f4e2m1": "float4_e2m1fn",
    "nf4": "nf4",
    "boolean": "bool",
    "string": "string",
}
_PRECISIONS = {"fp16": "f16", "fp32": "f32", "fp64": "f64", "bool": "boolean", "bin": "u1"}
_REAL_SETTINGS = ("min", "max", "eps", "epsilon", "alpha", "beta", "bias", "clip")
ENCODED = ("uint1", "uint2", "uint3", "uint6", "nf4", "float4_e2m1fn", "string")
"""The types that only OpenVINO can read."""


class Settings(dict[str, Any]):
    """A node's attributes, with the XML of its layer."""

    def __init__(self, layer: Element) -> None:
        data = layer.find("data")
        super().__init__({name: _parsed(name, text) for name, text in ({} if data is None else data.attrib).items()})
        self.layer = layer


def dtype_of(spelled: str) -> str | None:
    """For an element type, such as "f32", or a port's precision, such as "FP32"."""
    return ELEMENT_TYPES.get(_PRECISIONS.get(spelled.lower(), spelled.lower()))


def spelled(setting: Any) -> str:
    """As a layer's XML has it."""
    if isinstance(setting, list | tuple):
        return ", ".join(map(spelled, setting))
    return str(setting).lower() if isinstance(setting, bool) else str(setting)


def _parsed(name: str, text: str) -> Any:
    if text in ("true", "false"):
        return text == "true"
    for kind in (float,) if name in _REAL_SETTINGS else (int, float):
        with contextlib.suppress(ValueError):
            if name != "variable_id" and len(text) < 1024:
                numbers = tuple(map(kind, text.split(",")))
                return numbers if "," in text or name.startswith(("pads", "strides", "kernel")) else numbers[0]
    return text


def array_of(data: Array, dtype: str, shape: tuple[int, ...]) -> Array:
    """Four bits are widened to eight. Raises ValueError if the bytes do not fit the shape."""
    if dtype in ("int4", "uint4"):
        return unpacked(data, 4, dtype == "int4", shape)
    return data.view(np.dtype(numpy_dtype(dtype))).reshape(shape)
