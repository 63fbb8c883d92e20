"""Records a rank's collectives as steps that say what each result is made of."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from layerglass.base.errors import LayerglassError
from layerglass.formats.pytorch.tensors import copied_array
from layerglass.runtimes.collectives import REDUCTIONS, Collective, checksum
from layerglass.runtimes.torch.calls import CallRecorder
from layerglass.runtimes.torch.dispatch import Operator, tensors_in
from layerglass.runtimes.torch.distributed.meetings import Meetings, Ranks
from layerglass.runtimes.torch.memory import window_of
from layerglass.runtimes.torch.private import finish_collective, group_in, no_torch_function, reduction_of
from layerglass.runtimes.trace import Kind

_WAYS = {
    "all_reduce": ("allreduce", "all_reduce"),
    "all_gather": ("allgather", "all_gather"),
    "reduce_scatter": ("reduce_scatter",),
    "all_to_all": ("alltoall_", "all_to_all"),
    "broadcast": ("broadcast",),
}
_POINT_TO_POINT = ("send", "recv", "p2p")
_Parts = tuple[tuple[int, int], ...]


class RankRecorder(CallRecorder):
    def __init__(self, meetings: Meetings, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._meetings = meetings
        self.counts: Counter[Ranks] = Counter()
        self.groups: dict[Ranks, Any] = {}

    def _run_operator(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        if "c10d" not in operator.domain and operator.domain != "_dtensor":
            return super()._run_operator(func, operator, args, kwargs)
        if any(word in operator.name for word in _POINT_TO_POINT):
            raise LayerglassError(
                f"{type(self._model).__name__}: it passes tensors from rank to rank, as a pipeline's stages do; "
                "compare one stage's own module, or use capture"
            )
        named = {**dict(zip(operator.parameters, args, strict=False)), **kwargs}
        if (group := group_in(named)) is None:  # It only waits for a result, which is there already.
            return func(*args, **kwargs)
        with no_torch_function():
            return self._collective(operator.name, named, group, lambda: func(*args, **kwargs))

    def _collective(self, name: str, named: Mapping[str, Any], group: Any, call: Any) -> Any:
        ranks = tuple(dist.get_process_group_ranks(group))
        way = next((way for way, words in _WAYS.items() if any(word in name for word in words)), name.strip("_"))
        sent = tensors_in([named[key] for key in named if key.startswith(("input", "tensor")) and "split" not in key])
        written = tensors_in([named[key] for key in named if key.startswith("out") and "split" not in key])
        self._check(sent)
        reads, checksums = list(map(self.value_of, sent)), tuple(checksum(copied_array(x)) for x in sent)
        for tensor in written or (sent if name.endswith("_") else ()):
            if self._memory(tensor, foreign=True).foreign:
                self._back_up(tensor, self.value_of(tensor))
        # Tensors of different sizes would crash or hang most collectives.
        sizes = f" of {[list(x.shape) for x in sent]}" if way in ("all_reduce", "reduce_scatter", "broadcast") else ""
        self._meetings.meet(ranks, f"{way}{sizes} in {'.'.join(self._scopes.scope_and_source()[0]) or 'the model'}")
        result = finish_collective(call())
        made = written or tensors_in(result) or sent
        self.groups[ranks] = group
        self.counts[ranks] += 1
        reduction = reduction_of(named["reduce_op"]) if "reduce_op" in named else None
        for index, tensor in enumerate(() if "barrier" in name else made):
            parts, splits = _plan(way, name, named, ranks, sent, len(made), index)
            parts = parts if reduction is None or reduction in REDUCTIONS else ()
            kernel = Collective(ranks, self.counts[ranks], parts, reduction, splits, checksums)
            kind = Kind.MOVE if parts and (reduction is None or not ranks[1:]) else Kind.ARITHMETIC
            attributes = {"reduction": reduction} if reduction else {}
            kernel = dataclasses.replace(kernel, result=copied_array(tensor))
            (value,) = self._add_step(way, kind, kernel, reads, [tensor], attributes, keep=True)
            self._fixed.discard(value)
            self._memory(tensor, foreign=False).put(window_of(tensor), value)
            self._unseen.forget(tensor)
        return result


def _plan(
    way: str, name: str, named: Mapping[str, Any], ranks: Ranks, sent: Sequence[torch.Tensor], results: int, index: int
) -> tuple[_Parts, tuple[int, ...] | None]:
    """The parts of one result, and how this rank's tensor is shared out. No parts for a form that is not known."""
    count, place = len(ranks), ranks.index(dist.get_rank())
    from_all = tuple((sender, index) for sender in range(count))
    if way == "broadcast":
        return ((named.get("root_rank", named.get("src", 0)), index),), None
    if way == "all_reduce" or (way == "all_gather" and results == len(sent)):
        return from_all, None
    if name == "allgather_" and len(sent) == 1:  # A list with each rank's tensor.
        return ((index, 0),), None
    if name == "alltoall_":
        return ((index, place),), None
    if name == "reduce_scatter_" and len(sent) == count:  # A list with a tensor for each rank.
        return tuple((sender, place) for sender in range(count)), None
    if way in ("reduce_scatter", "all_to_all") and len(sent) == 1:
        row = math.prod(sent[0].shape[1:])
        rows = named.get("input_split_sizes")
        return from_all, tuple(n * row for n in rows) if rows else (sent[0].numel() // count,) * count
    return (), None
