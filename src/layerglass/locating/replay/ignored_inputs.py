"""Finds inputs that the suspect computes with and the golden ignores. The two then do different jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs import generated
from layerglass.runtimes.model import InputSpec


def ignored_by_golden(golden: Dataflow, suspect: Dataflow, origins: Sequence[Mapping[str, str]]) -> list[str]:
    """The suspect's names for them. A mask of ones or an empty cache changes nothing, and does not count."""
    unread = golden.trace.graph.inputs.keys() - _read_inputs(golden).keys()
    taken = {origin for name, origin in origins[0].items() if name not in unread}
    tensors = _read_inputs(suspect)
    return [
        name
        for name, tensor in tensors.items()
        if origins[1].get(name, name) not in taken and tensor.size and not _is_default(name, tensors)
    ]


def _read_inputs(flow: Dataflow) -> dict[str, np.ndarray]:
    graph = flow.trace.graph
    read = {*graph.outputs.values(), *flow.trace.guards}
    read.update(value for step in flow.used_steps for value in flow.reads[step])
    return {name: np.asarray(flow.tensor(value)) for name, value in graph.inputs.items() if value in read}


def _is_default(name: str, tensors: dict[str, np.ndarray]) -> bool:
    tensor = tensors[name]
    others = {other: x for other, x in tensors.items() if other != name}
    made = generated.derived(InputSpec(name, tensor.dtype.name, tensor.shape), others, {})
    return (made is not None and np.array_equal(made[0], tensor)) or ("mask" in name.lower() and bool(tensor.all()))
