"""Twenty faults in low precision that were written after the judge, in architectures that it was not built on.

A fault is located if there is a culprit, and every culprit lies in the faulty module. Each case also runs without its
fault, and must then have no culprit. The models are small, with random weights.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import precisions
import torch
import transformers as hf
from torch import nn
from zoo import First, Inputs

import layerglass
from faults.trial import Outcome, Trial, false_alarm, states_cause

Plant = Callable[[Any], Any]
TEXT = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}


def tokens() -> Inputs:
    return {"input_ids": torch.randint(3, 300, (2, 96))}


def pixels() -> Inputs:
    return {"pixel_values": torch.randn(2, 3, 64, 64)}


CONFIGS: dict[str, tuple[Any, Callable[[], Inputs]]] = {
    "neox": (hf.GPTNeoXConfig(**TEXT, vocab_size=300), tokens),
    "qwen3": (hf.Qwen3Config(**TEXT, vocab_size=300, num_key_value_heads=2, head_dim=32), tokens),
    "phi3": (hf.Phi3Config(**TEXT, vocab_size=300, pad_token_id=0, eos_token_id=2), tokens),
    "electra": (hf.ElectraConfig(**TEXT, vocab_size=300, embedding_size=64), tokens),
    "convnext": (
        hf.ConvNextConfig(num_stages=2, hidden_sizes=[32, 64], depths=[2, 2], layer_scale_init_value=0.5),
        pixels,
    ),
    "regnet": (hf.RegNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2], groups_width=8), pixels),
    "hubert": (
        hf.HubertConfig(**TEXT, conv_dim=(32, 32), conv_stride=(5, 4), conv_kernel=(10, 4), num_conv_pos_embeddings=16),
        lambda: {"input_values": torch.randn(2, 2000)},
    ),
}


def build(name: str) -> tuple[nn.Module, Inputs]:
    torch.manual_seed(0)
    config, inputs = CONFIGS[name]
    config.use_cache, config.initializer_range = False, 0.06
    model = hf.AutoModel.from_config(config)
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point() and "inv_freq" not in key:
            tensor += 0.3 * torch.rand_like(tensor) if "var" in key else 0.1 * torch.randn_like(tensor)
    return First(model).eval(), inputs()


def result(change: Callable[[torch.Tensor], torch.Tensor]) -> Plant:
    return lambda part: part.register_forward_hook(lambda _, __, x: change(x))


def scaled(where: Any, factor: float) -> Plant:
    def change(x: torch.Tensor) -> torch.Tensor:
        factors = torch.ones(x.shape, dtype=x.dtype)
        factors[where] = factor
        return x * factors

    return result(change)


def stored(name: str, change: Callable[[torch.Tensor], torch.Tensor]) -> Plant:
    return lambda part: getattr(part, name).data.copy_(change(getattr(part, name).data.clone()))


def setting(name: str, value: Any) -> Plant:
    return lambda part: setattr(part, name, value)


def two_rows_swapped(weight: torch.Tensor) -> torch.Tensor:
    weight[[10, 11]] = weight[[11, 10]]
    return weight


def last_inputs_dropped(weight: torch.Tensor) -> torch.Tensor:
    weight[:, -2:] = 0
    return weight


class Case(NamedTuple):
    name: str
    model: str
    precision: str
    module: str
    plant: Plant
    after: bool = False
    """The fault is planted after the model is quantized."""


ALL = slice(None)
CASES = [
    Case("tanh GELU", "neox", "float16", "layers.1.mlp.act", setting("forward", nn.GELU("tanh").forward)),
    Case("two rows swapped", "neox", "4-bit by hand", "layers.2.mlp.dense_h_to_4h", stored("weight", two_rows_swapped)),
    Case("bias added twice", "neox", "int8 dynamic", "layers.0.attention.dense", stored("bias", lambda b: 2 * b)),
    Case("first token 3% large", "neox", "ONNX 4-bit", "layers.1.mlp.dense_4h_to_h", scaled((ALL, 0), 1.03)),
    Case("key norm's epsilon", "qwen3", "bfloat16", "layers.1.self_attn.k_norm", setting("variance_epsilon", 1e-2)),
    Case("attention scale 2% off", "qwen3", "autocast", "layers.2.self_attn", setting("scaling", 1.02 * 32**-0.5)),
    Case(
        "a tail of the sum lost",
        "qwen3",
        "ONNX 4-bit, int8 inputs",
        "layers.0.mlp.down_proj",
        stored("weight", last_inputs_dropped),
    ),
    Case(
        "a group's zero points",
        "qwen3",
        "4-bit by hand",
        "layers.1.mlp.up_proj",
        stored("zeros", lambda z: torch.cat([z[:, :1] + 1, z[:, 1:]], 1)),
        True,
    ),
    Case(
        "scales of the next row",
        "phi3",
        "4-bit by hand",
        "layers.1.self_attn.qkv_proj",
        stored("scales", lambda s: s.roll(1, 0)),
        True,
    ),
    Case("result clamped", "phi3", "bfloat16", "layers.2.mlp.gate_up_proj", result(lambda x: x.clamp(-2.5, 2.5))),
    Case(
        "norm's gain 0.5% large",
        "phi3",
        "ONNX float16",
        "layers.1.post_attention_layernorm",
        stored("weight", lambda w: w * 1.005),
    ),
    Case(
        "positions off by one",
        "electra",
        "int8 dynamic",
        "embeddings.position_embeddings",
        stored("weight", lambda w: w.roll(-1, 0)),
    ),
    Case(
        "a head's values 3% small",
        "electra",
        "ONNX int8 QDQ",
        "encoder.layer.1.attention.self.value",
        scaled((..., slice(32, 64)), 0.97),
    ),
    Case(
        "weights pruned",
        "electra",
        "ONNX int8 dynamic",
        "encoder.layer.2.intermediate.dense",
        stored("weight", lambda w: w * (w.abs() > 0.01)),
    ),
    Case(
        "replicated border",
        "convnext",
        "bfloat16",
        "encoder.stages.0.layers.1.dwconv",
        setting("padding_mode", "replicate"),
    ),
    Case(
        "one kernel flipped",
        "convnext",
        "ONNX int8 operators",
        "encoder.stages.1.layers.0.dwconv",
        stored("weight", lambda w: torch.cat([w[:1].flip(-1), w[1:]])),
    ),
    Case(
        "batch norm's epsilon",
        "regnet",
        "ONNX int8 QDQ",
        "encoder.stages.1.layers.0.layer.0",
        lambda part: setattr(part.normalization, "eps", 0.05),
    ),
    Case(
        "stale running mean",
        "regnet",
        "float16",
        "encoder.stages.1.layers.1.layer.1.normalization",
        stored("running_mean", lambda m: m * 0.9),
    ),
    Case(
        "last frame repeated",
        "hubert",
        "autocast",
        "encoder.layers.1.feed_forward.output_dense",
        result(lambda x: torch.cat([x[:, :-1], x[:, -2:-1]], 1)),
    ),
    Case("second sample 1% large", "hubert", "ONNX int8 dynamic", "feature_projection.projection", scaled(1, 1.01)),
]


def compare(case: Case, faulty: bool, folder: Path) -> layerglass.Report:
    golden, inputs = build(case.model)
    suspect, options = copy.deepcopy(golden), {}
    if faulty and not case.after:
        case.plant(suspect.model.get_submodule(case.module))
    if case.precision in precisions.IN_ONNX:
        path = precisions.export(suspect, inputs, folder / f"{'suspect' if faulty else 'control'}.onnx")
        batches = [{name: x.numpy() for name, x in CONFIGS[case.model][1]().items()} for _ in range(4)]
        return layerglass.diff(golden, precisions.lowered(case.precision, path, batches), inputs)
    suspect, options = precisions.IN_PYTORCH[case.precision](suspect)
    if faulty and case.after:
        case.plant(suspect.model.get_submodule(case.module))
    return layerglass.diff(golden, suspect, inputs, **options)


def run(case: Case, folder: Path) -> Outcome:
    report, control = (compare(case, faulty, folder) for faulty in (True, False))
    blamed = [culprit.module or culprit.golden_module or "" for culprit in report.culprits]
    is_located = blamed and all(case.module in module for module in blamed)
    wrong = "" if is_located else f"{report.verdict}: blamed {blamed[:4]}, planted in {case.module}"
    return Outcome(wrong, false_alarm(control.to_dict()), [report, control], case.name, states_cause(report))


def trials() -> Iterator[Trial]:
    return (Trial(f"{case.model}: {case.name}", functools.partial(run, case)) for case in CASES)
