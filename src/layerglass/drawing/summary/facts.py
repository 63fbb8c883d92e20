"""The summary of a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.files import strict
from layerglass.drawing import counts
from layerglass.drawing.summary.tally import Tally, tally_scopes
from layerglass.drawing.summary.text import as_text, lines_by_depth
from layerglass.formats.name_tree import is_name_tree
from layerglass.formats.recordings import COARSE
from layerglass.formats.registry import open_graph
from layerglass.graph import ABSENT, Graph
from layerglass.graph.scopes import Scope

_MOST_LINES = 40


@dataclass(frozen=True)
class Summary:
    """Prints as the command does. The fields are the keys of its JSON, and None stands for unknown."""

    format: str
    name: str
    metadata: dict[str, str]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    ops: dict[str, int]
    function_ops: dict[str, int]
    subgraph_ops: dict[str, int]
    parameters: int | None
    bytes: int | None
    dtypes: dict[str, dict[str, Any]]
    multiply_adds: int | None
    uncounted_nodes: int
    """Nodes that multiply and add, but whose shapes are unknown. `multiply_adds` leaves them out."""
    scopes: list[dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        return strict(vars(self))

    def __repr__(self) -> str:
        return as_text(vars(self))


def summary(model: Any, depth: int | None = None) -> Summary:
    """Describe a model file, `file.py:name`, `hf:NAME` or a live model, without reading its weights.

    The table of scopes goes `depth` levels down, or by default as far as fits on a screen.
    """
    if depth is not None and depth < 0:
        raise LayerglassError(f"depth is {depth}; give 0 or more")
    graph = open_graph(model)
    dtypes = counts.by_dtype(counts.weights(graph))
    tallies = tally_scopes(graph)
    whole = tallies.pop(())
    runs = not is_name_tree(graph)
    has_costs = runs and COARSE not in graph.metadata
    rows = [_row(scope, tally, has_costs) for scope, tally in tallies.items() if tally != Tally()]
    if depth is None:
        depth = max(1, sum(lines <= _MOST_LINES for lines in lines_by_depth(rows)))
    return Summary(
        format=graph.format,
        name=graph.name,
        metadata=graph.metadata,
        inputs=_ends(graph, graph.inputs),
        outputs=_ends(graph, graph.outputs) if runs else [],
        **counts.operators(graph),
        parameters=counts.total(entry["parameters"] for entry in dtypes.values()),
        bytes=counts.total(entry["bytes"] for entry in dtypes.values()),
        dtypes=dtypes,
        multiply_adds=_multiply_adds(whole) if has_costs else None,
        uncounted_nodes=whole.unknown_costs,
        scopes=[row for row in rows if len(row["path"]) <= depth],
    )


def _ends(graph: Graph, ends: dict[str, int]) -> list[dict[str, Any]]:
    values = {name: graph.values[index] for name, index in ends.items() if index != ABSENT}
    return [
        {"name": name, "dtype": value.dtype, "shape": value.shape}
        | ({"quantization": dict(value.quantization)} if value.quantization else {})
        for name, value in values.items()
    ]


def _row(scope: Scope, tally: Tally, has_costs: bool) -> dict[str, Any]:
    return {
        "path": scope,
        "nodes": sum(tally.ops.values()),
        "ops": tally.ops,
        "parameters": None if tally.unknown_weights else tally.parameters,
        "multiply_adds": _multiply_adds(tally) if has_costs else None,
        "uncounted_nodes": tally.unknown_costs,
    }


def _multiply_adds(tally: Tally) -> int | None:
    return None if tally.unknown_costs and not tally.multiply_adds else tally.multiply_adds
