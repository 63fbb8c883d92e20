"""Steps whose insides the dispatcher does not show: a module with a kernel of its own, or a higher-order operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from layerglass.base.errors import one_line
from layerglass.formats.pytorch.tensors import to_array, to_tensor
from layerglass.runtimes.torch.compiled import uncompiled
from layerglass.runtimes.torch.modules import named_tensors
from layerglass.runtimes.torch.private import tree_flatten, tree_unflatten
from layerglass.runtimes.torch.state import preserved
from layerglass.runtimes.trace import StepError


class OpaqueKernel:
    """Calls a function again, with other tensors in the places of those that it got."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, owner: nn.Module) -> None:
        self._function, self._owner = function, owner
        parts, self._layout = tree_flatten((args, kwargs))
        self._places = {at: (x.device, x.dtype) for at, x in enumerate(parts) if isinstance(x, torch.Tensor)}
        self._parts = [None if at in self._places else part for at, part in enumerate(parts)]

    @staticmethod
    def tensors(args: Any, kwargs: Any) -> list[torch.Tensor]:
        return [part for part in tree_flatten((args, kwargs))[0] if isinstance(part, torch.Tensor)]

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        parts = list(self._parts)
        for (at, (device, dtype)), array in zip(self._places.items(), inputs, strict=False):
            widens = exact and dtype in (torch.float16, torch.bfloat16)
            if widens and self._function is self._owner:
                raise StepError("a module's own kernel may work in its dtype only")
            parts[at] = to_tensor(array).to(device, torch.float32 if widens else dtype, copy=True)
        args, kwargs = tree_unflatten(parts, self._layout)
        try:
            with uncompiled(), preserved(self._owner), torch.no_grad():
                return [to_array(x).copy() for x in named_tensors(self._function(*args, **kwargs)).values()]
        except Exception as error:  # It is the user's code.
            raise StepError(one_line(error)) from error
