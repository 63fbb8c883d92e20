"""Measures a module's gradients and updates around the optimizer's step, at the steps that are due."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from layerglass.runtimes.torch.devices import free_memory
from layerglass.runtimes.torch.hooks import GradientsReadyHook, Hook, is_overflowing, local
from layerglass.training import measuring, tags
from layerglass.training.measuring import OF_STEP, OF_UPDATES, Collected, sample_of
from layerglass.training.pytorch.activations import Activations, ZeroCounts
from layerglass.training.pytorch.shards import labelled, labelled_parameters

if TYPE_CHECKING:
    from layerglass.training.loop import Training

_PIECE = 2**17
_IDLE_INTERVAL = 50


class LayerStatistics:
    def __init__(self, training: Training, order: int) -> None:
        self._model, self._optimizers, self._order = training.model, training.optimizers, order
        self._due: set[str] = set()
        self._stepped = False
        self._before: dict[str, torch.Tensor] = {}
        self._norms: dict[str, float] = {}
        self._samples: dict[str, Any] = {}
        self._activations: Activations | None = None
        self._zero_counts: ZeroCounts = {}
        self._sizes: dict[str, float] = {}
        """The norm of each weight when it was last measured."""
        self._idle = 0
        self._has_shards = False
        hooks = (
            Hook(self._before_step, "measure updates"),
            GradientsReadyHook(self._measure_gradients, "measure gradients"),
        )
        self._hooks = [optimizer.register_step_pre_hook(hook) for optimizer in self._optimizers for hook in hooks]

    def arm(self, training: Training, due: set[str]) -> None:
        self._due = due
        if self._activations is None and due & {"units", "activations"} and not training.compiled:
            self._activations = Activations(self._model, "units" in due, "activations" in due, self._zero_counts)

    def collect(self, training: Training) -> Collected:
        """Measures that need an optimizer step stay due if there was none, as when gradients are accumulated."""
        scalars: dict[str, float] = {}
        samples, before, norms, stepped = self._samples, self._before, self._norms, self._stepped
        self._samples, self._before, self._norms, self._stepped = {}, {}, {}, False
        if (activations := self._activations) is not None:
            self._activations = None
            scalars, samples = activations.close(), samples | activations.samples
        if self._optimizers and not stepped:
            return scalars | self._count_idle(), samples, self._due & OF_STEP
        if self._idle >= 2 * _IDLE_INTERVAL:
            scalars[tags.IDLE] = 0
        self._idle = 0
        sizes, moves = {}, {}
        for name, now in self._trained().items():
            if "parameters" in self._due:
                samples[f"parameters/{name}"] = sample_of(local(now))
            if (old := before.pop(name, None)) is not None:
                sizes[name] = _norm(old, self._order)
                update = old.sub_(local(now).to(old.device)).neg_()
                moves[name] = _norm(update, self._order)
                if "updates" in self._due:
                    samples[f"updates/{name}"] = sample_of(update)
        if "update_ratios" in self._due:
            scalars |= self._ratios(_numbers(sizes), _numbers(moves))
        total = labelled("gradient_norm") if self._has_shards else "gradient_norm"
        return scalars | measuring.gradient_norms(norms, total), samples, set()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._activations is not None:
            self._activations.close()
        self._before, self._activations = {}, None

    def _ratios(self, sizes: dict[str, float], moves: dict[str, float]) -> dict[str, float]:
        """A weight that moves only in other steps, as a task's own head does, has no ratio at this one."""
        earlier, self._sizes = self._sizes, sizes
        moves = {name: move for name, move in moves.items() if move or earlier.get(name, sizes[name]) == sizes[name]}
        return measuring.ratios(sizes, moves)

    def _count_idle(self) -> dict[str, float]:
        """Counts steps with no update. It checks the weights too, since a compiled optimizer calls no hook."""
        self._idle += bool(self._due & OF_STEP)
        if not self._idle or self._idle % _IDLE_INTERVAL:
            return {}
        earlier = self._sizes
        self._sizes = _numbers({name: _norm(local(p), self._order) for name, p in self._trained().items()})
        if self._idle == _IDLE_INTERVAL:
            return {}
        if self._sizes != earlier:
            self._idle = 0
            return {}
        return {tags.IDLE: self._idle}

    def _trained(self) -> dict[str, torch.Tensor]:
        """Frozen parameters are left out, but not those that the optimizer was never given."""
        named = {name: found for name, found in labelled_parameters(self._model).items() if found[0].requires_grad}
        self._has_shards |= any(is_shard for _, is_shard in named.values())
        return {name: p for name, (p, _) in named.items() if not torch.nn.parameter.is_lazy(p) and _has_elements(p)}

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._due & OF_STEP or is_overflowing(optimizer):
            return
        if not self._stepped and self._due & OF_UPDATES:
            trained = self._trained()
            place = _device_for_copy(list(trained.values()))
            self._before = {name: local(p).to(place or p.device, copy=True) for name, p in trained.items()}
        self._stepped = True

    def _measure_gradients(self, optimizer: Any) -> None:
        if not self._due & OF_STEP or is_overflowing(optimizer):
            return
        trained = self._trained()
        own = {id(p) for group in optimizer.param_groups for p in group["params"]}
        gradients = {name: local(p.grad) for name, p in trained.items() if id(p) in own and p.grad is not None}
        scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales them itself.
        scale = 1.0 if scale is None else float(scale)
        if "gradient_norms" in self._due:
            norms = _numbers({name: _norm(gradient, 2) for name, gradient in gradients.items()})
            for name, norm in norms.items():
                if not 1e-15 < norm < math.inf:  # The squares have left float32's range.
                    norm = float(torch.linalg.vector_norm(gradients[name].cpu().abs().double()))
                self._norms[name] = norm / scale
        if "gradients" in self._due:
            self._samples |= {f"gradients/{name}": sample_of(x).float() / scale for name, x in gradients.items()}


def _has_elements(parameter: torch.Tensor) -> bool:
    """A rank's shard of a small parameter may be empty."""
    return bool((local(parameter) if hasattr(parameter, "to_local") else parameter).numel())


def _norm(tensor: torch.Tensor, order: int) -> torch.Tensor:
    dtype = torch.float32 if tensor.dtype.itemsize < 4 else None
    if tensor.device.type != "cpu" or tensor.is_complex():
        return torch.linalg.vector_norm(tensor, order, dtype=dtype)
    # On a CPU that function adds one element at a time, which is slow and drifts over millions of them.
    pieces = (piece.to(dtype or tensor.dtype) for piece in tensor.reshape(-1).split(_PIECE))
    total = torch.stack([piece.abs().sum() if order == 1 else piece.dot(piece) for piece in pieces]).sum()
    return total if order == 1 else total.sqrt()


def _numbers(tensors: Mapping[str, torch.Tensor]) -> dict[str, float]:
    return {name: tensor.item() for name, tensor in tensors.items()}


def _device_for_copy(parameters: list[torch.Tensor]) -> str | None:
    """The copy of the weights goes to the host if it could crowd out the optimizer's own work."""
    needed = sum(local(p).nbytes for p in parameters if not p.is_cpu)
    return "cpu" if any(free_memory(device) < 5 * needed for device in {p.device for p in parameters}) else None
