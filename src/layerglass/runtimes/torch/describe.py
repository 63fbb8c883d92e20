"""A module's graph, found by running it once."""

from __future__ import annotations

from typing import Any

from torch import nn

from layerglass.graph import Graph
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.torch.model import TorchModel


def record_graph(module: nn.Module, inputs: Any = None) -> Graph:
    """Without inputs, seeded ones are made where the module shows what it takes."""
    model = TorchModel(module, type(module).__name__)
    (feeds,), _ = fit_inputs([model], inputs)
    return model.trace(feeds.arguments, keep_all=False).graph
