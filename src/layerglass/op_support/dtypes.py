"""Converts the dtype names of every table to those of a Graph. Containers are written as "seq(float32)"."""

from __future__ import annotations

import functools
import re

_TENSOR = re.compile(r"(?<!\w)tensor\((\w+)\)")
_SYNONYMS = {
    "float": "float32",
    "fp32": "float32",
    "double": "float64",
    "fp64": "float64",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8",
    "fp4": "float4",
}


@functools.cache
def spelled(name: str) -> str:
    """From ONNX's "tensor(float)", CANN's "DT_FLOAT" or a manual's "FP32"."""
    plain = _TENSOR.sub(r"\1", name.lower().replace(" ", "")).removeprefix("dt_")
    plain = re.sub(r"float([48])e", r"float\1_e", plain)
    return re.sub(r"\w+", lambda word: _SYNONYMS.get(word[0], word[0]), plain)


def is_among(dtype: str, listed: frozenset[str]) -> bool:
    """A list may say "float8" for all its variants."""
    return dtype in listed or dtype.partition("_")[0] in listed
