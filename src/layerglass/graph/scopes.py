"""Finds scopes in a graph whose file records none, as far as its names allow."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from layerglass.graph.core import ABSENT, Graph, Node

Scope = tuple[str, ...]

_DEEPEST = 32
_SMALLEST_RUN = 3
_SEPARATORS = re.compile(r"[/.]")
_WORDS = re.compile(r"[^\W_]+")


def find_scopes(graph: Graph) -> None:
    """Give the nodes scopes from the first kind of name that places most of them. Recorded scopes stay."""
    if len(graph.nodes) < 2 or any(node.scope for node in graph.nodes):
        return
    best: list[Scope] = []
    for find in (_from_paths, _from_weights, _from_prefixes):
        scopes = _without_lone_groups(find(graph), graph)
        if len(set(scopes) - {()}) > 1 and _covered(scopes) > _covered(best):
            best = scopes
        if 2 * _covered(best) > len(graph.nodes):
            break
    for node, scope in zip(graph.nodes, best, strict=False):
        node.scope = scope


def _covered(scopes: Sequence[Scope]) -> int:
    return len(scopes) - scopes.count(())


def common_scope(scopes: Iterable[Scope]) -> Scope:
    """The innermost scope around all of `scopes`."""
    ordered = sorted(scopes)
    if not ordered:
        return ()
    pairs = zip(ordered[0], ordered[-1], strict=False)
    return tuple(first for first, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _name(graph: Graph, node: Node) -> str:
    """Many formats name only the values."""
    if node.name or not node.outputs or node.outputs[0] == ABSENT:
        return node.name
    return graph.values[node.outputs[0]].name


def _from_paths(graph: Graph) -> list[Scope]:
    """Names such as "inception_3a/1x1" and "encoder.layer.0.relu"."""
    names = [_name(graph, node) for node in graph.nodes]
    joined = "".join(names)
    if "/" in joined:
        paths = [tuple(filter(None, name.split("/"))) for name in names]
    elif "." not in joined:
        return [()] * len(names)
    else:  # A number after the last dot only makes a name unique.
        paths = [tuple(filter(None, re.sub(r"\.\d+$", "", name).split("."))) for name in names]
    paths = [path[: _DEEPEST + 1] for path in paths]
    groups = {path[:length] for path in set(paths) for length in range(1, len(path))}
    # The node "conv1" belongs with "conv1/relu".
    return [path if path in groups else path[:-1] for path in paths]


def _without_lone_groups(scopes: Sequence[Scope], graph: Graph) -> list[Scope]:
    """A box around one node and its constants says no more than the node's name."""
    sizes: Counter[Scope] = Counter()
    working = (scope for scope, node in zip(scopes, graph.nodes, strict=False) if node.inputs)
    for scope, count in Counter(working).items():
        sizes.update({scope[:length]: count for length in range(1, len(scope) + 1)})
    kept = {scope: sum(sizes[scope[: length + 1]] > 1 for length in range(len(scope))) for scope in set(scopes)}
    return [scope[: kept[scope]] for scope in scopes]


def _from_weights(graph: Graph) -> list[Scope]:
    """A node that reads "layer1.0.conv1.weight" is in that module. Any other goes where its neighbours are."""
    given = set(graph.inputs.values())  # Relay's importers, and exports without weights, take them as inputs.
    owners = {
        index: path[:-1][:_DEEPEST]
        for index, value in enumerate(graph.values)
        if (value.constant or index in given)
        and not value.auxiliary
        and len(path := tuple(filter(None, _SEPARATORS.split(value.name)))) > 1
        and not path[-1].isdigit()
    }
    if not owners:
        return []
    named: dict[int, Scope | None] = {}  # For each node that works on the data, in order.
    scopes: list[Scope] = [()] * len(graph.nodes)
    for index, node in enumerate(graph.nodes):
        owned = [owners[value] for value in node.inputs if value in owners]
        if owned and len(owned) == len(node.inputs):  # It only prepares a weight, as a Transpose or a Cast does.
            scopes[index] = common_scope(owned)
            owners.update(dict.fromkeys(set(node.outputs) - {ABSENT}, scopes[index]))
        else:
            named[index] = common_scope(owned) if owned else None
    own = list(named.values())
    # Between two modules, a node belongs to the group around both. Nodes are in the order in which they ran.
    for index, scope, earlier, later in zip(named, own, _carried(own), _carried(own[::-1])[::-1], strict=True):
        scopes[index] = common_scope((earlier, later)) if scope is None else scope
    return scopes


def _carried(scopes: Sequence[Scope | None]) -> list[Scope]:
    """The latest known scope at each position."""
    latest: Scope = ()
    return [latest := latest if scope is None else scope for scope in scopes]


def _from_prefixes(graph: Graph) -> list[Scope]:
    """Names such as "stage1_unit2_conv1". A prefix is a scope only if its nodes follow one another."""
    operators = {word for op in {node.op for node in graph.nodes} for word in _WORDS.findall(op.lower())}
    operators |= {"node", "onnx"}
    prefixes: list[Scope] = []
    for node in graph.nodes:
        words = _name(graph, node).split("_")
        # Exporters with no name to give write "Conv_12" or "node_Add_3".
        prefixes.append(() if not words[0] or words[0].lower() in operators else tuple(words[:-1][:_DEEPEST]))
    if not any(prefixes):
        return []
    first: dict[Scope, int] = {}
    last: dict[Scope, int] = {}
    sizes: Counter[Scope] = Counter()
    for position, scope in enumerate(prefixes):
        for length in range(1, len(scope) + 1):
            first.setdefault(scope[:length], position)
            last[scope[:length]] = position
            sizes[scope[:length]] += 1
    # Unnamed nodes, such as a block's final Add, do not break a run.
    named = list(itertools.accumulate(map(bool, prefixes)))
    runs = {
        group
        for group, size in sizes.items()
        if size >= _SMALLEST_RUN and named[last[group]] - named[first[group]] + 1 == size
    }
    return [
        tuple(itertools.takewhile(bool, (word if scope[: at + 1] in runs else "" for at, word in enumerate(scope))))
        for scope in prefixes
    ]
