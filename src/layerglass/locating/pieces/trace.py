"""A trace whose steps work on whole tensors, although the model ran each of them on several pieces."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layerglass.graph import Node
from layerglass.runtimes.cutting import Cutting
from layerglass.runtimes.store import RecentTensors, TensorStore
from layerglass.runtimes.trace import Adjustable, Kernel, Trace


class Operand(NamedTuple):
    """Where the pieces' steps find one of their inputs, among those of the joined step."""

    places: tuple[int, ...]
    """One for each piece, unless they share the input or it is cut."""
    cutting: Cutting | None = None

    def for_each(self, inputs: Sequence[Any], count: int) -> list[Any]:
        if self.cutting:
            return self.cutting.split(inputs[self.places[0]])
        return [inputs[place] for place in self.places] * (count // len(self.places))


class JoinedKernel:
    """Runs each piece's own kernel, so that the result is exactly what the model computes."""

    def __init__(
        self, kernels: Sequence[Callable[..., Any]], operands: Sequence[Operand], results: Sequence[Cutting | None]
    ) -> None:
        self._kernels, self._operands, self._results = kernels, operands, results

    def __call__(self, inputs: Sequence[Any], *exact: bool) -> Sequence[Any]:
        columns = [operand.for_each(inputs, len(self._kernels)) for operand in self._operands]
        made = [kernel([column[piece] for column in columns], *exact) for piece, kernel in enumerate(self._kernels)]
        by_result = zip(self._results, zip(*made, strict=False), strict=False)
        return [cutting.join(pieces) if cutting else None for cutting, pieces in by_result]

    def with_kernels(self, kernels: Sequence[Callable[..., Any]]) -> JoinedKernel:
        kind = _AdjustableJoinedKernel if all(isinstance(one, Adjustable) for one in kernels) else JoinedKernel
        return kind(kernels, self._operands, self._results)


class _AdjustableJoinedKernel(JoinedKernel):
    def settings(self) -> dict[str, Any]:
        return self._kernels[0].settings()  # type: ignore[attr-defined]

    def changed(self, settings: Mapping[str, Any]) -> Kernel:
        return self.with_kernels([kernel.changed(settings) for kernel in self._kernels])  # type: ignore[attr-defined,return-value]


class JoinedStore(TensorStore):
    """Reads from the original trace's store, so that no tensor is kept twice."""

    def __init__(self, original: TensorStore) -> None:
        super().__init__()
        self._original = original
        self._pieces: dict[int, tuple[Sequence[int], Cutting | None]] = {}
        self._joined = RecentTensors(1 / 4)

    def refer(self, key: int, pieces: Sequence[int], cutting: Cutting | None) -> None:
        if all(piece in self._original for piece in pieces):
            self._pieces[key] = pieces, cutting

    def __contains__(self, key: int) -> bool:
        return key in self._pieces or super().__contains__(key)

    def get(self, key: int) -> Any:
        if key not in self._pieces:
            return super().get(key)
        pieces, cutting = self._pieces[key]
        if cutting is None:
            return self._original.get(pieces[0])
        if (whole := self._joined.get(key)) is None:
            self._joined.put(key, whole := cutting.join([self._original.get(piece) for piece in pieces]))
        return whole


@dataclass(slots=True)
class JoinedTrace(Trace):
    unit: str = "call"
    """What a piece is called: a call, a shard or a rank."""
    labels: list[int] = field(default_factory=list)
    """Each piece's number as the user knows it. Empty if they count from 0."""
    most_pieces: int = 1
    members: dict[int, tuple[Node, ...]] = field(default_factory=dict)
    """For each joined step, the steps that the model took."""
    cuttings: dict[int, Cutting] = field(default_factory=dict)
    """For each joined value."""
    piece_of: dict[int, int] = field(default_factory=dict)
    """The piece that a step belongs to, for those that could not be joined, such as a cache's."""
    carried: dict[int, int] = field(default_factory=dict)
    """For each value that is only moved from the pieces of one joined value, as a cache is: that value."""
    added: set[int] = field(default_factory=set)
    """The steps that only join or split, and that the model does not have."""

    def name_of(self, piece: int) -> str:
        return str(self.labels[piece] if self.labels else piece)


def carried_in(trace: Trace) -> Mapping[int, int]:
    """A search steps over these values, or it would spend itself on going back through every call of a cache."""
    return trace.carried if isinstance(trace, JoinedTrace) else {}
