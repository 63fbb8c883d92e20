"""Each form that a graph takes on its way through the compiler."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from torch import fx

from layerglass.runtimes.torch.compiler.private import only_lowers

CAPTURE = "Dynamo's capture"
DECOMPOSITION = "AOTAutograd's decomposition, with the passes on its joint graph"
UNNAMED = "a pass of Inductor that has no name"


class Form(NamedTuple):
    time: int
    stage: str
    """What made it from the form before."""
    graph: fx.Graph


class History:
    """All graphs share one clock, so a time stands for a state of the whole model."""

    def __init__(self) -> None:
        self.time = 0
        self._forms: dict[fx.GraphModule, list[Form]] = {}
        self._latest: dict[fx.GraphModule, list[Any]] = {}

    def note(self, module: fx.GraphModule, stage: str | None) -> None:
        """Keeps a copy of the graph if it has changed."""
        calls = [(node, node.target, node.args, node.kwargs) for node in module.graph.nodes]
        if calls == self._latest.get(module) or any(only_lowers(node) for node, *_ in calls):
            return
        forms = self._forms.setdefault(module, [])
        try:
            graph = copy.deepcopy(module.graph)
        except KeyError:  # Between passes, a node may stand before its input.
            return
        self.time += 1
        self._latest[module] = calls
        forms.append(Form(self.time, stage or (UNNAMED if forms else DECOMPOSITION), graph))

    def forms(self, module: fx.GraphModule) -> list[Form]:
        return self._forms[module]

    def at(self, module: fx.GraphModule, time: int | None) -> fx.Graph:
        """None is the end. A graph that was first seen later, as the backward pass is, has its first form."""
        forms = self._forms[module]
        return next((form for form in reversed(forms) if time is None or form.time <= time), forms[0]).graph
