"""The operators that round inside, as float32 arithmetic. Tensors have four axes, and come in ggml's order."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.runtimes.llama_cpp.operators import settings_of
from layerglass.runtimes.llama_cpp.records import Operator


def _product(_: Operator | None, matrices: Array, rows: Array) -> Array:
    """Several heads of `rows` may share one matrix."""
    if matrices.shape[:2] == (1, 1):
        return (rows.reshape(-1, rows.shape[3]) @ matrices[0, 0].T).reshape(*rows.shape[:3], -1)
    grouped = rows.reshape(len(rows), matrices.shape[1], -1, rows.shape[3])
    return (grouped @ matrices.swapaxes(2, 3)).reshape(*rows.shape[:3], -1)


def _product_by_expert(_: Operator, matrices: Array, rows: Array, choices: Array) -> Array:
    chosen = choices[0, 0]
    given = np.broadcast_to(rows[0], (*chosen.shape, rows.shape[3]))
    result = np.empty((*chosen.shape, matrices.shape[2]), np.float32)
    for expert in np.unique(chosen):
        result[chosen == expert] = given[chosen == expert] @ matrices[0, expert].T
    return result[None]


def _rows(_: Operator, table: Array, indices: Array) -> Array:
    outer, inner, _ = np.indices(indices.shape[1:], sparse=True)
    return table[outer, inner, indices[0]]


def _attention(
    operator: Operator, queries: Array, keys: Array, values: Array, mask: Any = None, sinks: Any = None
) -> Array:
    settings = settings_of(operator)
    scores = _product(None, keys, queries) * np.float32(settings["scale"])
    if cap := np.float32(settings["logit_softcap"]):
        scores = cap * np.tanh(scores / cap)
    if mask is not None:
        scores += mask * _slopes(queries.shape[1], settings["max_bias"]) if settings["max_bias"] else mask
    sink = np.float32(-np.inf) if sinks is None else sinks.reshape(-1, 1, 1)
    largest = np.maximum(scores.max(-1, keepdims=True), sink)
    shares = np.exp(scores - largest)
    shares /= shares.sum(-1, keepdims=True) + np.exp(sink - largest)
    return _product(None, values.swapaxes(2, 3), shares).swapaxes(1, 2)


def _slopes(heads: int, bias: float) -> Array:
    """ALiBi's. The heads beyond a power of two take slopes between the others'."""
    power, head = 1 << heads.bit_length() - 1, np.arange(heads).reshape(-1, 1, 1)
    return np.asarray(2 ** (-bias / power * np.where(head < power, head + 1, head - power + 0.5)), np.float32)


def _gelu(_: Operator, x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


def _quick_gelu(_: Operator, x: Array) -> Array:
    return x / (1 + np.exp(-1.702 * x))


def _gated(activation: Callable[..., Array], operator: Operator, gate: Array, other: Any = None) -> Array:
    if other is None:
        (is_swapped,) = struct.unpack_from("4xi", operator.parameters)
        gate, other = np.split(gate, 2, -1)[:: -1 if is_swapped else 1]
    return activation(operator, gate) * other


TABULATED: dict[str, Callable[..., Array]] = {
    "GELU": _gelu,
    "GELU_QUICK": _quick_gelu,
    "GEGLU": functools.partial(_gated, _gelu),
    "GEGLU_QUICK": functools.partial(_gated, _quick_gelu),
}
"""The CPU looks these up in a table of float16."""
FORMS: dict[str, Callable[..., Array]] = {
    "MUL_MAT": _product,
    "MUL_MAT_ID": _product_by_expert,
    "GET_ROWS": _rows,
    "FLASH_ATTN_EXT": _attention,
    **TABULATED,
}
