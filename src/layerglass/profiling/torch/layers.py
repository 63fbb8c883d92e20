"""Finds each layer's type, weights, input and output, by one more run that changes nothing."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from layerglass.graph import Graph
from layerglass.profiling.measured import Layer, Sample
from layerglass.runtimes.torch.hooks import local
from layerglass.runtimes.torch.model import record_graph
from layerglass.runtimes.torch.modules import named_tensors
from layerglass.runtimes.torch.private import no_dispatch, no_torch_function


def layers_of(model: nn.Module) -> dict[str, Layer]:
    layers = {path: Layer(type(module).__name__) for path, module in model.named_modules()}
    for name, weight in model.named_parameters():  # A tied weight comes once.
        if not nn.parameter.is_lazy(weight):
            layers[name.rpartition(".")[0]].weight_bytes += local(weight).nbytes
    return layers


def record_layers(module: nn.Module, inputs: Any, layers: Mapping[str, Layer], path: str = "") -> Graph:
    """Fills in what each layer takes and gives. `path` is that of `module`, if it is only a part of the model."""

    def note(layer: Layer, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if layer.gives is None:
            with no_dispatch(), no_torch_function(), torch.no_grad():
                layer.takes, layer.gives = _sample((args, kwargs)), _sample(result)

    with contextlib.ExitStack() as hooks:
        for name, inner in module.named_modules(prefix=path):
            if name in layers and not isinstance(inner, torch.jit.ScriptModule):
                hook = functools.partial(note, layers[name])
                hooks.enter_context(inner.register_forward_hook(hook, with_kwargs=True))
        graph = record_graph(module, inputs)
    for node in graph.nodes if path else ():
        node.scope = (path, *node.scope)
    for value in graph.values:
        value.load = None  # It would keep the weights alive.
    return graph


def _sample(thing: Any) -> Sample | None:
    tensor = next(iter(named_tensors(thing).values()), None)
    if tensor is None or tensor.is_nested:
        return None
    if not (tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel()):
        return Sample(tuple(tensor.shape))
    wide = tensor.float()
    high, low, mean, norm = torch.stack([wide.max(), wide.min(), wide.mean(), torch.linalg.vector_norm(wide)]).tolist()
    return Sample(tuple(tensor.shape), (high, low, mean, norm) if math.isfinite(norm) else None)
