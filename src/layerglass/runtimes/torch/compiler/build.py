"""A second build of a compiled model, whose graphs can be run in each of their forms."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from layerglass.base.errors import LayerglassError, described
from layerglass.formats.pytorch.tensors import to_array, to_tensor
from layerglass.runtimes.abilities import Generator
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.torch.compiler.buffers import GeneratedCode
from layerglass.runtimes.torch.compiler.history import CAPTURE, History
from layerglass.runtimes.torch.compiler.places import GraphCall
from layerglass.runtimes.torch.compiler.private import Backend, Generated, PrivateCache, Watcher
from layerglass.runtimes.torch.compiler.recorder import GraphRecorder, Real
from layerglass.runtimes.torch.dispatch import tensors_in
from layerglass.runtimes.torch.kernels import AtenKernel, Slot, map_arguments
from layerglass.runtimes.torch.private import no_dispatch_modes
from layerglass.runtimes.torch.scopes import Scope
from layerglass.runtimes.torch.state import Backup
from layerglass.runtimes.trace import StepError, Trace

if TYPE_CHECKING:
    from layerglass.runtimes.torch.model import TorchModel


@dataclass(slots=True)
class _Graph:
    """One graph that Dynamo captured."""

    module: fx.GraphModule
    backend: Backend
    finished: int
    """The time at which the graph left Dynamo's operators behind."""
    caller: Scope | None = None
    is_opaque: bool = False
    """Its back end runs code that calls no PyTorch operator."""


@dataclass(slots=True)
class _Run:
    recorder: GraphRecorder
    time: int | None
    is_real: bool
    """The generated code runs too, and each result that it stores replaces the graph's."""
    graphs: int = 0
    must_repeat: bool = False


class Compiler:
    """It lasts as long as the model, so that a sweep compiles once."""

    def __init__(self) -> None:
        self.cache, self._history = PrivateCache(), History()
        self.stages: dict[int, str] = {}
        self.backends: list[Backend] = []
        self._run: _Run | None = None

    def trace(
        self, model: TorchModel, feeds: Mapping[str, Any], keep_all: bool, time: int | None, is_real: bool
    ) -> GraphRecorder:
        try:
            with self.cache.compiling(Watcher(self._wrap_backend, self._on_pass, self._wrap_code)):
                while True:
                    backup = Backup()
                    self._run = run = _Run(GraphRecorder(model.module, keep_all, backup), time, is_real)
                    model.trace_compiled(feeds, run.recorder, backup)
                    if not run.graphs:
                        raise StepError("no graph was compiled")
                    if not run.must_repeat:
                        return run.recorder
        except (AttributeError, ImportError) as error:
            raise StepError(f"PyTorch {torch.__version__} lacks a private API that this needs") from error
        except LayerglassError as error:
            raise StepError(described(error.__cause__ or error)) from error
        finally:
            self._run = None

    def _on_pass(self, module: fx.GraphModule, name: str | None) -> None:
        self._history.note(module, name and f"Inductor's pass {name}")

    def _wrap_backend(self, backend: Backend) -> Backend:
        self.backends.append(backend)

        def compile_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            self._history.note(module, CAPTURE)
            compiled = backend(module, inputs)
            forms = self._history.forms(module)
            self.stages |= {form.time: form.stage for form in forms}
            self._history.time += 1
            graph = _Graph(module, backend, forms[-1].time + 1)
            self.stages.setdefault(self._history.time, f"the back end {_name_of(backend)}")
            return lambda *args: self._call_graph(graph, compiled, args)

        return compile_graph

    def _call_graph(self, graph: _Graph, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        if (run := self._run) is None:
            return compiled(*args)
        recorder, caller = run.recorder, run.recorder.places.caller()
        run.graphs += 1
        graph.caller = caller if graph.caller is None else graph.caller
        with recorder.places.calling(GraphCall(graph.caller, caller)):
            if graph.is_opaque or (run.time is not None and run.time < graph.finished):
                form, real = self._history.at(graph.module, 0 if graph.is_opaque else run.time), {}
                if run.is_real:
                    with no_dispatch_modes():
                        results = compiled(*(_spare(x, is_written=False) for x in args))
                    real = _outputs(form, results, Generator(f"the back end {_name_of(graph.backend)}"))
                return recorder.run_graph(graph.module, form, args, real)
            recorder.meet(args)
            before = recorder.unexplained
            recorder.meet(results := compiled(*args))
            if recorder.unexplained > before:
                graph.is_opaque = run.must_repeat = True
            return results

    def _wrap_code(self, generated: Generated, call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        code = GeneratedCode(generated.file, (buffer.name for buffer in generated.buffers))
        self.stages |= {form.time: form.stage for form in self._history.forms(generated.module)}

        def real_results(form: fx.Graph, args: Sequence[Any]) -> tuple[Real, Sequence[Any]]:
            with no_dispatch_modes(), code.reading() as stored:
                results = call([_spare(x, index in generated.written) for index, x in enumerate(args)])
            real = _outputs(form, results, Generator("Inductor", None, code.file))
            for name, node in generated.buffers:
                if name in stored:  # Of two nodes that share a buffer, the second does nothing.
                    tensor = stored.pop(name)
                    generator = Generator("Inductor", code.kernels[name], code.file)
                    real[node] = (real[node][0] if node in real else tensor), generator
            return real, results

        def run_graph(args: list[Any]) -> Any:
            if (run := self._run) is None:
                return call(args)
            form, known = self._history.at(generated.module, run.time), run.recorder.unexplained
            with torch.no_grad():
                real, laid_out = real_results(form, args) if run.is_real else ({}, None)
                results = run.recorder.run_graph(generated.module, form, args, real)
            run.recorder.unexplained = known  # All of this graph was seen.
            return list(map(run.recorder.as_generated, results, laid_out or results))

        return run_graph


class Build:
    """See `runtimes.CompiledBuild`."""

    def __init__(self, compiler: Compiler, model: TorchModel, feeds: Mapping[str, Any]) -> None:
        self._compiler, self._model = compiler, model
        recorder = compiler.trace(model, feeds, keep_all=False, time=None, is_real=True)
        self.trace, self.generated = recorder.trace, recorder.generated

    def stages(self) -> list[tuple[str, Model]]:
        found = sorted(self._compiler.stages.items())
        return [
            (stage, _Stage(self._compiler, self._model, None if time == found[-1][0] else time))
            for time, stage in found
        ]

    def compiled_alone(self, calls: Mapping[int, Sequence[Any]]) -> dict[int, list[Any]]:
        kernels = {step: kernel for step in calls if isinstance(kernel := self.trace.kernels[step], AtenKernel)}
        counts: list[int] = []

        def separately(*tensors: torch.Tensor) -> list[torch.Tensor]:
            given = iter(tensors)
            made = []
            for kernel in kernels.values():
                args, kwargs = _filled(kernel, lambda _: next(given))
                made.append(tensors_in(kernel.call[0](*args, **kwargs)))
            counts[:] = map(len, made)
            return [tensor for results in made for tensor in results]

        flat: list[torch.Tensor] = []
        for step, kernel in kernels.items():
            slots: list[Slot] = []
            _filled(kernel, slots.append)
            flat += [to_tensor(calls[step][slot.index]).to(slot.device, copy=True) for slot in slots]
        try:
            with torch.no_grad():
                module = make_fx(separately, tracing_mode="fake")(*flat)
                results = iter(self._compiler.backends[0](module, flat)(*flat))
        except Exception as error:  # A back end may raise anything.
            raise StepError(described(error)) from error
        return {step: [to_array(next(results)) for _ in range(n)] for step, n in zip(kernels, counts, strict=True)}


class _Stage(Model):
    """The model with its graphs as they were at one time, run by PyTorch's own operators."""

    def __init__(self, compiler: Compiler, model: TorchModel, time: int | None) -> None:
        super().__init__(model.label)
        self._compiler, self._model, self._time = compiler, model, time

    def input_specs(self) -> list[InputSpec]:
        return self._model.input_specs()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self.trace(feeds, keep_all=False).outputs()

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        return self._compiler.trace(self._model, feeds, keep_all, self._time, is_real=False).trace


@contextlib.contextmanager
def rebuilt(compiler: Compiler, model: TorchModel, feeds: Mapping[str, Any]) -> Iterator[Build]:
    try:
        yield Build(compiler, model, feeds)
    finally:
        compiler.cache.close()


def _spare(argument: Any, is_written: bool) -> Any:
    """Generated code reuses the memory of its inputs, which the graph's operators have yet to read."""
    if not isinstance(argument, torch.Tensor) or (isinstance(argument, nn.Parameter) and not is_written):
        return argument
    storage = argument.untyped_storage().clone()
    empty = torch.empty(0, dtype=argument.dtype, device=argument.device)
    return empty.set_(storage, argument.storage_offset(), argument.shape, argument.stride())


def _filled(kernel: AtenKernel, fill: Callable[[Slot], Any]) -> tuple[list[Any], dict[str, Any]]:
    def filled(argument: Any) -> Any:
        return map_arguments(argument, lambda item: fill(item) if isinstance(item, Slot) else item)

    _, args, kwargs = kernel.call
    return list(map(filled, args)), {name: filled(argument) for name, argument in kwargs.items()}


def _outputs(graph: fx.Graph, results: Sequence[Any], generator: Generator) -> dict[str, Any]:
    (nodes,) = next(iter(reversed(graph.nodes))).args
    return {
        node.name: (tensor, generator)
        for node, tensor in zip(nodes, results, strict=True)
        if isinstance(node, fx.Node) and tensors_in(tensor)
    }


def _name_of(backend: Backend) -> str:
    return getattr(backend, "compiler_name", None) or getattr(backend, "__name__", type(backend).__name__)
