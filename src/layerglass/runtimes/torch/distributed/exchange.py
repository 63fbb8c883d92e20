"""Sends each rank's trace to the others. Only the job's own processes take part, as in any of its collectives."""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from layerglass.runtimes.collectives import Collective, checksum
from layerglass.runtimes.ranks import MergedRanks, Outline
from layerglass.runtimes.torch.kernels import AtenKernel
from layerglass.runtimes.torch.memory import Overlay
from layerglass.runtimes.torch.private import OperatorOverload
from layerglass.runtimes.trace import Trace

_BYTES_AT_ONCE = 64 << 20


def from_all(thing: Any, group: Any) -> dict[int, Any]:
    ranks = dist.get_process_group_ranks(group)
    gathered: list[Any] = [None] * len(ranks)
    dist.all_gather_object(gathered, thing, group=group)
    return dict(zip(ranks, gathered, strict=True))


def packed_outline(trace: Trace, ranks: set[int]) -> bytes:
    graph = trace.graph
    checksums = {
        index: checksum(_tensor(trace, index))
        for index, value in enumerate(graph.values)
        if value.load or index in trace.store
    }
    outline: Any = dataclasses.replace(
        trace,
        graph=dataclasses.replace(graph, values=[dataclasses.replace(value, load=None) for value in graph.values]),
        kernels=[_portable(kernel, ranks) for kernel in trace.kernels],
        store=None,  # type: ignore[arg-type]
        operators=None,  # type: ignore[arg-type]
    )
    return _dumps(Outline(outline, checksums))


def unpacked_outlines(packed: Mapping[int, bytes], own: Trace, device: torch.device) -> dict[int, Outline]:
    """Their kernels run on this rank's device."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return device if key == "device" else functools.reduce(getattr, key.split("."), torch.ops)

    outlines = {rank: Unpickler(io.BytesIO(data)).load() for rank, data in packed.items()}
    for outline in outlines.values():
        outline.trace.operators = own.operators
    return outlines


def fetch_tensors(merged: MergedRanks, own: Trace, group: Any) -> None:
    """A few at a time. Other ranks' weights go into the store, which keeps on disk what does not fit in memory."""
    values, store, rank = merged.trace.graph.values, merged.trace.store, dist.get_rank()
    mine = {new: value for new, (holder, value) in merged.origins.items() if holder == rank}
    batches = _batches(own, mine)
    while any((received := from_all(next(batches, {}), group)).values()):
        for new, tensor in (entry for batch in received.values() for entry in batch.items()):
            if values[new].constant and new in mine:
                values[new].load = own.graph.values[mine[new]].load
            else:
                store.put(new, tensor)
                values[new].load = functools.partial(store.get, new) if values[new].constant else None
    merged.complete()


def _batches(trace: Trace, values: Mapping[int, int]) -> Iterator[dict[int, Any]]:
    batch, size = {}, 0
    for new, value in values.items():
        batch[new] = _tensor(trace, value)
        if (size := size + batch[new].nbytes) >= _BYTES_AT_ONCE:
            yield batch
            batch, size = {}, 0
    yield batch


def _tensor(trace: Trace, value: int) -> Any:
    load = trace.graph.values[value].load
    return trace.store.get(value) if load is None or value in trace.store else load()


def _portable(kernel: Any, ranks: set[int]) -> Any:
    """None for a kernel that is tied to this rank's objects, such as a module with its own CUDA code."""
    if isinstance(kernel, Collective):
        return dataclasses.replace(kernel, result=None) if kernel.parts and ranks >= {*kernel.ranks} else kernel
    if isinstance(kernel, AtenKernel):
        _, args, kwargs = kernel.call
        is_tied = any(isinstance(x, torch.ScriptObject | torch.Generator) for x in (*args, *kwargs.values()))
        return None if is_tied else kernel
    return kernel if isinstance(kernel, Overlay) else None


def _dumps(thing: Any) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> str | None:
            if isinstance(part, torch.device) and part.type != "cpu":
                return "device"
            return str(part) if isinstance(part, OperatorOverload) else None

    buffer = io.BytesIO()
    Pickler(buffer).dump(thing)
    return buffer.getvalue()
