"""An nn.Module as a model that `diff` can run."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError, described
from layerglass.formats.pytorch.tensors import copied_array, to_array, to_tensor
from layerglass.graph import Graph
from layerglass.runtimes.abilities import CompiledBuild, Parameter, StepRecorder
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.inputs.nesting import non_tensors, rebuilt
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.torch.calls import CallRecorder
from layerglass.runtimes.torch.compiled import is_compiled, uncompiled
from layerglass.runtimes.torch.deferred import WeightWrittenError, hold_weights, needs_memory
from layerglass.runtimes.torch.modules import Tensors, device_of, named_tensors, signature_of, stored_tensors
from layerglass.runtimes.torch.private import tree_unflatten
from layerglass.runtimes.torch.real_forms import real_forms
from layerglass.runtimes.torch.recorder import Recorder
from layerglass.runtimes.torch.scopes import call_model, is_user_code
from layerglass.runtimes.torch.sharding import gathered, unwrapped
from layerglass.runtimes.torch.specs import input_specs
from layerglass.runtimes.torch.state import Backup, differentiable, preserved
from layerglass.runtimes.trace import GRADIENT, RealForms, StepError, Trace

if TYPE_CHECKING:
    from layerglass.runtimes.cut import Cut
    from layerglass.runtimes.decoding import Decoder

_Parameter = inspect.Parameter


class TorchModel(Model):
    def __init__(self, module: nn.Module, label: str, dtype: str | None = None) -> None:
        """`dtype` is that of the inputs of a module that stores no floats."""
        super().__init__(label)
        self._asked_dtype = getattr(torch, dtype or "", None)
        self._outermost = module
        self.module = module = getattr(module, "_orig_mod", module)
        """Without the wrapper of `torch.compile`, which hides the signature and changes every name."""
        self.folder = getattr(module, "name_or_path", None) or None
        self._signature = signature_of(module)
        self.takes_other_settings = any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in self._signature)
        # A Hugging Face model names all its tensors, and would silently drop any other.
        self.takes_other_tensors = self.takes_other_settings and not hasattr(module, "main_input_name")
        self._seeds: Mapping[str, Array] | None = None
        self._written: list[torch.Tensor] | None = None  # The user's tensors that the latest trace wrote to.
        self._compilers: list[Any] = []  # One at most, which the copies that `with_backward` makes share.

    # These walk all modules, so they are lazy: a training loop may open a capture, and so a model, at every step.
    @functools.cached_property
    def compiled_modules(self) -> list[str]:
        inside = [path for path, part in self.module.named_modules() if is_compiled(part)]
        return [""] * (self._outermost is not self.module) + inside

    @functools.cached_property
    def device(self) -> torch.device:
        return device_of(self.module)

    @functools.cached_property
    def _dtype(self) -> torch.dtype | None:
        floats = (x.dtype for x in stored_tensors(self.module).values() if x.is_floating_point())
        return next(floats, self._asked_dtype)

    def input_specs(self) -> list[InputSpec]:
        return input_specs(self.module, self._signature)

    def parameters(self) -> dict[str, Parameter]:
        stored = stored_tensors(self.module)
        return {name: Parameter(functools.partial(to_array, x), x.requires_grad) for name, x in stored.items()}

    def with_backward(self, seeds: Mapping[str, Array]) -> TorchModel:
        hold_weights(self.module)
        model = copy.copy(self)
        model._seeds = seeds
        return model

    @contextlib.contextmanager
    def using_weights(self, weights: Mapping[str, Array]) -> Iterator[None]:
        hold_weights(self.module)
        stored = stored_tensors(self.module)
        before = {name: stored[name].data for name in weights}
        try:
            for name, array in weights.items():
                stored[name].data = to_tensor(array).to(before[name], copy=True)
            yield
        finally:
            for name, tensor in before.items():
                stored[name].data = tensor

    def real_forms(self, flow: Dataflow) -> RealForms:
        return real_forms(flow)

    def write_reproducer(self, cut: Cut, folder: Path, name: str, side: str, optimized: bool) -> str:
        from layerglass.runtimes.torch.reproducer import function_and_inputs

        function, inputs = function_and_inputs(cut, side)
        np.savez(folder / f"{side}_inputs.npz", **inputs)  # type: ignore[arg-type]
        return function

    def locate_error(self, error: BaseException) -> tuple[str | None, str | None]:
        paths = {id(module): path for path, module in self.module.named_modules()}
        module = source = None
        for frame, line in traceback.walk_tb(error.__traceback__):
            if (path := paths.get(id(frame.f_locals.get("self")))) is not None:
                module, file = path, frame.f_code.co_filename
                source = f"{file}:{line}" if is_user_code(file) else source
        return module, source

    def step_recorder(self, operators: bool, modules: Sequence[str]) -> StepRecorder:
        from layerglass.runtimes.torch.capture.recorder import ModelRecorder

        return ModelRecorder(self._outermost, operators, modules)

    def run_captured(self, feeds: Mapping[str, Any], backward: bool, capture: Callable[[Any], Any]) -> None:
        hold_weights(self.module)
        arguments, generator = self.as_arguments(feeds), np.random.default_rng(0)
        with preserved(self.module), torch.set_grad_enabled(backward), capture(self.module):
            result = self.forward(arguments)
            if backward:
                ends = [end for end in named_tensors(result).values() if end.requires_grad]
                seeds = [to_tensor(np.asarray(generator.standard_normal(x.shape, np.float32))).to(x) for x in ends]
                wanted = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
                torch.autograd.grad(ends, wanted, seeds, allow_unused=True)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._run(feeds, fused=True)

    def run_uncompiled(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with uncompiled():
            return self._run(feeds, fused=False)

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        try:
            return self.trace_with(feeds, keep_all, {})
        except (LayerglassError, WeightWrittenError) as error:
            if needs_memory(error.__cause__ or error) and hold_weights(self.module):
                return self.trace_with(feeds, keep_all, {})
            raise

    def decoder(self) -> Decoder | None:
        from layerglass.runtimes.torch.decoder import decoder_of

        return decoder_of(self, self._signature)

    def trace_with(
        self,
        feeds: Mapping[str, Any],
        keep_all: bool,
        replaced: Mapping[int, Array],
        calls: Callable[[CallRecorder, dict[str, Any]], Any] | None = None,
    ) -> Trace:
        """`calls` takes the place of the one call of the module."""
        backup = Backup()
        with contextlib.ExitStack() as stack:
            stack.enter_context(uncompiled())
            stack.enter_context(gathered(self.module))
            stack.enter_context(preserved(self.module))
            recorder = self._recorder(keep_all, replaced, backup)
            arguments, wanted = stack.enter_context(self._prepared(feeds, backup, recorder))
            stack.enter_context(recorder.following(self.module))
            self._record(recorder, functools.partial(calls or self.recorded_call, recorder, arguments), wanted)
        self._written = backup.tensors
        return recorder.trace

    def _recorder(self, keep_all: bool, replaced: Mapping[int, Array], backup: Backup) -> CallRecorder:
        return CallRecorder(self.module, keep_all, replaced, backup)

    def recompiled(self, feeds: Mapping[str, Any]) -> contextlib.AbstractContextManager[CompiledBuild]:
        from layerglass.runtimes.torch.compiler.build import Compiler, rebuilt

        self._compilers[:] = self._compilers or [Compiler()]
        return rebuilt(self._compilers[0], self, feeds)

    def trace_compiled(self, feeds: Mapping[str, Any], recorder: Recorder, backup: Backup) -> None:
        """With no hook, which the compiler would take for a part of the model."""
        with self._as_deployed(feeds, backup, recorder, fused=True) as (arguments, wanted):
            self._record(recorder, functools.partial(self.forward, arguments, as_deployed=True), wanted)

    def _record(self, recorder: Recorder, call: Callable[[], Any], wanted: Tensors) -> None:
        trace, result = recorder.trace, self._recorded(recorder, call, "does not run on these inputs")
        trace.graph.name = type(self.module).__name__
        if not (outputs := named_tensors(result)):
            raise LayerglassError(f"{self.label}: it returns no tensor, but {type(result).__name__}; wrap it")
        for name, other in non_tensors("", result):
            trace.skipped.append((f"the output {name}, which is a Python {type(other).__name__}", 0))
        for name, tensor in outputs.items():
            recorder.add_output(name, tensor)
        if self._seeds is not None:
            seeds = self._seed_tensors(outputs)
            for name, seed in seeds.items():
                recorder.add_input(GRADIENT + name, seed)
            trace.backward_from = len(trace.kinds)
            backward = functools.partial(self._gradients, outputs, seeds, wanted)
            found = self._recorded(recorder, backward, "fails in its backward pass")
            used = {value.name for value in trace.graph.values}
            for name, gradient in found.items():
                if gradient is not None or name in used:  # Zeros show a gradient that only the other side has.
                    recorder.add_output(
                        GRADIENT + name, torch.zeros_like(wanted[name]) if gradient is None else gradient
                    )

    def recorded_call(self, recorder: CallRecorder, arguments: dict[str, Any]) -> Any:
        return recorder.whole_call(*self._arranged(arguments))

    def as_arguments(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return {name: rebuilt(name, feed, lambda _, array: self._as_tensor(array)) for name, feed in feeds.items()}

    def _as_tensor(self, array: Array) -> torch.Tensor:
        """A copy, on the model's device and in its dtype."""
        tensor = to_tensor(array)
        dtype = self._dtype or torch.float32 if tensor.is_floating_point() else tensor.dtype
        dtype = torch.complex128 if tensor.is_complex() and self._dtype == torch.float64 else dtype
        return tensor.to(self.device, dtype, copy=True)

    def forward(self, arguments: dict[str, Any], as_deployed: bool = False) -> Any:
        args, kwargs = self._arranged(arguments)
        return (self._outermost if as_deployed else self.module)(*args, **kwargs)

    def _arranged(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Each argument by position or by keyword, as the module's signature asks."""
        kinds = {parameter.name: parameter.kind for parameter in self._signature}
        keywords = dict(arguments)
        unnamed = [name for name in arguments if name not in kinds]
        spread = _Parameter.VAR_POSITIONAL in kinds.values() and unnamed
        if (layout := getattr(self.module, "_in_spec", None)) is not None:
            # A module from torch.export takes each input in the way that it was given at export.
            given = tree_unflatten([None] * layout.num_leaves, layout)
            by_keyword = given[1] if [type(part) for part in given] == [tuple, dict] else {}  # 2.1 may list only args.
            ordered = [name for name in (*kinds, *unnamed) if name not in by_keyword]
        elif spread and (_Parameter.VAR_KEYWORD not in kinds.values() or unnamed[0].isdigit()):
            ordered = [name for name, kind in kinds.items() if kind < _Parameter.VAR_POSITIONAL] + unnamed
        else:
            ordered = [name for name, kind in kinds.items() if kind is _Parameter.POSITIONAL_ONLY]
        return [keywords.pop(name) for name in ordered if name in keywords], keywords

    def _run(self, feeds: Mapping[str, Any], fused: bool) -> dict[str, Any]:
        """With no hook and no dispatch mode, either of which would keep compiled code from running."""
        if self._written is None:
            self.trace(feeds, keep_all=False)
        backup = Backup(self._written or ())
        with self._as_deployed(feeds, backup, None, fused) as (arguments, wanted):
            try:
                outputs = named_tensors(self.forward(arguments, as_deployed=True))
                found = {} if self._seeds is None else self._gradients(outputs, self._seed_tensors(outputs), wanted)
            except Exception as error:
                raise StepError(described(error)) from error
            outputs |= {
                GRADIENT + name: torch.zeros_like(wanted[name]) if x is None else x for name, x in found.items()
            }
            return {name: copied_array(unwrapped(tensor)) for name, tensor in outputs.items()}

    @contextlib.contextmanager
    def _as_deployed(
        self, feeds: Mapping[str, Any], backup: Backup, recorder: Recorder | None, fused: bool
    ) -> Iterator[tuple[dict[str, Any], Tensors]]:
        with preserved(self.module, fused), self._prepared(feeds, backup, recorder) as prepared:
            for part in self.module.modules():
                if isinstance(part, nn.TransformerEncoder):
                    part.use_nested_tensor = False  # It would give zeros at padded positions, which is harmless.
            yield prepared

    @contextlib.contextmanager
    def _prepared(
        self, feeds: Mapping[str, Any], backup: Backup, recorder: Recorder | None
    ) -> Iterator[tuple[dict[str, Any], Tensors]]:
        """Gives the arguments and the tensors whose gradients are wanted."""
        backward = self._seeds is not None
        with contextlib.ExitStack() as stack:
            stack.enter_context(backup)
            stack.enter_context(torch.set_grad_enabled(backward))
            wanted: Tensors = dict(stack.enter_context(differentiable(self.module))) if backward else {}

            def as_input(name: str, array: Array) -> torch.Tensor:
                tensor = self._as_tensor(array)
                if recorder:
                    recorder.add_input(name, tensor)
                if backward and tensor.is_floating_point():
                    wanted[name] = tensor.requires_grad_()
                    tensor = tensor.clone()  # The model may write to its input, which a leaf does not allow.
                    if recorder:
                        recorder.add_alias(tensor, wanted[name])
                return tensor

            yield {name: rebuilt(name, feed, as_input) for name, feed in feeds.items()}, wanted

    def _seed_tensors(self, outputs: Tensors) -> Tensors:
        arrays = self._seeds or {}
        if lacking := arrays.keys() - outputs.keys():
            raise LayerglassError(f"{self.label}: it has no output {min(lacking)!r} to seed; leave out --backward")
        seeds = {
            name: to_tensor(np.array(x)).to(outputs[name]) for name, x in arrays.items() if outputs[name].requires_grad
        }
        if not seeds:
            raise LayerglassError(f"{self.label}: no output has a gradient; leave out --backward")
        return seeds

    def _recorded(self, recorder: Recorder, call: Callable[[], Any], failure: str) -> Any:
        try:
            with recorder.watching_python(), recorder:
                return call_model(call)
        except LayerglassError:
            raise
        except Exception as error:
            if "use_reentrant=True" in str(error) or "Checkpointing is not compatible" in str(error):
                raise LayerglassError(
                    f"{self.label}: reentrant checkpointing hides its gradients; "
                    "pass use_reentrant=False to torch.utils.checkpoint, or switch checkpointing off"
                ) from error
            lacks_kernel = "not implemented for '" in str(error) and "Half" in str(error)
            remedy = (
                "this PyTorch lacks float16 there, so use bfloat16 or a GPU" if lacks_kernel else "check the inputs"
            )
            raise LayerglassError(f"{self.label}: it {failure} ({described(error)}); {remedy}") from error

    def _gradients(self, outputs: Tensors, seeds: Tensors, wanted: Tensors) -> dict[str, torch.Tensor | None]:
        ends = [outputs[name] for name in seeds]
        found = torch.autograd.grad(ends, list(wanted.values()), list(seeds.values()), allow_unused=True)
        return dict(zip(wanted, found, strict=True))


def record_graph(module: nn.Module, inputs: Any = None) -> Graph:
    """A module's graph, from one run. Without inputs, seeded ones are made where the module shows what it takes."""
    model = TorchModel(module, type(module).__name__)
    (feeds,), _ = fit_inputs([model], inputs)
    return model.trace(feeds.arguments, keep_all=False).graph
