"""What can be told about a module's inputs without running it."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn

from layerglass.runtimes.model import InputSpec

_SIDES = {1: 1024, 2: 64, 3: 16}


def input_specs(module: nn.Module, parameters: Sequence[inspect.Parameter]) -> list[InputSpec]:
    """Only the main input gets a shape: the one that Hugging Face names, or else the first."""
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    main = getattr(module, "main_input_name", named[0].name if named else None)
    config = getattr(module, "config", None)
    needed = {main, "decoder_input_ids"} if getattr(config, "is_encoder_decoder", False) else {main}
    specs = []
    for parameter in named:
        name = parameter.name
        required = parameter.default is parameter.empty or (name in needed and hasattr(module, "main_input_name"))
        guess = (_from_config(name, config) or _from_first_layer(module)) if name == main else {}
        specs.append(InputSpec(name, required=required, **guess))
    return specs


def _from_config(name: str, config: Any) -> dict[str, Any]:
    if name == "input_ids" and hasattr(config, "vocab_size"):
        return {"dtype": "int64", "hint": ("batch", "sequence"), "limit": config.vocab_size}
    if name == "pixel_values" and hasattr(config, "num_channels"):
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return {"dtype": "float32", "hint": ("batch", config.num_channels, *sides)}
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return {"dtype": "float32", "hint": ("batch", config.num_mel_bins, 2 * config.max_source_positions)}
    return {"dtype": "float32", "hint": ("batch", "samples")} if name == "input_values" else {}


def _from_first_layer(module: nn.Module) -> dict[str, Any]:
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            return {"dtype": "int64", "hint": ("batch", "sequence"), "limit": layer.num_embeddings}
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            rank = len(layer.kernel_size)
            return {"dtype": "float32", "hint": ("batch", layer.in_channels, *[_SIDES[rank]] * rank)}
        if isinstance(layer, nn.Linear):
            return {"dtype": "float32", "hint": ("batch", layer.in_features)}
        if isinstance(layer, nn.RNNBase):
            return {"dtype": "float32", "hint": ("batch", "sequence", layer.input_size)}
        if isinstance(layer, nn.MultiheadAttention):
            return {"dtype": "float32", "hint": ("batch", "sequence", layer.embed_dim)}
    return {}
