"""The options `--map` and `--ignore`: which tensors the user pairs by hand, and which steps to leave out."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping, Sequence

from layerglass.base.errors import LayerglassError
from layerglass.graph import Node
from layerglass.runtimes.dataflow import Dataflow


class Ignored:
    """Patterns for the suspect's node names, operators, modules and outputs. A module covers those inside it."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns

    def covers(self, node: Node, scope: tuple[str, ...] | None = None) -> bool:
        scope = node.scope if scope is None else scope
        modules = (".".join(scope[: depth + 1]) for depth in range(len(scope)))
        return bool(self.patterns) and any(map(self.names, (node.name, node.op, *modules)))

    def names(self, name: str) -> bool:
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns)

    def unused(self, nodes: Sequence[Node], outputs: Iterable[str]) -> list[str]:
        singles = [Ignored([pattern]) for pattern in self.patterns]
        return [
            one.patterns[0] for one in singles if not any(map(one.covers, nodes)) and not any(map(one.names, outputs))
        ]


def mapped_values(golden: Dataflow, suspect: Dataflow, mapping: Mapping[str, str]) -> dict[int, int]:
    """Pairs of inputs and pairs of outputs are dealt with before the replay, and left out here."""
    pairs = {}
    for name, other in mapping.items():
        own, theirs = golden.trace.graph, suspect.trace.graph
        if (name in own.inputs and other in theirs.inputs) or (name in own.outputs and other in theirs.outputs):
            continue
        for value, counterpart in zip(_named(golden, name, "golden"), _named(suspect, other, "suspect"), strict=False):
            if golden.sizes[value] != suspect.sizes[counterpart]:
                raise LayerglassError(
                    f"--map {name}={other}: the shapes {list(golden.shapes[value])} and "
                    f"{list(suspect.shapes[counterpart])} differ in size; map two tensors that hold the same values"
                )
            pairs[value] = counterpart
    return pairs


def _named(flow: Dataflow, name: str, role: str) -> list[int]:
    """The result of each call of a module, or else of the node or value with that name."""
    scope = tuple(name.split("."))
    forward = flow.steps[: flow.trace.backward_from]
    inside = [node.scope[: len(scope)] == scope for node in forward]
    last_steps = [
        step for step, here in enumerate(inside) if here and (step + 1 == len(inside) or not inside[step + 1])
    ]
    if not flow.trace.scopes_are_calls:  # An exporter may interleave the nodes of two modules.
        last_steps = last_steps[-1:]
    steps = [step for step, node in enumerate(flow.steps) if node.name == name] or last_steps
    values = [flow.outputs_of(step)[0] for step in steps]
    values = values or [index for index, value in enumerate(flow.values) if value.name == name and not value.constant]
    if not values:
        raise LayerglassError(f"--map: the {role} has no module, node or tensor {name!r}; check the name")
    return values
