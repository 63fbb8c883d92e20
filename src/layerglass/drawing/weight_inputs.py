"""Draws the weights that a model takes as inputs, as Relay's importers write them, with the layers that read them."""

from __future__ import annotations

import re
from dataclasses import replace

from layerglass.graph import ABSENT, Graph
from layerglass.graph.core import elements

_FEWEST_INPUTS, _FEWEST_NAMED = 5, 4
_NAMED = re.compile(r"(?:.*[._/])?(?:weights?|kernel|bias|gamma|beta|(?:moving|running)_(?:mean|var(?:iance)?))(?::0)?")
_HAS_WEIGHTS = re.compile(r"q?nn\.(?:conv.*|dense|bias_add|prelu|(?:batch|layer|group|instance)_norm)")
"""These take their data first, and then only weights."""


def with_weights_at_readers(graph: Graph) -> Graph:
    """A model with few inputs stays as it is, since its picture has room for them."""
    if len(graph.inputs) < _FEWEST_INPUTS:
        return graph
    named = {value for name, value in graph.inputs.items() if value != ABSENT and _NAMED.fullmatch(name)}
    # A decoder's "position_bias" is data. Weights come in numbers, and their sizes do not depend on the batch.
    weights = {value for value in named if elements(graph.values[value].shape) is not None}
    weights = weights if len(weights) >= _FEWEST_NAMED else set()
    weights.update(value for node in graph.nodes if _HAS_WEIGHTS.fullmatch(node.op) for value in node.inputs[1:])
    producers = graph.producers()
    weights &= {value for value in graph.inputs.values() if value != ABSENT and producers[value] == ABSENT}
    if not weights:
        return graph
    values = [replace(value, constant=True) if index in weights else value for index, value in enumerate(graph.values)]
    return replace(graph, values=values, inputs={k: value for k, value in graph.inputs.items() if value not in weights})
