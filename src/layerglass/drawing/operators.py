"""Sorts the operators of every format into a few families, by the words in their names."""

from __future__ import annotations

import functools
import re
from enum import Enum

from layerglass.graph.operators import plain_name


class Family(Enum):
    """Each has its colour, light enough for dark text."""

    WEIGHTED = "#c9ddf7"
    LOOKUP = "#ddd3f3"
    POOLING = "#c5e8e2"
    NORMALIZATION = "#dcedc9"
    ACTIVATION = "#fbeac0"
    ARITHMETIC = "#f8dcd0"
    MOVEMENT = "#eceef1"
    OTHER = "#ffffff"


# The first that matches counts. Names are in lower case, with no underscores and no namespace.
_PATTERNS = {
    Family.WEIGHTED: r".*conv(olution|transpose|integer|\dd.*)?|(group)?convolution.*|.*matmul.*|.*gemm|(b?add)?b?mm"
    r"|linear|dotgeneral|convgeneraldilated|dense|innerproduct|fullyconnected|einsum|.*attention.*|.*lstm.*|gru|rnn",
    Family.LOOKUP: r"(resource)?gather.*|embed(ding)?(lookup|bag)?|take|indexselect",
    Family.POOLING: r".*pool.*|reduce.*|mean|sum|arg(max|min)|topk.*|resize.*|upsampl.*|interp.*",
    Family.NORMALIZATION: r".*norm.*|lrn|scale|bn|mvn",
    Family.ACTIVATION: r".*(relu|elu|silu|swish|mish|sigmoid|softmax|softplus|tanh)\d?|logistic|clip|clamp|erf|glu",
    Family.ARITHMETIC: r"(bias)?add(v2|n)?|sub(tract)?|mul(tiply)?|(real|true)?div(ide)?|pow(er)?|r?sqrt|square|exp"
    r"|log|neg(ative)?|abs|sin|cos|reciprocal|(max|min)(imum)?|eltwise|where|select(v2)?",
    Family.MOVEMENT: r".*(reshape|transpose|squeeze|flatten|slice|split|concat|quantize|dropout|tuple|cast|copy).*"
    r"|broadcastindim|convert(elementtype)?|(unsafe)?view|permute|t|cat|stack|(un)?pack|expand.*|tile|pad(v2)?|identityn?|contiguous|clone|to|getitem",
}
_SIGNS = {"add": "+", "sub": "−", "mul": "*", "div": "/", "realdiv": "/", "truediv": "/", "pow": "^"}
_SIZE_QUERIES = re.compile(r"shape(of|n)?|(ndarray|sym)?size|rank|symnumel")


@functools.lru_cache(maxsize=4096)
def family_of(op: str) -> Family:
    word = plain_name(op)
    return next((family for family, pattern in _PATTERNS.items() if re.fullmatch(pattern, word)), Family.OTHER)


@functools.lru_cache(maxsize=4096)
def reads_only_sizes(op: str) -> bool:
    return bool(_SIZE_QUERIES.fullmatch(plain_name(op)))


def is_minor(op: str) -> bool:
    """Whether the operator, given one input, finishes the work of the layer before it."""
    return family_of(op) in (Family.NORMALIZATION, Family.ACTIVATION, Family.ARITHMETIC, Family.MOVEMENT)


def is_quantized(op: str) -> bool:
    """Whether the operator makes, reads or computes with quantized tensors."""
    return any(sign in plain_name(op) for sign in ("quantize", "integer", "qlinear"))


def sign_of(op: str) -> str:
    """As in "x / 8"; empty for an operator that has none."""
    return next((sign for start, sign in _SIGNS.items() if plain_name(op).startswith(start)), "")
