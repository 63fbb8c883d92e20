"""Traces a compiled model: each graph one operator at a time, beside the results of its real code."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from layerglass.runtimes.abilities import Generator
from layerglass.runtimes.torch.compiler.places import Places
from layerglass.runtimes.torch.dispatch import tensors_in
from layerglass.runtimes.torch.memory import window_of
from layerglass.runtimes.torch.private import no_dispatch_modes, storage_key
from layerglass.runtimes.torch.recorder import Recorder
from layerglass.runtimes.torch.state import Backup
from layerglass.runtimes.trace import Kind

Real = Mapping[str, tuple[torch.Tensor, Generator]]
"""What the real code computed, by the name of the graph's node."""

_AS_EAGER: dict[Any, Any] = {torch.ops.prims.convert_element_type.default: torch.Tensor.to}


class GraphRecorder(Recorder):
    def __init__(self, model: nn.Module, keep_all: bool, backup: Backup) -> None:
        super().__init__(model, keep_all, {}, backup)
        self.places = self._scopes = Places(model)
        self.generated: dict[int, Generator] = {}
        """The steps that put a real result in the place of another one that the graph's operators gave."""
        self.unexplained = 0
        """How many tensors have appeared that no operator made and no graph stores."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def watching_python(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # Dynamo would compile a function mode into the graph.

    def run_graph(self, module: fx.GraphModule, graph: fx.Graph, args: Sequence[Any], real: Real) -> Any:
        self.meet(args)
        try:
            return _Runner(self, module, graph, real, args).run(*args, enable_io_processing=False)
        finally:
            self.places.node = None

    def meet(self, tensors: Sequence[Any]) -> None:
        """These cross the border of a graph, so they are stored."""
        with no_dispatch_modes():
            for tensor in tensors_in(tensors):
                if not self.trace.graph.values[value := self.value_of(tensor)].constant:
                    self._keep(value, tensor)

    def replace(self, computed: torch.Tensor, real: torch.Tensor, generator: Generator) -> torch.Tensor:
        with no_dispatch_modes():
            value, is_same = self.value_of(computed), torch.equal(computed, real)
            if not is_same:
                (value,) = self._add_step("kernel", Kind.MOVE, _unchanged, [value], [real], {}, keep=False)
                self.generated[len(self.trace.kinds) - 1] = generator
                if not computed.requires_grad:  # Else only this tensor is tied to the backward pass.
                    computed = torch.empty_like(computed)
                computed.data.copy_(real)
                self._memory(computed, foreign=False).put(window_of(computed), value)
            self._keep(value, computed)
        return computed

    def as_generated(self, computed: Any, real: Any) -> Any:
        """The code of the backward pass insists on the strides that the forward code gave."""
        if not isinstance(computed, torch.Tensor) or computed.stride() == real.stride():
            return computed
        self._memory(real, foreign=False).put(window_of(real), self.value_of(computed), changes_data=False)
        return real

    def _add_constant(self, tensor: torch.Tensor, otherwise: str = "constant") -> int:
        index = super()._add_constant(tensor, otherwise)
        if self.trace.graph.values[index].auxiliary and tensor.is_floating_point() and tensor.numel() > 1:
            module = self.places.running()[0]
            stored = (*vars(module).values(), *module.buffers(), *module.parameters()) if module else ()
            self.unexplained += not any(tensor is other for other in stored)
        return index


class _Runner(fx.Interpreter):
    def __init__(
        self, recorder: GraphRecorder, module: fx.GraphModule, graph: fx.Graph, real: Real, args: Sequence[Any]
    ) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False
        self._recorder, self._real = recorder, real
        self._given = [storage_key(tensor) for tensor in tensors_in(args) if tensor.layout == torch.strided]
        self._given_ids = set(map(id, self._given))

    def run_node(self, n: fx.Node) -> Any:
        self._recorder.places.node = n
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        result = getattr(self, n.op)(_AS_EAGER.get(n.target, n.target), args, kwargs)
        if n.name not in self._real or not isinstance(result, torch.Tensor):
            return result
        real, generator = self._real[n.name]
        fits = (real.shape, real.dtype, real.layout) == (result.shape, result.dtype, torch.strided)
        if not fits or id(storage_key(result)) in self._given_ids:
            return result
        return self._recorder.replace(result, real, generator)


def _unchanged(inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
    return inputs[:1]
