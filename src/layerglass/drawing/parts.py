"""Turns the chosen nodes and their groups into the parts that a parser labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from layerglass.base.printing import shortened
from layerglass.drawing.bodies import BOUNDARY
from layerglass.drawing.constants import Constants, is_constant
from layerglass.drawing.diagram import Edge, Finding, Kind, Part
from layerglass.drawing.findings import worst
from layerglass.drawing.names import end_of, group_name, node_name
from layerglass.drawing.outline import Outline
from layerglass.graph import ABSENT, CONTROL, Graph, Node
from layerglass.graph.groups import Group, Member, nodes_of
from layerglass.graph.repeats import Repeats

_MOST_OUTPUTS = 8


def parts_of(
    graph: Graph, constants: Constants, repeats: Repeats, outline: Outline, findings: Sequence[Finding], focus: set[int]
) -> list[Part]:
    """A part's id is its position. Calls and groups are in an order in which they can run."""
    builder = _Builder(graph, constants, repeats, outline)
    builder.add_inputs()
    for member in outline.root.members:
        builder.add(member, None, outline.root.scope)
    builder.connect()
    builder.add_outputs()
    covered: dict[int, list[int]] = {}
    for index in builder.chosen:
        covered.setdefault(builder.part_of[builder.drawn_original(index)].id, []).append(index)
    times = graph.overlays.get("time", {})
    total = sum(times.values())
    for number, nodes in covered.items():
        part = builder.parts[number]
        part.differs, part.focus = not repeats.differing.isdisjoint(nodes), not focus.isdisjoint(nodes)
        part.finding = worst(findings[index] for index in nodes) if findings else None
        if total:
            part.seconds = sum(times.get(index, 0.0) for index in nodes)
            part.share = part.seconds / total
    return builder.parts


class _Builder:
    def __init__(self, graph: Graph, constants: Constants, repeats: Repeats, outline: Outline) -> None:
        self._graph = graph
        self._constants = constants
        self._outline = outline
        self.chosen = dict.fromkeys(sorted(nodes_of([outline.root])))
        self._whole = len(self.chosen) + len(constants.hidden) == len(graph.nodes)
        self._inputs = set(graph.inputs.values())
        self.parts: list[Part] = []
        self.part_of: dict[int, Part] = {}
        """For each node that is not in a folded copy."""
        self._sources: dict[int, Part] = {}
        """For each value that no chosen node makes."""
        self._ports: dict[tuple[int, int], int] = {}
        self._connected: set[tuple[int, int]] = set()
        self._originals: dict[int, tuple[int, set[int]]] = {}
        """For each node of a folded copy: its original in the first block, and all the nodes of the run."""
        for first, *copies in repeats.runs:
            run = {index for block in (first, *copies) for index in block}
            for copy in copies:
                self._originals.update({index: (original, run) for index, original in zip(copy, first, strict=True)})

    def drawn_original(self, index: int) -> int:
        while index in self._originals:
            index = self._originals[index][0]
        return index

    def add_inputs(self) -> None:
        """In the model's order. One that only a folded copy reads is left for later, to be folded as well."""
        graph = self._graph
        drawn = {
            value for index in self.chosen if index not in self._originals for value in graph.reads(graph.nodes[index])
        }
        folded = {value for index in self._originals for value in graph.reads(graph.nodes[index])}
        for name, value in graph.inputs.items():
            listed = value == ABSENT or self._constants.producers[value] != ABSENT
            if not listed and (value in drawn or (self._whole and value not in folded)):
                self._sources[value] = self._new("input", name, outputs=[value])

    def add(self, member: Member, parent: int | None, around: tuple[str, ...]) -> None:
        nodes = self._graph.nodes
        if not isinstance(member, Group):
            node = nodes[member]
            part = self.part_of[member] = self._new(self._kind(node), node.name, parent, node.outputs)
            part.nodes, part.short_name = [node], node_name(node, around)
            self._fold_constants(part, [member])
        elif member in self._outline.frameless:
            for inner in member.members:
                self.add(inner, parent, around)
        else:
            closed, inside = member in self._outline.closed, nodes_of(member.members)
            part = self._new("group" if closed else "frame", group_name(member, ()), parent)
            part.nodes, part.short_name = [nodes[index] for index in inside], group_name(member, around)
            part.count += len(member.copies)
            if closed:
                self.part_of.update(dict.fromkeys(inside, part))
                self._fold_constants(part, inside)
            for inner in () if closed else member.members:
                self.add(inner, part.id, member.scope)

    def connect(self) -> None:
        graph = self._graph
        for index in sorted(self.chosen, key=self._originals.__contains__):
            target = self.part_of[self.drawn_original(index)]
            for position, value in enumerate(graph.reads(graph.nodes[index])):
                if value in self._constants.fixed and (self._folds_constants(target) or index in self._originals):
                    continue
                if index not in self._originals:
                    self._add_edge(value, target, position, again=target.kind != "group")
                elif self._comes_from_outside(value, index):
                    self._share_input(value, graph.reads(graph.nodes[self.drawn_original(index)])[position:][:1])
                    self._add_edge(value, target, position, again=False)

    def add_outputs(self) -> None:
        """Copies' outputs share a box. So do those of a closed group that has very many, such as all its gradients."""
        results = self._results()
        output_counts = Counter(self._closed_maker(value) for _, value in results)
        shared: dict[Hashable, list[tuple[str, int]]] = {}
        for name, value in results:
            group = self._closed_maker(value)
            key = group if group is not None and output_counts[group] > _MOST_OUTPUTS else self._origin(value)
            is_alias = key in shared and shared[key][0][1] == value
            shared.setdefault(name if is_alias else key, []).append((name, value))
        for (name, value), *others in shared.values():
            self._add_edge(value, part := self._new("output", name, outputs=[value]), 0, again=False)
            if all(self._origin(other) == self._origin(value) for _, other in others):
                part.count += len(others)
            else:
                part.name = part.short_name = f"{shortened(name, 30)} and {len(others):,} more"
                part.outputs = []

    def _results(self) -> list[tuple[str, int]]:
        """The model's outputs, and whatever nodes that are not chosen go on to read."""
        graph = self._graph
        results = [(name, value) for name, value in graph.outputs.items() if value != ABSENT]
        if self._whole:
            return results
        others = set(range(len(graph.nodes))) - self.chosen.keys() - self._constants.hidden
        onward = {value for index in others for value in graph.reads(graph.nodes[index])}
        results += [(graph.values[value].name, value) for value in sorted(onward - set(graph.outputs.values()))]
        return [(name, value) for name, value in results if self._constants.producers[value] in self.chosen]

    def _origin(self, value: int) -> tuple[int, int]:
        """The same for a value and for its counterparts in folded copies."""
        maker = self._constants.producers[value]
        if maker not in self.chosen:
            return ABSENT, value
        return self.drawn_original(maker), self._graph.nodes[maker].outputs.index(value)

    def _closed_maker(self, value: int) -> int | None:
        part = self.part_of.get(self._origin(value)[0])
        return part.id if part and part.kind == "group" else None

    def _new(self, kind: Kind, name: str, parent: int | None = None, outputs: Sequence[int] = ()) -> Part:
        values = [self._graph.values[value] for value in outputs if value != ABSENT]
        self.parts.append(Part(len(self.parts), kind, name, parent, short_name=end_of(name), outputs=values))
        return self.parts[-1]

    def _kind(self, node: Node) -> Kind:
        if node.domain == BOUNDARY:
            return "input" if node.op == "parameter" else "output"
        made = [value for value in node.outputs if value != ABSENT and self._graph.values[value].dtype != CONTROL]
        if len(made) == 1 and made[0] in self._inputs:
            return "input"
        return "constant" if is_constant(self._graph, node) else "call"

    def _folds_constants(self, part: Part) -> bool:
        return self._constants.folded or part.kind == "group"

    def _fold_constants(self, part: Part, nodes: Sequence[int]) -> None:
        if self._folds_constants(part):
            values = (value for index in nodes for value in self._graph.reads(self._graph.nodes[index]))
            part.constants = self._constants.behind(values)

    def _comes_from_outside(self, value: int, reader: int) -> bool:
        """An edge within a run is drawn in the first block already, or leads from one block to the next."""
        while reader in self._originals:
            reader, run = self._originals[reader]
            if self._constants.producers[value] in run:
                return False
        return True

    def _share_input(self, value: int, original_reads: list[int]) -> None:
        """Each layer of a decoder has its own cache as an input, and one box can stand for all of those."""
        if value not in self._sources and self._constants.producers[value] not in self.chosen:
            for usual in self._sources.keys() & original_reads:
                self._sources[value] = self._sources[usual]
                self._sources[value].count += 1

    def _add_edge(self, value: int, target: Part, argument: int, again: bool) -> None:
        maker = self._constants.producers[value]
        if maker not in self.chosen:
            source, port = self._source(value, target), 0
        else:
            source = self.part_of[self.drawn_original(maker)]
            if source is target:
                return
            port = self._port(source, value)
        if again or (source.id, target.id) not in self._connected:
            self._connected.add((source.id, target.id))
            target.edges.append(Edge(source.id, target.id, self._graph.values[value], port, argument))

    def _port(self, source: Part, value: int) -> int:
        original, position = self._origin(value)
        if source.kind != "group":
            return position - self._graph.nodes[original].outputs[:position].count(ABSENT)
        port = self._ports.setdefault((original, position), len(source.outputs))
        if port == len(source.outputs):
            source.outputs.append(self._graph.values[value])
        return port

    def _source(self, value: int, reader: Part) -> Part:
        """The part for a constant, or for a value that comes from beyond the chosen nodes."""
        stored, maker = self._graph.values[value], self._constants.producers[value]
        if value not in self._sources:
            kind: Kind = "constant" if stored.constant else "input"
            part = self._sources[value] = self._new(
                kind, stored.name, reader.parent if stored.constant else None, [value]
            )
            if stored.constant and maker != ABSENT:
                part.nodes = [self._graph.nodes[maker]]
        part = self._sources[value]
        while part.parent is not None and not self._is_inside(reader, part.parent):
            part.parent = self.parts[part.parent].parent
        return part

    def _is_inside(self, part: Part, frame: int) -> bool:
        while part.parent is not None and part.parent != frame:
            part = self.parts[part.parent]
        return part.parent == frame
