"""The metadata keys that may be behind each kind of cause. Which of them is, `diff` finds out by trying it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from layerglass.base.printing import number
from layerglass.formats.gguf.file import GgufFile
from layerglass.runtimes.corrections import Correction

_BASES = ("rope.freq_base", "rope.freq_base_swa")
_SCALES = ("attention.scale", "embedding_scale", "residual_scale", "logit_scale", "expert_weights_scale")
# By the kind of cause, or by the setting that it names.
_KEYS: dict[str, tuple[type, tuple[str, ...]]] = {
    "rotary-base": (float, _BASES),
    "freq_base": (float, _BASES),
    "n_dims": (int, ("rope.dimension_count",)),
    "epsilon": (float, ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")),
    "scale": (float, _SCALES),
    "soft-cap": (float, ("attn_logit_softcapping", "final_logit_softcapping")),
    "logit_softcap": (float, ("attn_logit_softcapping",)),
    "mask": (int, ("attention.sliding_window",)),
}
_SCALINGS = {None: "none", "linear scaling": "linear", "YaRN scaling": "yarn"}
_FACTORS = "rope_freqs.weight"


def corrections(file: GgufFile, cause: str, details: Mapping[str, Any]) -> Iterator[Correction]:
    right = details.get("golden")
    if cause == "rotary-scaling" and isinstance(right, Mapping):
        if right["scaling"] == "Llama 3 scaling" and _FACTORS not in file.tensors:
            yield Correction({}, f"The file lacks the tensor {_FACTORS}, which holds that scaling: convert it again.")
        options = list(_scalings(right, file.metadata.get(f"{file.architecture}.context_length")))
    else:
        name, value = next(iter(right.items())) if isinstance(right, Mapping) and right else (None, right)
        kind, keys = _KEYS.get(cause) or _KEYS.get(name or details.get("setting", ""), (float, ()))
        options = [{key: kind(value)} for key in keys if isinstance(value, int | float)]
    for option in options:
        named = {f"{file.architecture}.{key}": value for key, value in option.items()}
        if wrong := {key: value for key, value in named.items() if file.metadata.get(key) != value}:
            yield Correction(wrong, _text(file, wrong))


def _scalings(right: Mapping[str, Any], context: Any) -> Iterator[dict[str, Any]]:
    if right["scaling"] in _SCALINGS:
        factor = {"rope.scaling.factor": float(right["factor"])} if right["scaling"] else {}
        scaling = {"rope.scaling.type": _SCALINGS[right["scaling"]], **factor}
        yield from (scaling, {**scaling, _BASES[0]: float(right["base"])})
        if right["scaling"] == "YaRN scaling" and isinstance(context, int):
            yield {**scaling, "rope.scaling.original_context_length": round(context / right["factor"])}


def _text(file: GgufFile, keys: Mapping[str, Any]) -> str:
    facts = (f"has {key} = {_written(file.metadata[key])}" if key in file.metadata else f"has no {key}" for key in keys)
    flags = (f"--override-kv {key}={type(value).__name__}:{_written(value)}" for key, value in keys.items())
    return f"The file {' and '.join(facts)}. Convert it again, or give llama.cpp {' '.join(flags)}."


def _written(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)[:40]
    return number(value) if float(number(value)) == value else repr(value)
