"""A Graph as a tree: scopes as groups, equal blocks as runs, and constants folded into the nodes that read them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from layerglass.base.printing import shortened
from layerglass.drawing import outline, wording
from layerglass.drawing.bodies import BOUNDARY, with_bodies
from layerglass.drawing.constants import Constants, elements_in, is_constant, without_group_edges
from layerglass.drawing.diagram import Box, Edge, Part
from layerglass.drawing.names import end_of, group_name, node_name
from layerglass.drawing.parsers import PictureParser
from layerglass.drawing.quantizers import with_quantizers_at_readers
from layerglass.drawing.weight_inputs import with_weights_at_readers
from layerglass.formats.name_tree import is_name_tree
from layerglass.graph import ABSENT, Graph, Node, Value, formatting
from layerglass.graph.groups import Group, Member, group_nodes
from layerglass.graph.repeats import fold_repeats
from layerglass.viewer.graphs.overlays import CULPRIT, as_numbers, needs_showing
from layerglass.viewer.graphs.tree import ROOT, Kind, Tensor, Tree

_MOST_ENDS = 8
_MOST_BOXES = 200
_MOST_LISTED = 50


class ModelTree(Tree):
    """An entry's subject is a node's index, a Group, a value's index, or the number of members of a run or a part."""

    def __init__(self, graph: Graph, label: str, fold: bool = True, shown: Collection[str] = ()) -> None:
        """The nodes named in `shown` are drawn even if they only work on constants."""
        super().__init__(label)
        graph = with_bodies(without_group_edges(graph) if is_name_tree(graph) else graph, inline=True)
        graph = self.graph = with_weights_at_readers(with_quantizers_at_readers(graph))
        numbers = as_numbers(graph.overlays)
        named = {index for index, node in enumerate(graph.nodes) if node.name in shown} if shown else set()
        self._constants = Constants(graph, fold, needs_showing(numbers) | named)
        chosen = [index for index in range(len(graph.nodes)) if index not in self._constants.hidden]
        self.folded = sum(not is_constant(graph, graph.nodes[index]) for index in self._constants.hidden)
        """How many operators on constants and shapes are left out."""
        root = group_nodes(graph, chosen)
        self._odd: set[int] = set()
        self._has_culprit = CULPRIT in numbers.get("status", {}).values()
        if len(chosen) > outline.SMALL:
            traits = dict(numbers.get("status") or numbers.get("support") or {})
            # No two culprits are alike, so none is folded away.
            traits |= {node: ~node for node, status in numbers.get("status", {}).items() if status == CULPRIT}
            odd = fold_repeats(graph, root, self._constants.fixed, traits).differing
            self._odd = set() if traits else odd
        self.entries: dict[int, int] = {}
        """For each node that is not folded."""
        self._made_by: dict[int, int] = {}
        self._add_ends("input", {n: v for n, v in graph.inputs.items() if self._constants.producers[v] == ABSENT})
        self._root_scope = (root := outline.without_wrappers(root)).scope
        self._add_members(ROOT, root)
        self._connect()
        self._add_ends("output", graph.outputs)
        self.close()
        for name, overlay in numbers.items():
            self.overlays[name] = {self.entries[n]: value for n, value in overlay.items() if n in self.entries}
        if parameters := self._parameters():
            self.overlays["parameters"] = parameters

    def _add_ends(self, kind: Kind, values: Mapping[str, int]) -> None:
        def add(parent: int, end: tuple[str, int]) -> None:
            name, value = end
            entry = self.add(parent, kind, name, kind, subject=value)
            if kind == "input":
                self._made_by[value] = entry
            elif value in self._made_by:
                self.add_edge(self._made_by[value], entry, self.graph.values[value])

        ends = [end for end in values.items() if end[1] != ABSENT]
        self.add_all(self.add(ROOT, "part", f"{kind}s", subject=len(ends)) if ends[_MOST_ENDS:] else ROOT, ends, add)

    def _add_members(self, parent: int, group: Group) -> None:
        members: list[Member] = []
        for member in group.members:
            inline = isinstance(member, Group) and outline.is_stack(member, self.graph, self._constants)
            members += member.members if inline and isinstance(member, Group) else [member]
        self.add_all(parent, members, functools.partial(self._add_member, group.scope))

    def _add_member(self, around: tuple[str, ...], parent: int, member: Member) -> None:
        if not isinstance(member, Group):
            node = self.graph.nodes[member]
            entry = self.entries[member] = self.add(parent, "call", node.name, node.op, ".".join(node.scope), member)
            for value in node.outputs:
                self._made_by[value] = entry
            return
        blocks = [member, *member.copies]
        # The first block shows what all are like. Beside a culprit, that would only distract.
        alone = 0 if member.copies and self._has_culprit else 1 if blocks[2:] else len(blocks)
        numbered = list(enumerate(blocks, 1 if member.copies else 0))
        for block in numbered[:alone]:
            self._add_block(around, parent, block)
        if rest := blocks[alone:]:
            name = group_name(Group(rest[0].scope, [], rest[1:]), around)
            run = self.add(parent, "run", name, subject=len(rest))
            self.add_all(run, numbered[alone:], functools.partial(self._add_block, around))

    def _add_block(self, around: tuple[str, ...], parent: int, numbered: tuple[int, Group]) -> None:
        number, block = numbered
        inner = Group(block.scope, block.members)
        if number > 1:  # Copies were not in the tree when it lost its wrappers.
            inner = outline.without_wrappers(inner)
        path = ".".join(block.scope)
        name = f"block {number}" if block.scope == around else path
        self._add_members(self.add(parent, "group", name, module=path, subject=inner), inner)

    def _connect(self) -> None:
        graph, made_by = self.graph, self._made_by
        for index, entry in self.entries.items():
            for value in graph.nodes[index].inputs:
                if value != ABSENT and value in made_by:
                    self.add_edge(made_by[value], entry, graph.values[value])

    def _parameters(self) -> dict[int, float]:
        """A weight that several nodes read counts at the first."""
        graph, fixed = self.graph, self._constants.fixed
        counts: dict[int, float] = {}
        counted = {ABSENT}
        for index, entry in self.entries.items():
            for value in graph.nodes[index].inputs:
                if value in fixed and (stored := fixed[value]) not in counted:
                    counted.add(stored)
                    if graph.values[stored].shape and not graph.values[stored].auxiliary:
                        counts[entry] = counts.get(entry, 0) + elements_in(graph.values[stored])
        return counts

    def ends_described(self) -> list[tuple[int, str]]:
        """The model's inputs and outputs, each as its entry and its type."""
        made = [(self._made_by.get(value), value) for value in self.graph.inputs.values()]
        given = [(entry, self.subjects[entry]) for entry, kind in enumerate(self.kinds) if kind == "output"]
        ends = [(entry, self.graph.values[value]) for entry, value in made + given if entry]
        return [(entry, f"{value.dtype or ''} {wording.shape_of(value)}".strip()) for entry, value in ends]

    def first_opened(self) -> list[int]:
        if self._has_culprit:
            return []

        def opens(entry: int) -> bool:
            if self.kinds[entry] != "group":
                return self.kinds[entry] == "part" and self.names[entry].startswith("1–")
            small = len(self.entries) <= outline.SMALL
            return small or not outline.is_one_layer(self.subjects[entry], self.graph, self._constants)

        return self.levels_that_fit(_MOST_BOXES, opens)

    def box(self, entry: int, is_open: bool, arriving: list[Edge]) -> Box:
        kind, subject, name = self.kinds[entry], self.subjects[entry], self.names[entry]
        if self.has_members(entry):
            return self._group_box(entry, is_open)
        if kind == "input" or kind == "output":
            part = Part(entry, kind, name, short_name=end_of(name), outputs=[self.graph.values[subject]])
        else:
            node = self.graph.nodes[subject]
            part = Part(entry, "call", name, short_name=node_name(node, self._scope_around(entry)), nodes=[node])
            part.outputs = [self.graph.values[value] for value in node.outputs if value != ABSENT]
            part.constants, part.differs = self._constants.behind(node.inputs), subject in self._odd
            part.edges = [edge._replace(argument=self._argument(node, edge.value)) for edge in arriving]
            if node.domain == BOUNDARY:
                part.kind = "input" if node.op == "parameter" else "output"
            elif is_constant(self.graph, node):
                part.kind = "constant"
            elif not part.edges and not set(node.outputs).isdisjoint(self.graph.inputs.values()):
                part.kind = "input"
        box, _ = PictureParser().parse(part)
        assert box is not None
        box.details = [line for line in box.details if not line.startswith("→")]  # The edges say that.
        return box

    def _argument(self, node: Node, value: Value | None) -> int:
        return next((at for at, read in enumerate(node.inputs) if self.graph.values[read] is value), 0)

    def _scope_around(self, entry: int) -> tuple[str, ...]:
        while (entry := self.parents[entry]) != ROOT:
            if self.kinds[entry] == "group":
                return self.subjects[entry].scope
        return self._root_scope

    def _group_box(self, entry: int, is_open: bool) -> Box:
        kind, title, around = self.kinds[entry], self.names[entry], self._scope_around(entry)
        if kind == "group" and title == self.modules[entry]:
            scope = tuple(self.subjects[entry].scope)
            title = group_name(Group(scope, []), around if scope[: len(around)] == around else ())
        part = Part(entry, "frame" if is_open else "group", title, count=self.subjects[entry] if kind == "run" else 1)
        operators, parameters, odd = (totals[self.ends[entry]] - totals[entry] for totals in self._running_totals)
        part.differs = bool(odd) and not is_open
        amounts = [(operators // part.count, "operator"), (parameters // part.count, "parameter")]
        words = [wording.amount(count, noun) for count, noun in amounts if count]
        details = [", ".join(words) + " each" * (part.count > 1)] if words else [f"{self.subjects[entry]:,} tensors"]
        return Box(part, shortened(title, 48), details=[] if is_open else details)

    @functools.cached_property
    def _running_totals(self) -> list[list[int]]:
        parameters = self.overlays.get("parameters", {})
        odd = {self.entries[index] for index in self._odd}
        everything = range(len(self.names))
        counts = (
            [kind == "call" for kind in self.kinds],
            [int(parameters.get(entry, 0)) for entry in everything],
            [entry in odd for entry in everything],
        )
        return [[0, *itertools.accumulate(each)] for each in counts]

    def tensors(self, entry: int) -> dict[str, list[Tensor]]:
        """Those of a group are the ones that cross its border."""
        graph, subject, kind = self.graph, self.subjects[entry], self.kinds[entry]
        entering, leaving = self.crossing(entry)
        makers, readers = self._by_value(entering, self.sources), self._by_value(leaving, self.targets)
        reads, makes = ([value for value, _ in found.values()][:_MOST_LISTED] for found in (makers, readers))
        weights: list[Value] = []
        if kind == "call":
            node = graph.nodes[subject]
            reads, makes = ([graph.values[v] for v in ends if v != ABSENT] for ends in (node.inputs, node.outputs))
            reads, weights = [value for value in reads if not value.constant], self._constants.behind(node.inputs)
        elif kind == "input":
            makes = [graph.values[subject]]
        elif kind == "output":
            reads = [graph.values[subject]]
        return {
            "inputs": [_row(*makers.get(id(value), (value, []))) for value in reads],
            "weights": [_row(value, []) for value in weights[:_MOST_LISTED]],
            "outputs": [_row(*readers.get(id(value), (value, []))) for value in makes],
        }

    def _by_value(self, edges: list[int], ends: list[int]) -> dict[int, tuple[Value, list[int]]]:
        found: dict[int, tuple[Value, list[int]]] = {}
        for edge in edges:
            if value := self.carried[edge]:
                found.setdefault(id(value), (value, []))[1].append(ends[edge])
        return found

    def facts(self, entry: int) -> dict[str, Any]:
        if self.kinds[entry] != "call":
            return {}
        index = self.subjects[entry]
        node = self.graph.nodes[index]
        kept = self.graph.overlays.get("attributes", {}).get(index, {})
        return {
            "attributes": {**({"domain": node.domain} if node.domain else {}), **formatting.settings_of(node), **kept},
            "stack": [node.source] if node.source else [],
            "notes": self.graph.overlays.get("reasons", {}).get(index, []),
        }


def _row(value: Value, neighbours: list[int]) -> Tensor:
    fields = {"dtype": value.dtype, "shape": wording.shape_of(value), "value": wording.literal_of(value)}
    fields |= {key: formatting.spelled(setting) for key, setting in (value.quantization or {}).items()}
    fields["missing"] = "nothing in the file makes it" * value.missing
    load = None if fields["value"] else value.load
    shown, count = {name: text for name, text in fields.items() if text}, elements_in(value) * value.constant
    return Tensor(value.name, shown, {}, load, [*dict.fromkeys(neighbours)][:12], count)
