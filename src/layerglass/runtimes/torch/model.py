"""An nn.Module as a model that `diff` can run."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError, one_line
from layerglass.formats.pytorch.tensors import to_array, to_tensor
from layerglass.runtimes.inputs.nesting import leaves, non_tensors, rebuilt
from layerglass.runtimes.model import InputSpec
from layerglass.runtimes.torch.backup import Backup
from layerglass.runtimes.torch.compiled import is_compiled, uncompiled
from layerglass.runtimes.torch.recorder import Recorder
from layerglass.runtimes.torch.specs import input_specs
from layerglass.runtimes.torch.state import differentiable, preserved
from layerglass.runtimes.trace import GRADIENT, StepError, Trace

_Parameter = inspect.Parameter


class TorchModel:
    differentiates = True

    def __init__(self, module: nn.Module, label: str, folder: str | None = None, example: Any = None) -> None:
        self._outermost = module
        self.module = module = getattr(module, "_orig_mod", module)
        """Without the wrapper of `torch.compile`, which hides the signature and changes every name."""
        self.compiled = [path for path, part in module.named_modules() if is_compiled(part)]
        """The paths of the modules that are compiled."""
        if self._outermost is not module:
            self.compiled.insert(0, "")
        self.label = label
        self.folder = folder or getattr(module, "name_or_path", None) or None
        self.example = example
        self.notes: list[str] = []
        try:
            self._parameters = list(inspect.signature(module.forward).parameters.values())
        except ValueError:  # TorchScript's methods have no signature.
            self._parameters = [_Parameter("args", _Parameter.VAR_POSITIONAL)]
        self.takes_any_keyword = any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in self._parameters)
        self.names_its_tensors = hasattr(module, "main_input_name")
        stored = list(itertools.chain(module.parameters(), module.buffers()))
        self._device = stored[0].device if stored else torch.device("cpu")
        self._dtype = next((tensor.dtype for tensor in stored if tensor.is_floating_point()), None)

    def input_specs(self) -> list[InputSpec]:
        return input_specs(self.module, self._parameters)

    def run(
        self,
        feeds: Mapping[str, Any],
        record: bool,
        seeds: Mapping[str, Array] | None = None,
        pins: Mapping[int, Array] | None = None,
    ) -> Trace:
        """With `seeds`, the gradient of each output named there, the backward pass is part of the execution."""
        backup = Backup()
        recorder = Recorder(self.module, record, pins or {}, backup)
        with contextlib.ExitStack() as stack:
            stack.enter_context(preserved(self.module))
            stack.enter_context(uncompiled())
            stack.callback(backup.restore)
            stack.enter_context(torch.set_grad_enabled(seeds is not None))
            wanted: dict[str, torch.Tensor] = {}
            if seeds is not None:
                wanted.update(stack.enter_context(differentiable(self.module)))

            def as_input(name: str, array: Array) -> torch.Tensor:
                tensor = self._as_tensor(array)
                if seeds is not None and tensor.is_floating_point():
                    wanted[name] = tensor.requires_grad_()
                    tensor = tensor.clone()  # The model may write to its input, which a leaf does not allow.
                    recorder.add_input(name, wanted[name])
                    recorder.add_alias(tensor, wanted[name])
                else:
                    recorder.add_input(name, tensor)
                return tensor

            arguments = {name: rebuilt(name, feed, as_input) for name, feed in feeds.items()}
            stack.enter_context(recorder.scopes.following(self.module))
            result = self._call_model(recorder, lambda: self._forward(arguments), "does not run on these inputs")
            outputs = {name: leaf for name, leaf in leaves("", result) if isinstance(leaf, torch.Tensor)}
            if not outputs:
                raise LayerglassError(f"{self.label}: it returns no tensor, but {type(result).__name__}; wrap it")
            for name, other in non_tensors("", result):
                recorder.trace.skipped.append((f"the output {name}, which is a Python {type(other).__name__}", 0))
            for name, tensor in outputs.items():
                recorder.add_output(name, tensor)
            if seeds is not None:
                self._backward(recorder, outputs, seeds, wanted)
        trace = recorder.trace
        trace.graph.name = type(self.module).__name__
        trace.rerun = lambda pinned: self.run(feeds, record, seeds, pinned)
        trace.deployed = lambda eager: self._run_deployed(feeds, seeds, backup, eager)
        return trace

    def _run_deployed(
        self, feeds: Mapping[str, Any], seeds: Mapping[str, Array] | None, backup: Backup, eager: bool
    ) -> dict[str, Array]:
        """With no hook and no dispatch mode, so that compiled code runs. `backup` holds what a run overwrites."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(preserved(self.module, fused=not eager))
            stack.enter_context(uncompiled() if eager else contextlib.nullcontext())
            stack.callback(backup.restore)
            stack.enter_context(torch.set_grad_enabled(seeds is not None))
            for part in self.module.modules():
                if isinstance(part, nn.TransformerEncoder):
                    part.use_nested_tensor = False  # It would give zeros at padded positions, which is harmless.
            wanted: dict[str, torch.Tensor] = {}
            if seeds is not None:
                wanted.update(stack.enter_context(differentiable(self.module)))

            def as_input(name: str, array: Array) -> torch.Tensor:
                tensor = self._as_tensor(array)
                if seeds is not None and tensor.is_floating_point():
                    wanted[name] = tensor.requires_grad_()
                    return tensor.clone()
                return tensor

            try:
                arguments = {name: rebuilt(name, feed, as_input) for name, feed in feeds.items()}
                outputs = dict(leaves("", self._forward(arguments, self._outermost)))
                if ends := {name: outputs[name] for name in seeds or () if outputs[name].requires_grad}:
                    gradients = [to_tensor(np.array(seeds[name])).to(end) for name, end in ends.items()]  # type: ignore[index]
                    found = torch.autograd.grad(
                        list(ends.values()), list(wanted.values()), gradients, allow_unused=True
                    )
                    for (name, tensor), gradient in zip(wanted.items(), found, strict=True):
                        outputs[GRADIENT + name] = torch.zeros_like(tensor) if gradient is None else gradient
            except Exception as error:
                raise StepError(f"{type(error).__name__}: {one_line(error)}") from error
            return {name: to_array(x).copy() for name, x in outputs.items() if isinstance(x, torch.Tensor)}

    def _as_tensor(self, array: Array) -> torch.Tensor:
        tensor = to_tensor(array)
        dtype = self._dtype or torch.float32 if tensor.is_floating_point() else tensor.dtype
        dtype = torch.complex128 if tensor.is_complex() and self._dtype == torch.float64 else dtype
        return tensor.to(self._device, dtype, copy=True)

    def _forward(self, arguments: dict[str, Any], module: nn.Module | None = None) -> Any:
        kinds = {parameter.name: parameter.kind for parameter in self._parameters}
        keywords = dict(arguments)
        unnamed = [name for name in arguments if name not in kinds]
        spread = _Parameter.VAR_POSITIONAL in kinds.values() and unnamed
        if (layout := getattr(self.module, "_in_spec", None)) is not None:
            # A module from torch.export takes each input in the way that it was given at export.
            _, by_keyword = layout.unflatten([None] * layout.num_leaves)
            ordered = [name for name in (*kinds, *unnamed) if name not in by_keyword]
        elif spread and (_Parameter.VAR_KEYWORD not in kinds.values() or unnamed[0].isdigit()):
            ordered = [name for name, kind in kinds.items() if kind < _Parameter.VAR_POSITIONAL] + unnamed
        else:
            ordered = [name for name, kind in kinds.items() if kind is _Parameter.POSITIONAL_ONLY]
        module = self.module if module is None else module
        return module(*[keywords.pop(name) for name in ordered if name in keywords], **keywords)

    def _backward(
        self,
        recorder: Recorder,
        outputs: Mapping[str, torch.Tensor],
        seeds: Mapping[str, Array],
        wanted: Mapping[str, torch.Tensor],
    ) -> None:
        ends = {name: outputs[name] for name in seeds if outputs[name].requires_grad}
        if not ends:
            raise LayerglassError(f"{self.label}: no output has a gradient; leave out --backward")
        gradients = [to_tensor(np.array(seeds[name])).to(end.device, end.dtype) for name, end in ends.items()]
        for name, gradient in zip(ends, gradients, strict=True):
            recorder.add_input(GRADIENT + name, gradient)
        recorder.trace.backward_from = len(recorder.trace.kinds)

        def differentiate() -> Sequence[torch.Tensor | None]:
            return torch.autograd.grad(list(ends.values()), list(wanted.values()), gradients, allow_unused=True)

        found = self._call_model(recorder, differentiate, "fails in its backward pass")
        used = {value.name for value in recorder.trace.graph.values}
        for name, result in zip(wanted, found, strict=True):
            if result is not None:
                recorder.add_output(GRADIENT + name, result)
            elif name in used:  # Constant zeros, so that a gradient that only one side has shows as a difference.
                recorder.add_output(GRADIENT + name, torch.zeros_like(wanted[name]))

    def _call_model(self, recorder: Recorder, call: Callable[[], Any], failure: str) -> Any:
        try:
            with _PythonReads(recorder), recorder:
                return call()
        except LayerglassError:
            raise
        except Exception as error:
            if "use_reentrant=True" in str(error):
                raise LayerglassError(
                    f"{self.label}: reentrant checkpointing hides its gradients; "
                    "pass use_reentrant=False to torch.utils.checkpoint, or switch checkpointing off"
                ) from error
            raise LayerglassError(
                f"{self.label}: it {failure} ({type(error).__name__}: {one_line(error)}); check the inputs"
            ) from error


class _PythonReads(TorchFunctionMode):
    """Notices tensors that leave PyTorch without an operator. What Python does with them shapes the run."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            self._recorder.add_guard(args[0])
        return func(*args, **(kwargs or {}))
