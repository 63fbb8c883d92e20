"""Makes the inputs that nobody gave: derived from the others where their meaning is known, or else seeded."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Mapping

import numpy as np

from layerglass.base.arrays import Array, is_float, numpy_dtype
from layerglass.base.limits import check_memory
from layerglass.graph import Graph, Shape
from layerglass.runtimes.model import InputSpec

SEED = 0
_CACHE = re.compile(r"past|cache", re.IGNORECASE)
_FROM_TOKENS = ("attention_mask", "token_type_ids", "position_ids", "cache_position", "decoder_input_ids")
_SIZES = {"batch": 2, "sample": 16000, "height": 224, "width": 224, "channel": 3}
_OTHER_SIZE = 16
_OTHER_LIMIT = 10


def is_derivable(spec: InputSpec) -> bool:
    return bool(_CACHE.search(spec.name)) or spec.name in _FROM_TOKENS


def derived(spec: InputSpec, given: Mapping[str, Array], sizes: Mapping[str, int]) -> tuple[Array, str] | None:
    """The input, and how it was made. `sizes` has the dynamic axes that other inputs have settled."""
    main = next((x for name, x in given.items() if name.endswith("input_ids")), next(iter(given.values()), None))
    if main is None or main.ndim == 0:
        return None
    past = next((x.shape[-2] for name, x in given.items() if _CACHE.search(name) and x.ndim >= 3), 0)
    if spec.name in _FROM_TOKENS:
        made, how = _from_tokens(spec.name, main.shape[0], main.shape[1] if main.ndim > 1 else 1, past, given)
    elif spec.dtype == "bool" and _CACHE.search(spec.name):
        made, how = np.full(_concrete(spec.shape or (), {}, 1), past > 0), f"as {past > 0}"
    elif _CACHE.search(spec.name) and spec.shape and len(spec.shape) >= 3:
        free = [axis for axis, size in enumerate(spec.shape) if not isinstance(size, int)]
        shape = list(_concrete(spec.shape, sizes, main.shape[0]))
        if not free or free == [0]:
            return None
        shape[free[-1]] = 0
        made, how = np.zeros(shape), "as an empty cache"
    else:
        return None
    return made.astype(numpy_dtype(spec.dtype or "int64")), how


def seeded(spec: InputSpec, sizes: dict[str, int], generator: np.random.Generator) -> Array | None:
    declared = spec.hint if spec.shape is None else spec.shape
    if declared is None or spec.dtype in (None, "string"):
        return None
    shape = []
    for axis, size in enumerate(declared):
        if not isinstance(size, int):
            word = size or f"axis {axis}"
            usual = next((n for key, n in _SIZES.items() if key in word.lower()), _OTHER_SIZE if axis else 2)
            size = sizes.setdefault(word, usual)
        shape.append(size)
    dtype = numpy_dtype(spec.dtype or "float32")
    check_memory(f"the input {spec.name!r} of shape {shape}", math.prod(shape) * max(dtype.itemsize, 4))
    if is_float(spec.dtype):
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(dtype)
    if spec.dtype == "bool" or "mask" in spec.name.lower():
        return np.ones(shape, dtype)
    if "len" in spec.name.lower():
        return np.full(shape, _OTHER_SIZE, dtype)
    limit = spec.limit or (256 if spec.dtype == "uint8" else _OTHER_LIMIT)
    return np.asarray(generator.integers(0, limit, shape)).astype(dtype)


def table_limits(graph: Graph, lookups: Mapping[str, tuple[int, int]], keeps: Container[str]) -> dict[int, int]:
    """For each input that is an index into tables, the rows of the smallest.

    `lookups` has the places of the table and the indices, by operator. The operators in `keeps` pass indices on.
    """
    origin = {value: value for value in graph.inputs.values()}
    limits: dict[int, int] = {}
    for node in graph.nodes:
        if node.op in keeps and node.inputs and node.outputs and node.inputs[0] in origin:
            origin[node.outputs[0]] = origin[node.inputs[0]]
        elif node.op in lookups and len(node.inputs) > 1:
            table, indices = (node.inputs[place] for place in lookups[node.op])
            if indices in origin and isinstance(rows := (graph.values[table].shape or (None,))[0], int):
                limits[origin[indices]] = min(rows, limits.get(origin[indices], rows))
    return limits


def _concrete(shape: Shape, sizes: Mapping[str, int], otherwise: int) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else sizes.get(size or "", otherwise) for size in shape)


def _from_tokens(name: str, batch: int, length: int, past: int, given: Mapping[str, Array]) -> tuple[Array, str]:
    if name == "attention_mask":
        return np.ones((batch, past + length)), "as all ones"
    if name == "token_type_ids":
        return np.zeros((batch, length)), "as all zeros"
    if name in ("position_ids", "cache_position"):
        positions = np.arange(past, past + length)
        return np.tile(positions, (batch, 1)) if name == "position_ids" else positions, f"by counting from {past}"
    if "input_ids" in given:
        return given["input_ids"], "as a copy of input_ids"
    return np.tile(np.arange(4), (batch, 1)), "as the tokens 0 to 3"
