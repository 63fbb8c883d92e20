"""Steps whose insides the dispatcher does not show: code with a kernel of its own, or a higher-order operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from layerglass.base.errors import one_line
from layerglass.formats.pytorch.tensors import copied_array, to_tensor
from layerglass.runtimes.torch.compiled import uncompiled
from layerglass.runtimes.torch.dispatch import is_higher_order
from layerglass.runtimes.torch.modules import named_tensors
from layerglass.runtimes.torch.private import tree_flatten, tree_unflatten
from layerglass.runtimes.torch.state import Backup, preserved
from layerglass.runtimes.trace import StepError


class OpaqueKernel:
    """Calls a function again, with other tensors in the places of those that it got."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        owner: nn.Module,
        written: Sequence[int] = (),
        state: Sequence[torch.Tensor] = (),
    ) -> None:
        """The tensors at the positions `written` follow its results. `state` is the user's, and it writes there too."""
        self._function, self._owner, self._written, self._state = function, owner, written, state
        parts, self._layout = tree_flatten((args, kwargs))
        self._places = {at: (x.device, x.dtype) for at, x in enumerate(parts) if isinstance(x, torch.Tensor)}
        self._shapes = {at: parts[at].shape for at in self._places}
        self._parts = [None if at in self._places else part for at, part in enumerate(parts)]

    @staticmethod
    def tensors(args: Any, kwargs: Any) -> list[torch.Tensor]:
        return [part for part in tree_flatten((args, kwargs))[0] if isinstance(part, torch.Tensor)]

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        parts = list(self._parts)
        for (at, (device, dtype)), array in zip(self._places.items(), inputs, strict=False):
            widens = exact and dtype in (torch.float16, torch.bfloat16)
            if (widens or array.shape != self._shapes[at]) and not is_higher_order(self._function):
                raise StepError("a kernel that gets pointers may work only in its own dtype and shapes")
            parts[at] = to_tensor(array).to(device, torch.float32 if widens else dtype, copy=True)
        args, kwargs = tree_unflatten(parts, self._layout)
        try:
            with uncompiled(), preserved(self._owner), Backup(self._state), torch.no_grad():
                made, given = named_tensors(self._function(*args, **kwargs)), self.tensors(args, kwargs)
                return [copied_array(x.detach()) for x in (*made.values(), *(given[at] for at in self._written))]
        except Exception as error:  # It is the user's code.
            raise StepError(one_line(error)) from error


class GradientKernel(OpaqueKernel):
    """Gives the gradient of a quantized linear layer's input. Its step lists the weight too."""
