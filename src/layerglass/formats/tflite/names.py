"""Module paths from the tensor names that litert-torch writes."""

from __future__ import annotations

import re

from layerglass.graph import ABSENT, Graph

_CLASS = r"[\w<>]+(?:\.[\w<>]+)+"
_PATH = re.compile(rf"{_CLASS}(/{_CLASS})*")
_LONGEST = 4096


def name_modules(graph: Graph) -> None:
    """A result of `model.blocks[0].qkv` is "m.Net/m.Sequential_blocks/m.Block_0/torch.nn.Linear_qkv;2"."""
    if not any("/torch.nn." in value.name for value in graph.values):
        return
    for node in graph.nodes:
        # The graph's outputs have other names, and then a weight tells the module.
        weights = [value for value in node.inputs if value != ABSENT and graph.values[value].constant]
        names = (graph.values[value].name for value in (*node.outputs, *weights) if value != ABSENT)
        node.scope = next((scope for scope in map(_module, names) if scope is not None), ())
        node.name = "/".join(filter(None, (".".join(node.scope), node.op)))


def _module(name: str) -> tuple[str, ...] | None:
    """A fused operator lists its parts from the last to the first, and the first one has the weights."""
    paths = [part for part in name[:_LONGEST].split(";") if _PATH.fullmatch(part) and not part.startswith("arith.")]
    if not paths:
        return None
    calls = (re.search(r"\._*[A-Z][^_.]*_(.+)", call) for call in paths[-1].split("/")[1:])
    return tuple(part for call in calls if call for part in call[1].split("."))
