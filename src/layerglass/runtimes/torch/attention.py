"""What CUDA's memory-efficient attention expects of its tensors, beyond the values that they show."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from layerglass.runtimes.torch.dispatch import Operator

FORWARD = {"_scaled_dot_product_efficient_attention": -2, "_efficient_attention_forward": 1}
"""Each with the axis of the queries. It pads the logsumexp, its second result, with +Inf."""
_BACKWARD = {"_scaled_dot_product_efficient_attention_backward": -2, "_efficient_attention_backward": 1}
_AXES = FORWARD | _BACKWARD
ALIGNMENT = 16
"""Each row of the mask must start at a multiple of up to so many elements."""


def query_count(name: str, named: Mapping[str, Any]) -> int:
    return named["query"].shape[_AXES[name]]


def is_mask(operator: Operator, parameter: str) -> bool:
    return operator.name in _AXES and parameter in ("attn_bias", "bias")


def is_logsumexp(operator: Operator, parameter: str) -> bool:
    return operator.name in _BACKWARD and parameter == "logsumexp"


def as_expected(operator: Operator, args: Sequence[Any]) -> Sequence[Any]:
    """A stored mask has lost its padding, and a recorded logsumexp has zeros where the backward kernel needs +Inf."""
    if operator.name not in _AXES:
        return args
    named = dict(zip(operator.parameters, args, strict=False))
    for parameter, tensor in named.items():
        if is_mask(operator, parameter) and tensor is not None and not _is_aligned(tensor):
            width = tensor.shape[-1]
            named[parameter] = torch.nn.functional.pad(tensor, (0, -width % ALIGNMENT)).contiguous()[..., :width]
        elif is_logsumexp(operator, parameter):
            named[parameter] = tensor.clone()
            named[parameter][..., query_count(operator.name, named) :] = math.inf
    return list(named.values())


def _is_aligned(mask: torch.Tensor) -> bool:
    return mask.stride(-1) == 1 and not any(stride % ALIGNMENT for stride in mask.stride()[:-1])
