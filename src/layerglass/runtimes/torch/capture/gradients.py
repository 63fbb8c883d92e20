"""The gradients that enter and leave one call of a module.

A full backward hook would put views around the module, which forbids in-place operators and changes the order in
which gradients are summed. Hooks on autograd's own nodes change nothing.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from layerglass.formats.capture.lines import Differentiated, Line
from layerglass.runtimes.torch.private import node_number

Edge = tuple[Any, int]


def edge_of(tensor: torch.Tensor) -> Edge:
    """Where a tensor's gradient goes. A leaf stands for its own accumulator."""
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn is not None else (id(tensor), 0)


def _added(total: torch.Tensor, term: torch.Tensor) -> torch.Tensor:
    """`total` is our own copy, so it needs no new memory."""
    is_plain = type(total) is type(term) is torch.Tensor and not total.is_sparse
    return total.add_(term) if is_plain and total.shape == term.shape else total + term


class BackwardRecorder:
    def __init__(self, call: int, record: Callable[[torch.Tensor], int], write: Callable[[Line], None]) -> None:
        self._call, self._record, self._write = call, record, write
        self.handles: list[Any] = []
        self._arrived: dict[str, int] = {}
        self._left: dict[str, int] = {}
        self._sums: dict[str, torch.Tensor] = {}
        self._awaited: dict[str, int] = {}
        self._started: float | None = None

    def watch_outputs(self, outputs: Mapping[str, torch.Tensor]) -> None:
        for key, tensor in outputs.items():
            if tensor.grad_fn is not None:
                self.handles.append(tensor.register_hook(functools.partial(self._arrive, key)))

    def watch_inputs(self, outputs: Mapping[str, torch.Tensor], inputs: Mapping[Edge, str], first_node: int) -> None:
        """Only this call's share of each input's gradient counts, so the edges that leave the call are watched."""
        waiting = [tensor.grad_fn for tensor in outputs.values() if inputs and tensor.grad_fn is not None]
        seen = set()
        while waiting:
            node: Any = waiting.pop()
            if node in seen or node_number(node) < first_node:
                continue
            seen.add(node)
            leaving = []
            for position, (after, number) in enumerate(node.next_functions):
                leaf = getattr(after, "variable", None)
                if (key := inputs.get((after, number) if leaf is None else (id(leaf), 0))) is not None:
                    leaving.append((position, key))
                    self._awaited[key] = self._awaited.get(key, 0) + 1
                elif after is not None and leaf is None:
                    waiting.append(after)
            if leaving:
                self.handles.append(node.register_hook(functools.partial(self._leave, leaving)))

    def finish(self) -> None:
        """Some edges never carry a gradient, as those of an output that is not used."""
        for key in list(self._sums):
            self._left[key] = self._record(self._sums.pop(key))
        if self._started is not None:
            seconds = round(time.perf_counter() - self._started, 7) if self._left and not self._awaited else None
            ordered = (dict(sorted(slots.items())) for slots in (self._arrived, self._left))
            self._write(Differentiated(self._call, *ordered, seconds))  # type: ignore[call-arg, arg-type]
        self._started = None

    def _arrive(self, key: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None and key not in self._arrived:
            if not self._arrived:  # This gives the call its place among its siblings.
                self._write(Differentiated(self._call, {}, {}))
            self._arrived[key] = self._record(gradient)
            self._started = self._started or time.perf_counter()

    def _leave(self, leaving: list[tuple[int, str]], gradients: Any, _: Any) -> None:
        for position, key in leaving:
            if key not in self._awaited:  # A second backward pass through the same graph.
                continue
            self._awaited[key] -= 1
            if (gradient := gradients[position]) is not None:
                last = not self._awaited[key]
                if key in self._sums:
                    self._sums[key] = _added(self._sums[key], gradient.detach())
                else:  # Autograd may add to a gradient in place once it has it.
                    self._sums[key] = gradient if last else gradient.detach().clone()
            if not self._awaited[key]:
                del self._awaited[key]
                if key in self._sums:
                    self._left[key] = self._record(self._sums.pop(key))
        if not self._awaited:
            self.finish()
