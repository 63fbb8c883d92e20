"""`capture --no-dropout`. Two layouts of one job draw different masks, so they agree only without dropout."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn import functional

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def switch_off_dropout() -> None:
    """For the rest of this process. PyTorch's modules call these functions."""
    for name in _DROPOUTS:
        setattr(functional, name, _with_zero(getattr(functional, name), "p", 1))
    functional.scaled_dot_product_attention = _with_zero(functional.scaled_dot_product_attention, "dropout_p", 4)
    build = nn.RNNBase.__init__

    @functools.wraps(build)
    def built(module: nn.RNNBase, *args: Any, **kwargs: Any) -> None:
        build(module, *args, **kwargs)
        module.dropout = 0.0

    nn.RNNBase.__init__ = built  # type: ignore[method-assign, assignment]


def _with_zero(function: Callable[..., Any], name: str, position: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            return function(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return function(*args, **{**kwargs, name: 0.0})

    return call
