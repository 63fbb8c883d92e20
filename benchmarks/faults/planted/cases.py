"""The models and the faults planted in them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from faults.planted.mistakes import Fault, attribute, forward, gradient, helper, swapped_weights, weight
from faults.planted.models import Signal, Text, as_if_trained, padded_tokens
from faults.planted.pairings import CASTS, FP32, LOW, TORCH, Build, Case, Inputs


def minilm() -> tuple[nn.Module, Inputs]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["The exported model answers differently.", "Which layer is the first to go wrong, and why?"]
    batch = hf.AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    model = hf.AutoModel.from_pretrained(name, add_pooling_layer=False)
    return Text(model), {key: batch[key] for key in ("input_ids", "attention_mask")}


def llama() -> tuple[nn.Module, Inputs]:
    config = hf.LlamaConfig(
        hidden_size=64, intermediate_size=160, num_hidden_layers=3, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=500, initializer_range=0.1, use_cache=False,
    )  # fmt: skip
    return Text(as_if_trained(hf.LlamaModel(config))), padded_tokens(500)


def resnet() -> tuple[nn.Module, Inputs]:
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32, 64], depths=[2, 2, 2], layer_type="basic")
    return Signal(as_if_trained(hf.ResNetModel(config))), {"x": torch.randn(2, 3, 64, 64)}


def interleaved(x: torch.Tensor) -> torch.Tensor:
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def rms_without_upcast(norm: nn.Module, _: object, x: torch.Tensor) -> torch.Tensor:
    """The same function in float32; in float16 the square overflows."""
    x = x * 512
    return norm.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.variance_epsilon * 512**2)


def pads_bottom_right(conv: nn.Conv2d, _: object, x: torch.Tensor) -> torch.Tensor:
    return F.conv2d(F.pad(x, (0, 1, 0, 1)), conv.weight, conv.bias, conv.stride)


def case(build: Build, name: str, pairings: tuple[str, ...], *faults: Fault) -> Case:
    return Case(build, name, faults, pairings)


BERT, LLAMA, RESNET = "model.encoder.layer", "model.layers", "model.encoder.stages"
TANH_GELU = forward(f"{BERT}.4.intermediate.intermediate_act_fn", lambda _, __, x: F.gelu(x, approximate="tanh"))
NORM_EPS = attribute(f"{BERT}.2.attention.output.LayerNorm", eps=1e-3)

CASES = [
    case(minilm, "clean", (*FP32, *LOW, "int8", "backward")),
    case(minilm, "norm-eps", FP32, NORM_EPS),
    case(minilm, "tanh-gelu", FP32, TANH_GELU),
    case(minilm, "transposed", FP32 + LOW, weight(f"{BERT}.1.attention.self.key", torch.t)),
    case(minilm, "attention-scale", FP32 + LOW, attribute(f"{BERT}.3.attention.self", scaling=384**-0.5)),
    case(minilm, "two-faults", FP32, weight(f"{BERT}.1.attention.output.dense", torch.t), TANH_GELU),
    case(minilm, "weight-scale", ("int8",), weight(f"{BERT}.3.intermediate.dense", lambda w: w * 2)),
    case(minilm, "gradient", ("backward",), gradient(f"{BERT}.2.output.LayerNorm", lambda g: g * 1.05)),
    case(llama, "clean", (*FP32, *LOW, "int8", "backward")),
    case(llama, "rope-interleaved", FP32 + LOW, helper(f"{LLAMA}.1.self_attn", "rotate_half", interleaved)),
    case(llama, "rms-eps", FP32, attribute(f"{LLAMA}.2.input_layernorm", variance_epsilon=1e-3)),
    case(llama, "gate-up-swapped", FP32 + LOW, swapped_weights(f"{LLAMA}.1.mlp", "gate_proj", "up_proj", "act_fn")),
    case(llama, "overflow", ("fp16", "half"), forward(f"{LLAMA}.2.post_attention_layernorm", rms_without_upcast)),
    case(llama, "weight-scale", ("int8",), weight(f"{LLAMA}.1.mlp.down_proj", lambda w: w * 2)),
    case(llama, "gradient", ("backward",), gradient(f"{LLAMA}.1.mlp.act_fn", lambda g: g.clamp(min=0))),
    case(resnet, "clean", (*FP32, *LOW, "backward")),
    case(resnet, "same-padding", FP32 + LOW, forward(f"{RESNET}.1.layers.0.layer.0.convolution", pads_bottom_right)),
    case(
        resnet, "kernel-flipped", FP32 + LOW, weight(f"{RESNET}.1.layers.1.layer.1.convolution", lambda w: w.flip(2, 3))
    ),
    case(resnet, "bn-eps", FP32, attribute(f"{RESNET}.2.layers.0.layer.1.normalization", eps=1e-3)),
    case(
        resnet, "bn-training", (*TORCH, *CASTS), attribute(f"{RESNET}.0.layers.1.layer.0.normalization", training=True)
    ),
    case(resnet, "relu6", FP32, forward(f"{RESNET}.2.layers.1.layer.0.activation", lambda _, __, x: F.relu6(x))),
]
