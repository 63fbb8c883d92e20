"""Canonical operators and settings: one name for what each framework spells in its own way.

Most names speak for themselves. Where the order of a step's inputs matters, it is:
- linear: a product with a matrix of weights, with a bias as the first or the third input.
- add_matmul: the first input plus the batched product of the other two.
- integer_matmul: two matrices, then their zero points.
- conv, conv_transpose: data with channels first, weight, bias.
- attention: queries, keys, values, mask.
- the norms: data, gain, bias. batch_norm has the running mean and variance last.
- clip: data, lower bound, upper bound.
- gather: table, indices.

other_product is any quantized, fused or backward product. softmax includes its logarithm and its gradient. complex
makes complex numbers from two tensors, and as_complex from pairs of channels. empty allocates without writing. A step
that is `other` is still compared, but fewer causes can be tried on it.

Of the settings:
- kernel_size, stride, padding: one number for each spatial axis, or one for all. No stride means 1, and an empty one
  means the kernel's size. A padding may also list the widths before each axis, and then those after.
- interleaved: rotary pairs are neighbours. diagonal: the offset of a triangle. correction: what a variance subtracts
  from n.
- fft_norm: 0 for no scaling, 1 to divide by the root of n, 2 to divide by n.
- operand: a scalar in the place of an input.
- momentum, probability and result_form are not varied in the search for a cause. result_form changes only a result's
  shape or dtype. Floats and switches that are `other` are still varied.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from layerglass.base.backports import StrEnum

Op = StrEnum(
    "Op",
    """MATMUL LINEAR ADD_MATMUL INTEGER_MATMUL EINSUM CONV CONV_TRANSPOSE ATTENTION RECURRENT OTHER_PRODUCT
    LAYER_NORM RMS_NORM BATCH_NORM GROUP_NORM INSTANCE_NORM
    RELU LEAKY_RELU GELU SILU SIGMOID TANH ERF OTHER_ACTIVATION SOFTMAX CLIP
    ADD SUB MUL DIV POW SQRT RSQRT ROUND WHERE MASKED_FILL COMPLEX AS_COMPLEX FFT
    MAX_POOL POOL REDUCE_SUM REDUCE_MEAN REDUCE_MAX RESIZE PAD
    GATHER TRANSPOSE CONCAT STACK SPLIT SLICE CAST QUANTIZE DEQUANTIZE
    DROPOUT BERNOULLI RANDOM EMPTY OTHER""",
)
Setting = StrEnum(
    "Setting",
    """AXIS KERNEL_SIZE STRIDE PADDING PADDING_MODE TRANSPOSED CHANNELS_LAST CAUSAL INTERLEAVED DIAGONAL CORRECTION
    FFT_NORM EPSILON SCALE OPERAND MINIMUM MAXIMUM SOFT_CAP TRAINING MOMENTUM PROBABILITY RESULT_FORM OTHER""",
)
MATRIX_PRODUCTS = frozenset({Op.MATMUL, Op.LINEAR, Op.ADD_MATMUL, Op.INTEGER_MATMUL, Op.EINSUM, Op.OTHER_PRODUCT})
PRODUCTS = MATRIX_PRODUCTS | {Op.CONV, Op.CONV_TRANSPOSE, Op.ATTENTION, Op.RECURRENT}
_Key = TypeVar("_Key")


@functools.lru_cache(maxsize=4096)
def plain_name(op: str) -> str:
    """In lower case, with no namespace or underscores: "add" for `aten::add_`, `aten.add.Tensor`, `Tensor.__radd__`."""
    pieces = re.split(r"[.:]+", op[:200].lower())
    name = pieces[1] if pieces[1:] and pieces[0] == "aten" else pieces[-1]
    return re.sub(r"^__[ir](?=add|sub|mul)|_", "", name)


_OPERATORS = {plain_name(op): op for op in Op}
_SETTINGS = {plain_name(setting): setting for setting in Setting}


@dataclass(frozen=True, eq=False)
class OperatorTable:
    """How one framework spells the canonical operators and settings.

    Each pattern is a regular expression for a whole name in lower case, with no namespace and no underscores. The
    first that matches counts. A name that is canonical already needs no entry.
    """

    operators: Mapping[Op, str] = field(default_factory=dict)
    settings: Mapping[Setting, str] = field(default_factory=dict)
    choices: Mapping[str, Mapping[str, tuple[Any, ...]]] = field(default_factory=dict)
    """By the exact names of operator and setting: the values of a setting that a step may leave out, default first."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """What people call the operators whose own names are hard to read, each with its pattern."""

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (a table lives as long as its runtime)
    def canonical(self, op: str) -> Op:
        return _matching(self.operators, op) or _OPERATORS.get(plain_name(op), Op.OTHER)

    def setting(self, name: str) -> Setting:
        return _matching(self.settings, name) or _SETTINGS.get(plain_name(name), Setting.OTHER)

    def label(self, op: str) -> str:
        return _matching(self.labels, op) or op


def _matching(patterns: Mapping[_Key, str], name: str) -> _Key | None:
    return next((key for key, pattern in patterns.items() if re.fullmatch(pattern, plain_name(name))), None)
