"""Loads a Hugging Face model in float32. The weights of a large one stay in their files."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError, one_line, require
from layerglass.runtimes.store import LARGE_MODEL


def from_hugging_face(name: str) -> Any:
    torch = require("torch", "transformers", f"hf:{name}")
    transformers = require("transformers", "transformers", f"hf:{name}")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = next(iter(config.architectures or ()), "AutoModel")
        kind: Any = getattr(transformers, architecture, None)
        if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
            kind = transformers.MODEL_MAPPING.get(type(config), transformers.AutoModel)
        if kind is transformers.AutoModel or not (weights := _large_weights(name, config)):
            return kind.from_pretrained(name, dtype=torch.float32)
        model = kind.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)
        model.name_or_path = model.config.name_or_path = name
        with contextlib.suppress(OSError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        return model
    except LayerglassError:
        raise
    except Exception as error:
        raise LayerglassError(f"hf:{name}: cannot load it ({one_line(error, 160)}); check the name") from error


def _large_weights(name: str, config: Any) -> dict[str, Any] | None:
    """None for a model that is small, is quantized, or has no safetensors files."""
    import torch
    from transformers.utils import hub

    from layerglass.formats.safetensors import mapped_arrays
    from layerglass.runtimes.torch.deferred import deferred

    if getattr(config, "quantization_config", None) or getattr(config, "transformers_weights", None):
        return None
    try:
        files = [hub.cached_file(name, "model.safetensors")]
    except OSError:
        try:
            files = hub.get_checkpoint_shard_files(name, hub.cached_file(name, "model.safetensors.index.json"))[0]
        except OSError:
            return None
    arrays = {key: array for file in files for key, array in mapped_arrays(Path(file)).items()}
    if sum(array.size for array in arrays.values()) < LARGE_MODEL:
        return None
    return {key: deferred(array, torch.float32) for key, array in arrays.items()}
