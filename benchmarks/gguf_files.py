"""Converts a Hugging Face model to GGUF one tensor at a time, for tests and benchmarks. It writes no tokenizer.

It knows the dense models of Llama, Qwen 2 and 3, and Gemma 1 to 3.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors import safe_open

BUILDS = Path(__file__).resolve().parents[1] / "build"
_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_VALUE_TYPES = {int: "UINT32", float: "FLOAT32", str: "STRING", bool: "BOOL"}

Loaders = dict[str, tuple[tuple[int, ...], Callable[[], np.ndarray]]]


def builds() -> dict[str, Path]:
    """The builds of llama.cpp under build/ by their number, the newest first; failing those, the one on PATH."""
    found = {path.name.partition("-")[2]: path for path in sorted(BUILDS.glob("llama-*"), reverse=True)}
    program = shutil.which("llama-quantize")
    return found or ({"path": Path(program).resolve().parent} if program else {})


def convert(
    model: Any,
    path: Path,
    kind: str | Callable[[str], str] = "F16",
    metadata: Mapping[str, Any] | None = None,
    edit: Callable[[str, np.ndarray], np.ndarray] = lambda name, weight: weight,
    pack: Callable[[np.ndarray, gguf.GGMLQuantizationType], np.ndarray] = gguf.quantize,
) -> Path:
    """`model` is live, or a folder of safetensors. `kind` is the type of the matrices, or gives it by name.

    `metadata` replaces keys, named without the architecture, and None leaves one out. `edit` changes a weight.
    """
    config, tensors = _from_folder(Path(model)) if isinstance(model, str | os.PathLike) else _from_module(model)
    name = config["model_type"].removesuffix("_text")
    writer = gguf.GGUFWriter(path, name)
    writer.add_tokenizer_model("none")
    for key, value in {**_metadata(config), **(metadata or {})}.items():
        if value is not None:
            writer.add_key_value(f"{name}.{key}", value, gguf.GGUFValueType[_VALUE_TYPES[type(value)]])
    names = gguf.get_tensor_name_map(_ARCHITECTURES[name], config["num_hidden_layers"])
    tensors = {names.get_name(own, try_suffixes=(".weight", ".bias")): entry for own, entry in tensors.items()}
    if (factors := _llama_3_factors(config)) is not None:
        tensors["rope_freqs.weight"] = factors.shape, lambda: factors
    kind_of = kind if callable(kind) else lambda _: kind
    types = {
        own: gguf.GGMLQuantizationType[kind_of(own) if shape[1:] else "F32"] for own, (shape, _) in tensors.items()
    }
    for own, (shape, _) in tensors.items():
        packed = gguf.quant_shape_to_byte_shape(shape, types[own])
        writer.add_tensor_info(own, packed, np.dtype(np.uint8), math.prod(packed), types[own])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for own, (_, load) in tensors.items():
        weight = edit(own, _as_llama_cpp_takes_it(config, own, load()))
        writer.write_tensor_data(pack(np.ascontiguousarray(weight), types[own]))
    writer.close()
    return path


def quantize(source: Path, target: Path, kind: str, *options: str) -> Path:
    """With llama.cpp's own program, which has every type, such as Q4_K_M."""
    build = next(iter(builds().values()))
    program = shutil.which("llama-quantize", path=os.pathsep.join(map(str, (build / "bin", build))))
    subprocess.run([program, *options, source, target, kind], check=True, capture_output=True)
    return target


def _from_module(model: Any) -> tuple[dict[str, Any], Loaders]:
    return model.config.to_dict(), {
        name: (tuple(weight.shape), lambda weight=weight: weight.detach().float().numpy())
        for name, weight in model.named_parameters()
    }


def _from_folder(folder: Path) -> tuple[dict[str, Any], Loaders]:
    def load(file: Path, name: str) -> np.ndarray:
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(name).to(torch.float32).numpy()

    tensors: Loaders = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118 (it is no dict)
                tensors[name] = tuple(opened.get_slice(name).get_shape()), lambda file=file, name=name: load(file, name)
    return json.loads((folder / "config.json").read_text()), tensors


def _head_size(config: Mapping[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    older = {"rope_theta": config.get("rope_theta", 10_000), **(config.get("rope_scaling") or {})}
    rope = config.get("rope_parameters") or older
    return rope.get("full_attention", rope)


def _metadata(config: Mapping[str, Any]) -> dict[str, Any]:
    rope, is_gemma = _rope(config), config["model_type"].startswith("gemma")
    scaling = rope.get("rope_type") if rope.get("rope_type") in ("linear", "yarn") else None
    return {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "block_count": config["num_hidden_layers"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": _head_size(config),
        "attention.value_length": _head_size(config),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window") if is_gemma else None,
        "attn_logit_softcapping": config.get("attn_logit_softcapping"),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
        "rope.dimension_count": _head_size(config),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.type": scaling,
        "rope.scaling.factor": scaling and float(rope["factor"]),
        "rope.scaling.original_context_length": scaling and rope.get("original_max_position_embeddings"),
    }


def _llama_3_factors(config: Mapping[str, Any]) -> np.ndarray | None:
    """What each rotary frequency is divided by."""
    if (rope := _rope(config)).get("rope_type") != "llama3":
        return None
    frequencies = rope["rope_theta"] ** -np.linspace(0, 1, _head_size(config) // 2, endpoint=False)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)


def _as_llama_cpp_takes_it(config: Mapping[str, Any], name: str, weight: np.ndarray) -> np.ndarray:
    if config["model_type"].startswith("gemma") and name.endswith("norm.weight"):
        return weight + 1
    if config["model_type"] == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
        # Its Llama rotates neighbouring channels, where transformers rotates the halves of a head.
        return weight.reshape(-1, 2, _head_size(config) // 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)
    return weight
