"""The graph of a live model of any runtime, or of `file.py:name`, from one traced run."""

from __future__ import annotations

import os
from typing import Any

from layerglass.base.arrays import dtype_name
from layerglass.base.errors import LayerglassError
from layerglass.formats.builtin import is_pytorch
from layerglass.formats.name_tree import name_tree
from layerglass.formats.registry import open_graph
from layerglass.graph import Graph, Value
from layerglass.runtimes.abilities import Differentiable
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.model import Placement
from layerglass.runtimes.python_files import is_python_spec, load_object
from layerglass.runtimes.registry import runtime_for


def is_live(named: Any) -> bool:
    """PyTorch has a reader of its own."""
    if isinstance(named, str | os.PathLike):
        return isinstance(named, str) and is_python_spec(named) and not named.lower().endswith(".py")
    thing = _split(named)[0]
    return not isinstance(thing, str | os.PathLike) and not is_pytorch(named) and runtime_for(thing) is not None


def read(named: Any) -> Graph:
    is_name = isinstance(named, str)
    thing, inputs = load_object(named, lambda found: runtime_for(found) is not None) if is_name else _split(named)
    if is_pytorch((thing, inputs)) or isinstance(thing, str | os.PathLike):
        return open_graph(thing if isinstance(thing, str | os.PathLike) else (thing, inputs))
    runtime = runtime_for(thing)
    assert runtime is not None
    model = runtime.open(thing, Placement())
    try:
        (feeds,), _ = fit_inputs([model], inputs)
    except LayerglassError as error:
        if inputs is not None:
            raise
        if not isinstance(model, Differentiable) or not (stored := model.parameters()):
            raise LayerglassError(f"{model.label}: it has a graph only while it runs; give (model, inputs)") from error
        arrays = {name: parameter.load() for name, parameter in stored.items()}
        values = [
            Value(name, dtype_name(x.dtype), x.shape, constant=True, auxiliary=not stored[name].learns)
            for name, x in arrays.items()
        ]
        graph = name_tree(model.label, values, {})
        graph.name = model.label
        graph.metadata["shown"] = "only its weights, as it does not say what it takes; give (model, inputs)"
    else:
        graph = model.trace(feeds.arguments, keep_all=False).graph
    graph.format = runtime.name.lower()
    return graph


def _split(named: Any) -> tuple[Any, Any]:
    return named if isinstance(named, tuple) and len(named) == 2 else (named, None)
