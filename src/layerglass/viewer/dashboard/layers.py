"""Measures that were logged by parameter, placed on the nodes of the run's graph."""

from __future__ import annotations

import collections
import re
from typing import Any, Literal, get_args

import numpy as np

from layerglass.graph import ABSENT, Graph, Node
from layerglass.training import tags
from layerglass.training.log import RunLog
from layerglass.training.tags import Curve

Measure = Literal["update_ratio", "gradient_norm", "dead", "saturated"]
MEASURES = get_args(Measure)
_MOST_STEPS = 2000
_USUAL = 0.1, 0.9  # A schedule that ends at zero would stretch the range over many decades.

Measured = dict[str, tuple[str, Curve]]
"""By parameter or module: the tag and its curve."""


def layer_tags(run: RunLog, measure: str) -> Measured:
    if measure == "update_ratio":
        return tags.update_ratios(run)
    if measure == "gradient_norm":  # An estimate from histograms will do for a diagnosis, but is no norm to show.
        return tags.logged_gradient_norms(run)
    return {tag.partition("/")[2]: (tag, run.scalar(tag)) for tag in run.tags() if tag.startswith(f"{measure}/")}


def at_step(run: RunLog, measure: str, step: int | None) -> dict[str, Any]:
    """Each layer's latest value at that step, the steps to choose from, and the usual range over all steps."""
    measured = layer_tags(run, measure)
    found, ends = [], []
    for name, (_, (steps, values)) in measured.items():
        if len(reached := steps if step is None else steps[steps <= step]):
            there = values[steps == reached.max()]
            nonfinite = there[~np.isfinite(there)]  # A later value at the same step must not hide it.
            found.append({"name": name, "value": float(nonfinite[0] if len(nonfinite) else there[-1])})
        if len(usable := values[np.isfinite(values) & (values > 0)]):
            ends += np.quantile(usable, _USUAL).tolist()
    every = np.unique(max((steps for _, (steps, _) in measured.values()), key=len, default=np.zeros(0, int)))
    return {
        "measure": measure,
        "layers": found,
        "steps": (tags.spread(every, _MOST_STEPS) if len(every) else every).tolist(),
        "range": [min(ends), max(ends)] if ends else None,
    }


class Placement:
    """Finds the nodes behind the name of a parameter or a module."""

    def __init__(self, graph: Graph) -> None:
        self._readers: dict[str, list[int]] = collections.defaultdict(list)
        self._scopes: dict[str, list[int]] = collections.defaultdict(list)
        weights = {at: _plain(value.name) for at, value in enumerate(graph.values) if value.constant}
        for index, node in enumerate(graph.nodes):
            if node.op.startswith("prim::"):  # TorchScript's bookkeeping.
                continue
            self._scopes[_plain(".".join(node.scope))].append(index)
            inputs = [value for value in node.inputs if value != ABSENT]
            # A weight is still that weight once it is transposed, cast, or loaded by MindSpore.
            if inputs and inputs[0] in weights and (len(inputs) == 1 or node.op == "Load"):
                weights |= dict.fromkeys(node.outputs, weights[inputs[0]])
                continue
            for value in inputs:
                if value in weights:
                    self._readers[weights[value]].append(index)

    def nodes(self, name: str) -> list[int]:
        """Those that read the parameter. In a graph that leaves out its weights, those of the module that has it."""
        name = _plain(name)
        module = name.rpartition(".")[0]
        return self._readers.get(name) or self._scopes.get(name) or (module and self._scopes.get(module)) or []


def node_for(graph: Graph, layer: str, operator: str) -> str | None:
    """Of a layer's nodes, the one with that operator, or else one that has a weight."""
    nodes = [graph.nodes[index] for index in Placement(graph).nodes(layer)] if layer else []

    def fitness(node: Node) -> tuple[bool, bool]:
        return node.op == operator, any(graph.values[value].constant for value in graph.reads(node))

    return max(nodes, key=fitness).name if nodes else None


def _plain(name: str) -> str:
    return re.sub(r":0$|/auto$", "", name).replace("/", ".")
