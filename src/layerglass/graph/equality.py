"""Decides whether two nodes, or two blocks of nodes, are equal. Names and the weights' values never count."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from layerglass.graph.core import ABSENT, Graph, Value
from layerglass.graph.literals import literal_in

_LARGEST_ALIGNED = 2_000


class Form(NamedTuple):
    """A block's operators and the wiring between them."""

    number: int
    """The same for equal blocks."""
    inputs: list[int]
    """The values that come from outside, in the order of their first use."""
    made: dict[int, int]
    """Each value that the block makes, and its position among them."""


class Equality:
    def __init__(self, graph: Graph, fixed: Mapping[int, int], traits: Mapping[int, Hashable]) -> None:
        self._graph = graph
        self._fixed = fixed
        self._traits = traits
        self._numbers: dict[Hashable, int] = {}
        self._kinds: dict[int, int] = {}
        self._literals: dict[int, str | None] = {}

    def kind(self, index: int) -> int:
        """A number for the node's operator, its settings, and the shapes and dtypes of its constants."""
        found = self._kinds.get(index)
        if found is None:
            node, fixed = self._graph.nodes[index], self._fixed
            constants = tuple([self._constant_type(v) if v in fixed else None for v in (*node.inputs, *node.outputs)])
            settings = _plain_settings(node.attributes) if node.attributes else ()
            bodies = (
                tuple(tuple(inner.op for inner in body.nodes) for body in node.subgraphs.values())
                if node.subgraphs
                else ()
            )
            key = (node.op, node.domain, settings, constants, bodies, self._traits.get(index))
            found = self._kinds[index] = self._numbers.setdefault(key, len(self._numbers))
        return found

    def form(self, nodes: Sequence[int]) -> Form:
        made: dict[int, int] = {}
        inputs: dict[int, int] = {}
        return Form(self._number(tuple(self._wiring(nodes, made, inputs))), list(inputs), made)

    def outliers(self, blocks: Sequence[Sequence[int]]) -> set[int]:
        """Among blocks of one form, the nodes with a small constant, such as an epsilon, that most have otherwise.

        Where no value has a majority the constant was learned, as a quantization scale is, and so it does not count.
        """
        found: set[int] = set()
        for peers in zip(*blocks, strict=True) if len(blocks) > 2 else ():
            operands = [(*self._graph.nodes[peer].inputs, *self._graph.nodes[peer].outputs) for peer in peers]
            for values in zip(*operands, strict=True):
                if self._literal(values[0]) is not None:
                    literals = [self._literal(value) for value in values]
                    [(usual, count)] = Counter(literals).most_common(1)
                    if len(peers) < 2 * count < 2 * len(peers):
                        found.update(peer for peer, literal in zip(peers, literals, strict=True) if literal != usual)
        return found

    def differences(self, block: Sequence[int], usual: Sequence[int]) -> set[int]:
        """The nodes that set `block` apart from `usual`. None, if the two have little in common."""
        ours, theirs = [self.kind(index) for index in block], [self.kind(index) for index in usual]
        if ours == theirs:
            pairs = zip(block, self._wiring(block, {}, {}), self._wiring(usual, {}, {}), strict=True)
            return {index for index, wires, usual_wires in pairs if wires != usual_wires}
        matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=len(ours) > _LARGEST_ALIGNED)
        if matcher.ratio() < 2 / 3:
            return set()
        changes = [(start, end) for change, start, end, _, _ in matcher.get_opcodes() if change != "equal"]
        # Where a node is missing, its neighbour is marked.
        return {index for start, end in changes for index in block[start:end] or [block[min(start, len(block) - 1)]]}

    def _constant_type(self, value: int) -> Hashable:
        """That of the stored constant and, since a weight may be made from a mere list of sizes, its own shape."""
        stored = self._fixed[value]
        if stored == ABSENT:
            return None
        constant, shape = self._graph.values[stored], self._graph.values[value].shape
        is_known = stored == value or all(isinstance(size, int) for size in shape or ())
        return constant.dtype, constant.shape, shape if is_known else None

    def _wiring(self, nodes: Sequence[int], made: dict[int, int], inputs: dict[int, int]) -> list[tuple[int, ...]]:
        wiring, graph, fixed = [], self._graph, self._fixed
        for index in nodes:
            node = graph.nodes[index]
            wires = [self.kind(index)]
            for value in graph.reads(node) if node.subgraphs else node.inputs:
                if value not in fixed and value != ABSENT:
                    wires.append(made[value] if value in made else ~inputs.setdefault(value, len(inputs)))
            wiring.append(tuple(wires))
            for value in node.outputs:
                if value != ABSENT:
                    made[value] = len(made)
        return wiring

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _literal(self, value: int) -> str | None:
        stored = self._fixed.get(value, ABSENT)
        if stored not in self._literals:
            literal = None if stored == ABSENT else literal_in(self._graph.values[stored])
            self._literals[stored] = None if literal is None else repr(literal)  # As text, NaN equals itself.
        return self._literals[stored]


def _plain_settings(settings: Mapping[Any, Any]) -> Hashable:
    named = ((str(key), setting) for key, setting in settings.items())
    return frozenset([(k, _plain(setting)) for k, setting in named if k[:1] != "_" and not k.endswith("name")]) or ()


def _plain(setting: Any) -> Hashable:
    """An attribute in a form that can be compared, without the parts that only name things."""
    if isinstance(setting, (int, str, bytes)):
        return setting
    if isinstance(setting, Value):
        return setting.dtype, setting.shape
    if isinstance(setting, list | tuple):
        return tuple(map(_plain, setting))
    if isinstance(setting, Mapping):
        return _plain_settings(setting)
    return repr(setting)
