"""Records what one step does to the parameters: their gradients at each stage, and the update."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch

from layerglass.formats.capture.training import BY_NORM, Clip, Group, Parameter, TrainingStep
from layerglass.runtimes.torch.capture.events import Listener
from layerglass.runtimes.torch.capture.samples import Taken, take
from layerglass.runtimes.torch.capture.values import plain_tensor
from layerglass.runtimes.torch.hooks import is_overflowing
from layerglass.runtimes.torch.private import no_dispatch, no_torch_function

_CLIP_EPSILON = 1e-6
"""PyTorch adds it to the norm."""


@dataclass(slots=True)
class _Entry:
    shape: tuple[int, ...]
    learns: bool
    samples: dict[str, Taken | None] = field(default_factory=dict)
    passes: dict[int, list[Taken]] = field(default_factory=dict)
    state: dict[str, Taken | None] = field(default_factory=dict)
    counters: dict[str, Any] = field(default_factory=dict)
    clips: list[int] = field(default_factory=list)
    norm: Any = None
    group: int | None = None


def _unobserved(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def unobserved(*args: Any) -> Any:
        with no_dispatch(), no_torch_function():
            return method(*args)

    return unobserved


class TrainingRecorder(Listener):
    def __init__(self, parameters: Callable[[], Iterator[tuple[str, torch.Tensor]]], tensors: bool) -> None:
        """`parameters` is asked each time, since FSDP exchanges the objects."""
        self._parameters, self._tensors = parameters, tensors
        self._entries: dict[str, _Entry] = {}
        self._losses: list[Any] = []
        self._clips: list[tuple[str, float, int, Any]] = []
        self._groups: list[Group] = []
        self._updating: list[tuple[_Entry, torch.Tensor]] = []
        self._skipped = self._repeats = False
        self.may_lack_optimizer = False
        """The script may update its weights by its own code, and clear the gradients before that is noticed."""

    @property
    def is_one_step(self) -> bool:
        """Gradients were computed, and then used once."""
        return bool(self._groups or self._skipped) and not self._repeats

    @property
    def has_gradients(self) -> bool:
        return bool(self._losses)

    @_unobserved
    def begin(self) -> None:
        """Takes the weights that the step starts from. Models that are found later are added by another call."""
        for name, parameter in self._parameters():
            if name not in self._entries and (start := take(parameter)):
                self._entries[name] = _Entry(tuple(parameter.shape), parameter.requires_grad, {"start": start})

    def own_gradient(self, name: str, gradient: torch.Tensor) -> None:
        if name in self._entries and not self._groups and (taken := take(gradient)):
            self._entries[name].passes.setdefault(len(self._losses), []).append(taken)

    def before_backward(self) -> None:
        self._repeats |= bool(self._groups) and not self._updating  # LBFGS runs further passes inside its update.
        if not self._losses:
            self.begin()
            self._take_gradients("leftover")

    @_unobserved
    def after_backward(self, loss: Any) -> None:
        if not self._groups:
            self._losses.append(_number(loss[0] if isinstance(loss, list | tuple) and len(loss) == 1 else loss))
            if self.may_lack_optimizer:
                self._take_gradients("accumulated")

    @_unobserved
    def after_clip(self, parameters: list[torch.Tensor], by: str, limit: float, norm: Any) -> None:
        chosen = set(map(id, parameters))
        for name, parameter in self._parameters():
            if id(parameter) in chosen and (entry := self._entries.get(name)) and entry.group is None:
                entry.clips.append(len(self._clips))
                entry.samples["clipped"] = take(parameter.grad)
        self._clips.append((by, float(limit), len(self._losses), _number(norm)))

    @_unobserved
    def before_update(self, optimizer: Any) -> None:
        self.begin()
        self._skipped |= is_overflowing(optimizer)
        loss_scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales as it updates.
        scale = 1.0 if loss_scale is None else 1 / float(loss_scale)
        names = self._names_in(optimizer)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (entry := self._entries.get(names.get(id(parameter), ""))) is None:
                    continue
                entry.group = len(self._groups)
                entry.samples["before"] = take(parameter)
                if gradient := take(parameter.grad):
                    entry.samples["gradient"] = gradient._replace(scale=scale)
                    if not any(self._clips[index][0] == BY_NORM for index in entry.clips):  # Else it is known.
                        entry.norm = _norm(plain_tensor(parameter.grad)) * scale
                self._take_state(entry, optimizer.state.get(parameter, {}))
                self._updating.append((entry, parameter))
            settings = {key: _setting(value) for key, value in group.items() if key != "params"}
            self._groups.append(Group(type(optimizer).__name__, {k: v for k, v in settings.items() if v is not None}))

    @_unobserved
    def after_update(self, optimizer: Any) -> None:
        updating, self._updating = self._updating, []
        for entry, parameter in updating:
            entry.samples["after"] = take(parameter)

    def skipped_update(self, optimizer: Any) -> None:
        self._skipped = True

    @_unobserved
    def found_update_by_hand(self) -> bool:
        """Whether the weights have moved with no optimizer. If so, that is recorded as the update."""
        learning = [(self._entries[name], p) for name, p in self._parameters() if name in self._entries]
        learning = [(entry, parameter) for entry, parameter in learning if entry.samples.get("accumulated")]
        pairs = ((entry.samples["start"], take(parameter)) for entry, parameter in learning[-2:])
        if not any(a and b and a.part == b.part and not torch.equal(a.elements, b.elements) for a, b in pairs):
            return False
        for entry, parameter in learning:
            samples, entry.group = entry.samples, 0
            gradient = samples.get("clipped") or samples["accumulated"]
            samples |= {"before": samples["start"], "after": take(parameter), "gradient": gradient}
        self._groups.append(Group("the script's own code", {}))
        return True

    @_unobserved
    @np.errstate(all="ignore")
    def recorded(self) -> TrainingStep:
        summed = not self._tensors
        clips = [Clip(by, limit, passes, _read(norm)) for by, limit, passes, norm in self._clips]
        parameters = {}
        for name, entry in self._entries.items():
            samples: dict[str, Any] = {
                key: taken.written(summed) for key, taken in entry.samples.items() if taken and key != "accumulated"
            }
            parameter = parameters[name] = Parameter(entry.shape, entry.learns, group=entry.group, **samples)
            parameter.passes = {number: _sum(terms).written(summed) for number, terms in entry.passes.items()}
            parameter.state = {key: taken.written(summed) for key, taken in entry.state.items() if taken}
            parameter.counters = {key: float(number) for key, number in entry.counters.items()}
            parameter.gradient_norm = _read(entry.norm)
            for clip in (clips[index] for index in entry.clips):
                if clip.by == BY_NORM and clip.norm is not None and clip.after_passes == len(self._losses):
                    parameter.clip_factor *= min(1.0, clip.limit / (clip.norm + _CLIP_EPSILON))
        ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        world_size = torch.distributed.get_world_size() if ranks else 1
        losses = list(map(_read, self._losses))
        return TrainingStep(world_size, summed, parameters, self._groups, losses, clips, self._skipped)

    @_unobserved
    def _take_gradients(self, moment: str) -> None:
        for name, parameter in self._parameters():
            if entry := self._entries.get(name):
                entry.samples[moment] = take(parameter.grad)

    def _take_state(self, entry: _Entry, state: Any) -> None:
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor) and tuple(value.shape) == entry.shape and key != "step":
                if not value.is_floating_point():
                    entry.counters["state bits"] = 8 * value.itemsize
                elif self._tensors:
                    entry.state[str(key)] = take(value)
            elif (number := _number(value)) is not None:
                entry.counters[str(key)] = number

    def _names_in(self, optimizer: Any) -> dict[int, str]:
        """An optimizer may hold float32 copies of a model's 16-bit parameters. Those go by their values."""
        own = dict(self._parameters())
        names = {id(parameter): name for name, parameter in own.items()}
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        free = dict.fromkeys(own.keys() & self._entries.keys())
        for parameter in held:
            free.pop(names.get(id(parameter), ""), None)
        for number, parameter in enumerate(held):
            if id(parameter) in names or not (copy := take(parameter)):
                continue
            fitting = (name for name in own if name in free and _is_copy(copy, self._entries[name].samples["start"]))
            name = names[id(parameter)] = next(fitting, f"{type(optimizer).__name__}'s parameter {number}")
            free.pop(name, None)
            self._entries.setdefault(name, _Entry(tuple(parameter.shape), parameter.requires_grad, {"start": copy}))
        return names


def _is_copy(wide: Taken, narrow: Taken | None) -> bool:
    if narrow is None or wide.elements.shape != narrow.elements.shape:
        return False
    return torch.equal(wide.elements.to(narrow.elements), narrow.elements)


def _sum(terms: list[Taken]) -> Taken:
    return functools.reduce(lambda total, term: total._replace(elements=total.elements + term.elements), terms)


def _norm(gradient: Any) -> Any:
    if gradient.is_cpu and gradient.dtype == torch.float32 and gradient.is_contiguous():
        # The CPU adds up in float32, which loses digits on a long row.
        flat = gradient.view(-1)
        return sum(float(piece.dot(piece)) for piece in flat.split(1 << 16)) ** 0.5
    return torch.linalg.vector_norm(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32))


def _number(value: Any) -> Any:
    """A copy of a single number, still on its device. None for anything else."""
    if isinstance(value, torch.Tensor):
        plain = plain_tensor(value)
        return plain.clone() if plain is not None and plain.numel() == 1 and not plain.is_complex() else None
    return value if isinstance(value, Real) else None


def _read(number: Any) -> float | None:
    return None if number is None else float(number)


def _setting(value: Any) -> Any:
    if isinstance(value, list | tuple):
        numbers = list(map(_number, value))
        return None if any(number is None for number in numbers) else list(map(float, numbers))
    return value if isinstance(value, bool) else _read(_number(value))
