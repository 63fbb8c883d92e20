"""A module of a job that has several ranks. One that makes no collective is compared as any other module is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError
from layerglass.formats.pytorch.tensors import copied_array
from layerglass.runtimes.abilities import CompiledBuild, Parameter
from layerglass.runtimes.collectives import checksum
from layerglass.runtimes.cutting import Cutting
from layerglass.runtimes.ranks import MergedRanks, Outline
from layerglass.runtimes.torch.calls import CallRecorder
from layerglass.runtimes.torch.distributed.exchange import fetch_tensors, from_all, packed_outline, unpacked_outlines
from layerglass.runtimes.torch.distributed.meetings import Meetings, Ranks
from layerglass.runtimes.torch.distributed.recorder import RankRecorder
from layerglass.runtimes.torch.model import TorchModel
from layerglass.runtimes.torch.modules import Tensors, stored_tensors
from layerglass.runtimes.torch.private import tree_flatten, tree_unflatten
from layerglass.runtimes.torch.sharding import gathered, sharded_modules, unwrapped
from layerglass.runtimes.torch.state import Backup
from layerglass.runtimes.trace import GRADIENT, StepError, Trace


@dataclass(slots=True)
class _Shared:
    """What the latest trace showed. The copies that `with_backward` makes share it."""

    meetings: Meetings | None = None
    recorder: RankRecorder | None = None
    groups: dict[Ranks, Any] = field(default_factory=dict)
    merged: Ranks = ()
    cuttings: dict[str, Cutting] = field(default_factory=dict)
    weights: dict[str, list[Callable[[], Array]]] = field(default_factory=dict)


class DistributedModel(TorchModel):
    def __init__(self, module: nn.Module, label: str, dtype: str | None = None) -> None:
        super().__init__(module, label, dtype)
        self._shared = _Shared()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        shared = self._shared
        if shared.meetings:
            yield
            return
        shared.meetings = meetings = Meetings(self.label)
        try:
            for mesh in _meshes(self.module) if sharded_modules(self.module) else ():
                meetings.meet(mesh, "gathering the weights")
            # They stay gathered, so that one rank may run the model more often than another.
            with gathered(self.module):
                for mesh in _meshes(self.module):
                    meetings.expect(mesh)
                yield
        finally:
            shared.meetings = None
            meetings.leave()

    def with_backward(self, seeds: Mapping[str, Array]) -> TorchModel:
        note = f"FSDP's averaging of {self.label}'s gradients over ranks was not run. A capture of a step shows it."
        self.notes += [note] * (bool(sharded_modules(self.module)) and note not in self.notes)
        shared = self._shared
        own = {
            name: cutting.split(seed)[shared.merged.index(dist.get_rank())]
            for name, seed in seeds.items()
            if (cutting := shared.cuttings.get(name))
        }
        return super().with_backward({**seeds, **own})

    def parameters(self) -> dict[str, Parameter]:
        """Shards are side by side, as their gradients are. They are copied, since FSDP must be able to free them."""
        found = {}
        for name, tensor in stored_tensors(self.module).items():
            loads = self._shared.weights.get(name) or [functools.partial(copied_array, unwrapped(tensor))]
            found[name] = Parameter(functools.partial(_side_by_side, loads), tensor.requires_grad)
        return found

    def trace_with(
        self,
        feeds: Mapping[str, Any],
        keep_all: bool,
        replaced: Mapping[int, Array],
        calls: Callable[[CallRecorder, dict[str, Any]], Any] | None = None,
    ) -> Trace:
        shared = self._shared
        if replaced and shared.groups:
            raise LayerglassError(f"{self.label}: it cannot run with other values on one rank alone")
        with self.together():
            trace = super().trace_with(feeds, keep_all, replaced, calls)
            recorder, shared.recorder = shared.recorder, None
            assert recorder
            shared.groups = {ranks: group for ranks, group in recorder.groups.items() if ranks[1:]}
            shared.merged, shared.cuttings, shared.weights = (), {}, {}
            if not recorder.groups:
                return trace
            return self._merged(trace, max(recorder.groups, key=lambda x: (bool(x[1:]), recorder.counts[x])), recorder)

    def _merged(self, trace: Trace, ranks: Ranks, recorder: RankRecorder) -> Trace:
        shared, group = self._shared, recorder.groups[ranks]
        inputs = {name: value for name, value in trace.graph.inputs.items() if not name.startswith(GRADIENT)}
        self._meet(ranks, "comparing the inputs")
        given = from_all([(name, checksum(trace.store.get(value))) for name, value in inputs.items()], group)
        if any(one != given[ranks[0]] for one in given.values()):
            return self._alone(trace)
        packed = packed_outline(trace, {*ranks})
        self._meet(ranks, "merging the traces")
        outlines: dict[int, Outline] = unpacked_outlines(from_all(packed, group), trace, self.device)
        try:
            merged = MergedRanks(outlines)
        except StepError as error:
            raise LayerglassError(f"{self.label}: {error}; use capture") from error
        self._meet(ranks, "fetching the tensors")
        fetch_tensors(merged, trace, group)
        shared.merged, shared.cuttings = tuple(sorted(ranks)), merged.cuttings
        holders: dict[str, dict[int, Any]] = {}
        for new, (rank, _) in merged.origins.items():
            if (value := merged.trace.graph.values[new]).constant:
                holders.setdefault(value.name, {}).setdefault(rank, value.load)
        shared.weights = {name: [load for _, load in sorted(own.items())] for name, own in holders.items()}
        return merged.trace

    def _alone(self, trace: Trace) -> Trace:
        """Ranks that have data of their own are each compared with their own golden."""
        if any(unwrapped(weight).shape != weight.shape for weight in self.module.parameters()):
            raise LayerglassError(
                f"{self.label}: ranks that share its weights were given different inputs; give them the same ones"
            )
        note = f"The ranks of {self.label} have different inputs, so what they send each other is taken as it came."
        self.notes += [note] * (note not in self.notes)
        return trace

    def _recorder(self, keep_all: bool, replaced: Mapping[int, Array], backup: Backup) -> CallRecorder:
        assert self._shared.meetings
        self._shared.recorder = RankRecorder(self._shared.meetings, self.module, keep_all, replaced, backup)
        return self._shared.recorder

    def _meet(self, ranks: Ranks, purpose: str) -> None:
        if self._shared.meetings:
            self._shared.meetings.meet(ranks, purpose)

    def recorded_call(self, recorder: CallRecorder, arguments: dict[str, Any]) -> Any:
        return _whole(super().recorded_call(recorder, arguments))

    def forward(self, arguments: dict[str, Any], as_deployed: bool = False) -> Any:
        shapes = [list(x.shape) for x in arguments.values() if isinstance(x, torch.Tensor) and self._shared.merged]
        for ranks in self._shared.groups:
            self._meet(ranks, f"a run on {shapes}" if shapes else "a run")
        return _whole(super().forward(arguments, as_deployed))

    def _gradients(self, outputs: Tensors, seeds: Tensors, wanted: Tensors) -> dict[str, torch.Tensor | None]:
        return _whole(super()._gradients(outputs, seeds, wanted))

    def _run(self, feeds: Mapping[str, Any], fused: bool) -> dict[str, Any]:
        shared = self._shared
        with self.together():
            outputs = super()._run(feeds, fused)
            for ranks, group in shared.groups.items():
                if tuple(sorted(ranks)) == shared.merged:
                    try:
                        self._meet(ranks, "gathering the outputs")
                    except LayerglassError as error:
                        raise StepError(str(error)) from error
                    outputs = _of_all_ranks(outputs, shared.cuttings, group)
            return outputs

    def recompiled(self, feeds: Mapping[str, Any]) -> contextlib.AbstractContextManager[CompiledBuild]:
        if self._shared.groups:
            raise StepError("compiled code that talks to other ranks cannot run again on one of them")
        return super().recompiled(feeds)


def _of_all_ranks(outputs: Mapping[str, Array], cuttings: Mapping[str, Cutting], group: Any) -> dict[str, Any]:
    """The same on every rank, so that all come to one verdict. Where copies differ, one that differs from the first."""
    found = {}
    for name, own in outputs.items():
        sums = from_all(checksum(own), group)
        if name in cuttings or len(set(sums.values())) > 1:
            pieces = [piece for _, piece in sorted(from_all(own, group).items())]
            others = (piece for piece in pieces if checksum(piece) != sums[min(sums)])
            found[name] = cuttings[name].join(pieces) if name in cuttings else next(others)
    return {**outputs, **found}


def _meshes(module: nn.Module) -> list[Ranks]:
    meshes = {id(mesh): mesh for weight in module.parameters() if (mesh := getattr(weight, "device_mesh", None))}
    return sorted({tuple(mesh.mesh.flatten().tolist()) for mesh in meshes.values()})


def _whole(result: Any) -> Any:
    """With each DTensor gathered. A recorder sees that as steps."""
    parts, layout = tree_flatten(result)
    if not any(hasattr(part, "full_tensor") for part in parts):
        return result
    return tree_unflatten([part.full_tensor() if hasattr(part, "full_tensor") else part for part in parts], layout)


def _side_by_side(loads: list[Callable[[], Array]]) -> Array:
    pieces = [load() for load in loads]
    cutting = Cutting.of([piece.shape for piece in pieces]) if pieces[1:] else None
    return cutting.join(pieces) if cutting else pieces[0]
