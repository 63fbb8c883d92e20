"""A tree of calls as a Graph: one node for each innermost call, in the scope of its module."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from layerglass.formats.calls import GRADIENTS, MODULE, Call, CallTree, Slot, source_of
from layerglass.formats.capture.lines import BUFFER, WEIGHT
from layerglass.graph import CONTROL, Graph, Node, Value


def graph_of(tree: CallTree, marked: Container[Call] = ()) -> tuple[Graph, list[Call]]:
    """The graph, and the call behind each node. A `marked` module gets a node although it has calls inside."""
    builder = _Builder(marked, knows_flow=tree.tensors is not None)
    builder.add_children(tree.root)
    graph = builder.graph
    modules = [call for call in tree.root.children if call.kind == MODULE and not call.backward]
    for call in [call for call in modules if call.outputs][-1:]:
        graph.outputs = {slot.key: builder.value_of(slot) for slot in call.outputs}
    for call in modules[:1]:
        made = {value for node in graph.nodes for value in node.outputs}
        graph.inputs = {slot.key: value for slot in call.inputs if (value := builder.value_of(slot)) not in made}
    return graph, builder.calls


def _identity(slot: Slot) -> Any:
    return slot.value if slot.value is not None else (slot.max, slot.min, slot.norm)


class _Builder:
    def __init__(self, marked: Container[Call], knows_flow: bool) -> None:
        self._knows_flow = knows_flow
        self.graph = Graph()
        self.calls: list[Call] = []
        self._marked = marked
        self._known: dict[Any, int] = {}
        self._weights: dict[tuple[str | None, str], int] = {}
        self._scopes: dict[str | None, tuple[str, ...]] = {None: (), "": ()}

    def add_children(self, parent: Call) -> None:
        at_hand = list(parent.inputs)
        for call in parent.children:
            if call.kind == MODULE and not call.backward:
                self._bridge(parent, at_hand, call.inputs)
                for slot in call.inputs if call.children and not parent.inputs else ():
                    self.value_of(slot)
            at_hand += call.outputs
            weights = [self._weight(call, slot) for slot in call.parameters] if call.parameters else ()
            if call.children:
                self.add_children(call)
                if call not in self._marked and any(child.kind != GRADIENTS for child in call.children):
                    continue
            self._add_node(call, weights)
        if not parent.backward and parent not in self._marked:
            self._bridge(parent, at_hand, parent.outputs)

    def _bridge(self, module: Call, at_hand: list[Slot], wanted: Sequence[Slot]) -> None:
        """Stands for a module's own code where operators were not recorded. It is drawn as reading what is left."""
        unknown = [slot for slot in wanted if _identity(slot) not in self._known and "float" in slot.dtype]
        if unknown and at_hand and module.inputs:
            inputs = tuple(dict.fromkeys(self._known[key] for key in map(_identity, at_hand) if key in self._known))
            outputs = tuple(self._add_value(module.name, slot) for slot in unknown)
            scope = tuple(module.module.split(".")) if module.module else ()
            self.graph.nodes.append(
                Node(f"{module.name}, own code", "unrecorded", inputs, outputs, scope, structural=True)
            )
            self.calls.append(module)
            at_hand[:] = unknown

    def value_of(self, slot: Slot) -> int:
        value = self._known.get(_identity(slot))
        if value is None:
            name, role = (slot.detail.name, slot.detail.role) if slot.detail else (None, None)
            value = self._add_value(name or slot.key, slot)
            self.graph.values[value].constant = role in (WEIGHT, BUFFER)
            self.graph.values[value].auxiliary = role == BUFFER
        return value

    def _weight(self, call: Call, slot: Slot) -> int:
        if slot.value is not None:
            return self.value_of(slot)
        if (call.module, slot.key) not in self._weights:
            value = self._weights[call.module, slot.key] = self._add_value(f"{call.module}.{slot.key}", slot)
            self.graph.values[value].constant = True
        value = self._known[slot.max, slot.min, slot.norm] = self._weights[call.module, slot.key]
        return value

    def _add_value(self, name: str, slot: Slot) -> int:
        values = self.graph.values
        values.append(Value(name, slot.dtype, slot.shape))
        if slot.value is not None:
            self._known[slot.value] = len(values) - 1
        elif slot.max is not None:
            self._known[slot.max, slot.min, slot.norm] = len(values) - 1
        return len(values) - 1

    def _backward_inputs(self, call: Call) -> tuple[int, ...]:
        """Autograd sums gradients between the calls. Where statistics show no source, only the order is known."""
        known = [self._known[key] for key in map(_identity, call.inputs) if key in self._known]
        if (known and len(known) == len(call.inputs)) or not self.graph.nodes:
            return tuple(known)
        before = self.graph.nodes[-1]
        before.outputs += (self.graph.add_value(Value(f"after {before.name}", CONTROL)),)
        return (*known, before.outputs[-1])

    def _add_node(self, call: Call, weights: Sequence[int]) -> None:
        stands_apart = call.backward and not self._knows_flow
        inputs = self._backward_inputs(call) if stands_apart else (*map(self.value_of, call.inputs), *weights)
        if call.kind == GRADIENTS or (call.children and call in self._marked):
            inputs += tuple(self._known[s.value] for s in call.outputs if s.value in self._known)
        outputs = tuple([self._add_value(call.name, slot) for slot in call.outputs])
        scope = self._scopes.get(call.module)
        if scope is None:
            scope = self._scopes[call.module] = tuple((call.module or "").split("."))
        scope = ("backward", *scope) if stands_apart else scope
        op = "gradient" if call.kind == GRADIENTS else f"{call.op} backward" if call.backward else call.op
        self.graph.nodes.append(Node(call.name, op, inputs, outputs, scope, source=source_of(call)))
        self.calls.append(call)
