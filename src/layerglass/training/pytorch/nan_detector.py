"""Remembers what the model was called with in this step, and explains the first loss that is not finite."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import safetensors.numpy
import torch
from torch import nn

from layerglass.base.errors import one_line
from layerglass.base.files import write_atomically
from layerglass.runtimes.inputs.nesting import leaves, rebuilt
from layerglass.runtimes.torch.devices import autocast_dtype, random_state, set_random_state
from layerglass.runtimes.torch.hooks import GradientsReadyHook, Hook, NoCollectives, is_overflowing, local
from layerglass.runtimes.torch.modules import named_arguments, signature_of
from layerglass.runtimes.torch.scopes import call_model
from layerglass.runtimes.torch.state import Backup, preserved
from layerglass.training.payloads import as_array
from layerglass.training.pytorch.nan_tracer import NanTracer, Origin, dense_tensors, risky_operators
from layerglass.training.pytorch.shards import is_sharded
from layerglass.training.secret_texts import masked_text
from layerglass.training.state import unwrapped

if TYPE_CHECKING:
    from layerglass.training.loop import Training

_MOST_CALLS = 16
_LOSS = "the loss function"


class Call(NamedTuple):
    path: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random: torch.Tensor
    device: torch.device
    autocast: torch.dtype | None

    def named(self) -> dict[str, Any]:
        return named_arguments(signature_of(self.module), self.args, self.kwargs)

    def inputs(self) -> dict[str, Any]:
        return {name: argument for name, argument in self.named().items() if argument is not None}


class NanDetector:
    """Checks two small gradients just before each optimizer step, and investigates at once if either is not finite.

    It cannot wait for the loop to report a NaN loss: by then the optimizer has put the NaN into the weights.
    """

    def __init__(self, training: Training, outermost: nn.Module, loss_function: Any, parts: bool) -> None:
        self._training = training
        self._calls: collections.deque[Call] = collections.deque(maxlen=_MOST_CALLS)
        self._output_nodes: set[Any] = set()
        self._busy = self._done = False
        self._report: dict[str, Any] | None = None
        self._device = next((p.device for p in outermost.parameters()), torch.device("cpu"))
        watched = {"": outermost} | (dict(unwrapped(outermost).named_children()) if parts else {})
        if isinstance(loss_function, nn.Module):
            watched[_LOSS] = loss_function
        self._hooks = contextlib.ExitStack()
        for path, module in watched.items():
            if not isinstance(module, torch.jit.ScriptModule):
                remember = Hook(functools.partial(self._remember, path), "keep the batch")
                self._hooks.enter_context(module.register_forward_pre_hook(remember, with_kwargs=True))
                if path != _LOSS:
                    self._hooks.enter_context(module.register_forward_hook(Hook(self._note_outputs, "keep the batch")))
        for optimizer in training.optimizers:
            self._hooks.enter_context(
                optimizer.register_step_pre_hook(GradientsReadyHook(self._before_step, "look for a NaN"))
            )

    def last_call(self) -> Call | None:
        """The latest call of the model, or of its largest part if the step called only parts."""
        calls = [call for call in reversed(self._calls) if call.path != _LOSS]
        return max(calls, key=lambda call: sum(p.numel() for p in call.module.parameters()), default=None)

    def log_graph(self) -> None:
        if (call := self.last_call()) is not None and not is_sharded(self._training.model):
            with NoCollectives():
                self._training.run.log_graph(call.module, call.inputs())

    def examples(self) -> int:
        inputs = (dense_tensors((call.args, call.kwargs)) for call in self._calls if not call.path)
        return sum(next((len(tensor) for tensor in tensors if tensor.ndim), 0) for tensors in inputs)

    def explain(self, loss: Any, value: float | None) -> dict[str, Any] | None:
        """At the end of a step: the finding, if this is the first step that went wrong."""
        is_finite = value is None or math.isfinite(value)
        if not is_finite and not self._done:
            self._investigate()
        report, self._report = self._report, None
        if report is None:
            return None
        origin, backward = report.pop("origin"), report.pop("backward")
        if not is_finite and (origin is None or backward):
            origin, backward = self._origin_in_loss(loss), False
        what = "A gradient is not finite" if is_finite else f"The loss is {value}"
        sentence = (
            "running the model again does not show it, so it may come from the loss or another rank"
            if origin is None
            else origin.sentence
        )
        if origin is not None:
            sentence += " in the backward pass" * backward + f", at {origin.source}" * bool(origin.source)
            report |= {"operator": origin.operator, "layer": origin.layer}
        elif not self._calls:
            sentence = "the model is sharded or its call was not seen, so the operator is unknown"
        return {"evidence": f"{what}: {sentence}.", **report}

    def forget(self) -> None:
        self._calls.clear()
        self._output_nodes.clear()

    def close(self) -> None:
        self._hooks.close()
        self.forget()

    def _remember(self, path: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        is_inside = path not in ("", _LOSS) and any(not call.path for call in self._calls)
        if self._busy or is_inside or not torch.is_grad_enabled():
            return
        device = self._device = next((p.device for p in module.parameters()), self._device)
        random, autocast = random_state(device), autocast_dtype(device.type)
        self._calls.append(Call(path, unwrapped(module), args, dict(kwargs), random, device, autocast))

    def _note_outputs(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._busy and torch.is_grad_enabled():
            self._output_nodes = {tensor.grad_fn for tensor in dense_tensors(output)}

    def _before_step(self, optimizer: Any) -> None:
        if self._done or is_overflowing(optimizer):
            return
        # A NaN flows back to the first layer, unless a ReLU stops it; one from the loss is in the last layer too.
        held = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        ends = [min(some, key=lambda p: p.numel()) for some in (held[:6], held[-2:]) if some]
        if not all(math.isfinite(abs(local(p.grad).sum().item())) or local(p.grad).isfinite().all() for p in ends):
            self._investigate()

    def _investigate(self) -> None:
        self._done = self._busy = True
        try:
            origin, call, backward = None, self.last_call(), False
            self._report = {"origin": None, "backward": False}
            if is_sharded(self._training.model):
                self._calls.clear()  # Running a sharded model on one rank alone would hang.
                return
            for backward, each in ((way, each) for way in (False, True) for each in self._calls):
                try:
                    origin = _replay(each, backward)
                except Exception as error:  # The batch is still worth keeping.
                    cause = one_line(Exception(masked_text(str(error))), 80)
                    origin = Origin(None, None, f"the step cannot be run again ({cause})")
                if origin is not None:
                    call = call if each.path == _LOSS else each
                    break
            self._report = {"origin": origin, "backward": backward and origin is not None}
            if call is not None:
                self._report["batch"] = self._save_batch(call)
        finally:
            self._busy = False

    def _origin_in_loss(self, loss: Any) -> Origin | None:
        if not self._calls:
            return None
        risky = risky_operators(loss, self._output_nodes)
        sentence = "the model's outputs are finite, so it comes from the loss's own arithmetic or from the targets"
        if risky:
            sentence += f" (of its operators, only {' or '.join(risky)} can turn moderate numbers into it)"
        return Origin(risky[0] if len(risky) == 1 else None, None, sentence)

    def _save_batch(self, call: Call) -> str:
        """Saves the batch under the names of `forward`'s arguments, and the weights that it ran with."""
        run = self._training.run
        first = f"nonfinite/step-{self._training.coming_step}" + f"-rank{run.rank}" * bool(run.rank)
        names = itertools.chain([first], (f"{first}.{number}" for number in itertools.count(2)))
        name = next(name for name in names if not (run.folder / name).exists())  # An earlier attempt keeps its own.
        (run.folder / name).mkdir(parents=True, exist_ok=True)
        for file, tensors in (("batch", call.named()), ("weights", call.module.state_dict())):
            arrays = {key: as_array(tensor).copy(order="C") for key, tensor in leaves("", tensors)}
            write_atomically(run.folder / Path(name, f"{file}.safetensors"), safetensors.numpy.save(arrays))
        return f"{name}/batch.safetensors"


def _replay(call: Call, backward: bool) -> Origin | None:
    """Runs the call again under the tracer. It calls `forward` directly, which skips the hooks on the module."""
    args, kwargs = rebuilt("", (call.args, call.kwargs), lambda _, x: x.detach().clone() if torch.is_tensor(x) else x)
    module = call.module
    tracer = NanTracer(module, call.path, call._replace(args=args, kwargs=kwargs).named())
    weights = [p for p in module.parameters() if p.requires_grad]
    with Backup(module.buffers()), preserved(module):
        set_random_state(call.device, call.random)
        with NoCollectives(), tracer.following(module), tracer:
            autocast = torch.autocast(call.device.type, call.autocast, call.autocast is not None)
            with autocast, torch.set_grad_enabled(backward):
                result = call_model(module.forward, *args, **kwargs)
            ends = [tensor for tensor in dense_tensors(result) if tensor.requires_grad]
            if backward and ends and weights:
                seeds = [torch.ones_like(end) for end in ends]
                with torch.autograd.set_multithreading_enabled(False):  # A capture knows us by the call stack.
                    result = call_model(torch.autograd.grad, ends, weights, seeds, allow_unused=True)
            return tracer.origin_of(result)
