"""Turns Relay text, or a live module that prints it, into a Graph."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from layerglass.formats.assembly import all_graphs, link_calls
from layerglass.formats.contents import damaged, read_text
from layerglass.formats.relay.builder import Builder, Shared
from layerglass.formats.relay.metadata import constant_types
from layerglass.formats.relay.parser import parse
from layerglass.formats.relay.scanner import RelayError, Scanner
from layerglass.formats.relay.shapes import infer_shapes
from layerglass.graph import Graph, Node
from layerglass.graph.scopes import find_scopes


def read(model: Any) -> Graph:
    if isinstance(model, Path):
        return _read(read_text(model), model)
    # Printing the metadata copies every weight, so it is asked for only if type comments leave a shape open.
    source = f"<{type(model).__name__}>"
    graph = _read(model.astext(show_meta_data=False), source)
    constants = (value for part in all_graphs(graph) for value in part.values if value.constant and not value.auxiliary)
    if any(value.shape is None for value in constants):
        return _read(model.astext(show_meta_data=True), source)
    return graph


def _read(text: str, source: Path | str) -> Graph:
    try:
        scanner = Scanner(text)
        module = parse(scanner)
        stored = [] if module.metadata_at is None else constant_types(text[module.metadata_at :])
        shared = Shared(scanner, module.constructors, stored)
        main = "main" if "main" in module.functions else next(reversed(module.functions))
        graphs = {
            name: Builder(shared, name).build(body, spread=name == main) for name, body in module.functions.items()
        }
    except (RelayError, RecursionError) as error:
        raise damaged(source, "Relay text", error) from error
    graph = graphs.pop(main)
    graph.functions = graphs
    link_calls(graph, _callees, source)
    for part in all_graphs(graph):
        find_scopes(part)
    infer_shapes(graph)
    # A module that is cut between two definitions is still valid, so these are the only signs of it.
    called = {name for part in all_graphs(graph) for node in part.nodes for _, name in _callees(node)}
    if missing := sorted(called - module.functions.keys() - module.external):
        graph.metadata["missing"] = f"@{missing[0]} is called but not in the text, which may be cut off"
    elif main != "main":
        graph.metadata["missing"] = f"there is no @main, so @{main} is shown; the text may be cut off"
    return graph


def _callees(node: Node) -> list[tuple[str, str]]:
    return [("body", node.op[1:])] if node.op.startswith("@") else []
