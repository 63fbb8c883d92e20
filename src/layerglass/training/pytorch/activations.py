"""Measures one step's activations: which units are dead or saturated, and samples of each layer's output."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from layerglass.runtimes.torch.hooks import Hook, local
from layerglass.runtimes.torch.modules import hook_modules
from layerglass.runtimes.torch.private import is_in_backward, own_modules, own_parameters
from layerglass.training.measuring import sample_of
from layerglass.training.pytorch.shards import is_part, labelled

_FUNCTIONS = ("relu", "relu6", "tanh", "sigmoid")
_DEAD_AFTER = 4
_TASK = "watch activations"

ZeroCounts = dict[str, torch.Tensor]
"""By layer, for how many measures in a row each unit gave zero. In one small batch, many live units do."""


class Activations(TorchFunctionMode):
    """A function mode, since many models call `relu` with no module around it. It is on only inside the model."""

    def __init__(self, model: nn.Module, units: bool, samples: bool, zero_counts: ZeroCounts) -> None:
        super().__init__()
        self.samples: dict[str, Any] = {}
        self._wants_units, self._wants_samples = units, samples
        self._zero_counts = zero_counts
        self._open: list[tuple[str, nn.Module]] = []
        self._calls: dict[str, int] = {}
        self._on = False
        self._shares: dict[str, torch.Tensor] = {}
        self._last: dict[str, torch.Tensor] = {}  # With no weights after them so far.
        self._hooks = hook_modules(model.named_modules(), Hook(self._enter, _TASK), Hook(self._leave, _TASK))

    def close(self) -> dict[str, float]:
        """The shares by tag. A last sigmoid is left out: it saturates when the model is sure, which is no fault."""
        self._hooks.close()
        return {tag: share.item() for tag, share in self._shares.items() if tag not in self._last}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").removesuffix("_")
        if name in _FUNCTIONS or (name == "hardtanh" and isinstance(self._open[-1][1], nn.ReLU6)):
            Hook(self._measure, _TASK)(name, result)
        return result

    def _enter(self, path: str, module: nn.Module, _: Any) -> None:
        if getattr(module, "_is_replica", False):  # DataParallel runs these side by side, on threads.
            return
        # Evaluation runs without gradients, and checkpointing calls modules again during the backward pass.
        if not self._open and torch.is_grad_enabled() and not is_in_backward():
            self._calls, self._on = {}, True
            if self._wants_units:
                self.__enter__()
        self._open.append((path, module))
        if self._on and own_parameters(module):
            self._last = {}

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        if not self._open or self._open[-1][1] is not module:  # An earlier hook raised before ours ran.
            return
        path, was_on = self._open.pop()[0], self._on
        if self._on and not self._open:
            self._on = False
            if self._wants_units:
                self.__exit__(None, None, None)
        output = output[0] if isinstance(output, tuple) and output else output
        is_layer = not own_modules(module) and "Dropout" not in type(module).__name__
        if was_on and self._wants_samples and is_layer and torch.is_tensor(output) and output.is_floating_point():
            tag = f"activations/{path or 'output'}"
            self.samples.setdefault(labelled(tag) if is_part(output) else tag, sample_of(local(output)))

    def _measure(self, function: str, result: Any) -> None:
        if not isinstance(result, torch.Tensor) or result.ndim < 2 or not result.numel():
            return
        path, module = self._open[-1]
        if "gelu" in type(module).__name__.lower():  # It is made of a tanh or a sigmoid, but does not saturate.
            return
        name = (
            path
            if path and not own_modules(module) and not own_parameters(module)
            else f"{path}.{function}".lstrip(".")
        )
        self._calls[name] = self._calls.get(name, 0) + 1
        name += f"_{self._calls[name] - 1}" * (self._calls[name] > 1)
        name, values = labelled(name) if is_part(result) else name, local(result)
        if function in ("tanh", "sigmoid"):
            centred = values if function == "tanh" else 2 * values - 1
            tag = f"saturated/{name}"
            self._shares[tag] = self._last[tag] = (centred.abs() > 0.99).float().mean()
        else:
            # A unit is a channel of an image, and else a position on the last axis.
            units = values.movedim(1 if values.ndim > 3 else -1, 0)
            is_zero = units.amax(tuple(range(1, units.ndim))) <= 0
            earlier = self._zero_counts.get(name)
            counted = earlier + 1 if earlier is not None and earlier.shape == is_zero.shape else _DEAD_AFTER
            self._zero_counts[name] = is_zero * counted
            self._shares[f"dead/{name}"] = (self._zero_counts[name] >= _DEAD_AFTER).float().mean()
