"""Tiny language models, and the builds of llama.cpp that run their GGUF files."""

import functools
import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from layerglass.runtimes.llama_cpp.builds import find_library, host_of

_spec = importlib.util.spec_from_file_location("gguf_files", Path(__file__).parents[2] / "benchmarks" / "gguf_files.py")
files = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(files)

BUILDS = files.builds()
NEWEST = str(next(iter(BUILDS.values()), ""))
needs_llama_cpp = pytest.mark.skipif(not BUILDS, reason="llama.cpp is not installed")
on_each_build = pytest.mark.parametrize("build", list(map(str, BUILDS.values())) or [""], ids=list(BUILDS) or None)

_SIZES = {
    **{"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 96, "head_dim": 64},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-6},
}
_FAMILIES = {
    "llama": ("Llama", {}),
    "llama3": ("Llama", {}),
    "deep": ("Llama", {"num_hidden_layers": 4}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {}),
    "gemma": ("Gemma", {}),
    "gemma2": ("Gemma2", {"sliding_window": 8, "query_pre_attn_scalar": 64, "attn_logit_softcapping": 5.0}),
    "gemma3": ("Gemma3Text", {"sliding_window": 8, "query_pre_attn_scalar": 64, "num_hidden_layers": 6}),
}
_LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@functools.cache
def model(family="llama", **rope):
    """With gains and biases that are not all ones and zeros."""
    name, changes = _FAMILIES[family]
    if family != "gemma3":
        rope = {"rope_type": "llama3", **_LLAMA_3} if family == "llama3" else {"rope_type": "default", **rope}
        changes = {**changes, "rope_parameters": {"rope_theta": 1e4 if "gemma" in family else 1e5, **rope}}
    config = getattr(transformers, f"{name}Config")(**{**_SIZES, **changes, "initializer_range": 0.05})
    torch.manual_seed(0)
    attention = "eager" if family == "gemma2" else "sdpa"  # The other ignores the soft cap.
    made = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    with torch.no_grad():
        for weight in made.parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return made


def tokens(count=20):
    return {"input_ids": np.random.default_rng(0).integers(3, _SIZES["vocab_size"], (1, count))}


@functools.cache
def quantizer():
    """ggml's own, from the newest build."""
    library = find_library(Path(), NEWEST)
    return host_of(library).make("runtimes.ggml_quantizer:Quantizer", str(library))
