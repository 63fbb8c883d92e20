"""The functions that MindSpore's CPU kernels compute to only four or five digits in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.distance import relative_error
from layerglass.graph.operators import plain_name
from layerglass.runtimes.mindspore.tensors import to_array

_FUNCTIONS = {"tanh": np.tanh, "exp": np.exp}
_WORST = 1.5e-4
"""Its tanh is 1e-4 off where it turns into 1. A kernel that is further off is wrong."""


def approximation_error(op: str, tensors: Sequence[Any], result: Array) -> float:
    """The error that the kernel had on its argument, so that no more than that is excused. 0 if it is not one."""
    function = _FUNCTIONS.get(plain_name(op))
    if function is None or len(tensors) != 1 or result.dtype != np.float32:
        return 0.0
    with np.errstate(all="ignore"):
        error = relative_error(function(to_array(tensors[0])), result)
    return error if error <= _WORST else 0.0
