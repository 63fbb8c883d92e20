"""Turns a PyTorch model, however it is named, into a Graph."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError, one_line
from layerglass.formats.name_tree import name_tree
from layerglass.formats.pytorch.archive import read_archive
from layerglass.formats.pytorch.program import read_program
from layerglass.graph import Graph, Value
from layerglass.runtimes.python_files import load_object
from layerglass.runtimes.torch import is_module
from layerglass.runtimes.torch.hub import from_hugging_face
from layerglass.runtimes.torch.loading import is_hub_name


def read(model: Any) -> Graph:
    if isinstance(model, Path):
        return read_archive(model)
    if is_hub_name(model):
        return _from_module(from_hugging_face(model[3:]), None)
    if isinstance(model, str):
        return _from_module(*load_object(model, is_module))
    if isinstance(model, tuple):
        return _from_module(*model)
    import torch

    return _from_module(model, None) if isinstance(model, torch.nn.Module) else _from_program(model)


def _from_module(module: Any, inputs: Any) -> Graph:
    """A module's graph exists only while it runs. If it cannot, its layers are still worth seeing."""
    from layerglass.runtimes.torch.model import record_graph

    module = getattr(module, "_orig_mod", module)  # A compiled module hides its operators.
    parameters = [_constant(name, tensor, auxiliary=False) for name, tensor in module.named_parameters()]
    try:
        graph = record_graph(module, inputs)
    except LayerglassError:
        if inputs is not None:
            raise
        buffers = [_constant(name, tensor, auxiliary=True) for name, tensor in module.named_buffers()]
        layers = {
            name: type(part).__name__ for name, part in module.named_modules() if not any(True for _ in part.children())
        }
        graph = name_tree(type(module).__name__, parameters + buffers, layers)
        graph.name = type(module).__name__
        graph.metadata["shown"] = "only its layers, as it does not run on guessed inputs; give (module, inputs)"
        return graph
    used = {value.name for value in graph.values if value.constant}
    graph.values += [value for value in parameters if value.name not in used]
    return graph


def _constant(name: str, tensor: Any, *, auxiliary: bool) -> Value:
    from torch.nn.parameter import is_lazy

    shape = None if is_lazy(tensor) else tuple(tensor.shape)
    return Value(name, str(tensor.dtype).removeprefix("torch."), shape, constant=True, auxiliary=auxiliary)


def _from_program(program: Any) -> Graph:
    """By way of the JSON that `torch.export.save` writes, so that a program reads the same live and saved."""
    from layerglass.runtimes.torch.private import serialized

    try:
        stored = serialized(program)
    except Exception as error:
        raise LayerglassError(
            f"ExportedProgram: PyTorch cannot write out its graph ({one_line(error)}); give the module instead"
        ) from error
    storage = {name: id(tensor) for name, tensor in program.state_dict.items()}
    return read_program(stored, storage)
