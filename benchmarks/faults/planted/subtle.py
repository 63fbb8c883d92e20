"""Faults that hide in low precision, and pretrained models whose outliers make healthy rounding look like a fault."""

from __future__ import annotations

import numpy as np
import torch.nn.functional as F
import transformers as hf
from torch import nn

from faults.planted.cases import BERT, LLAMA, case, interleaved, minilm, resnet
from faults.planted.mistakes import attribute, forward, helper, local, stored, weight
from faults.planted.models import Text, as_if_trained, padded_tokens, sentences
from faults.planted.pairings import CASTS, LOW, QUANTIZED, Inputs


def long_llama() -> tuple[nn.Module, Inputs]:
    config = hf.LlamaConfig(
        hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=8,
        num_key_value_heads=4, vocab_size=500, initializer_range=0.05, use_cache=False,
    )  # fmt: skip
    return Text(as_if_trained(hf.LlamaModel(config))), padded_tokens(500, 512)


def e5() -> tuple[nn.Module, Inputs]:
    name = "intfloat/e5-small-v2"
    return Text(hf.AutoModel.from_pretrained(name, add_pooling_layer=False)), sentences(name)


def t5_small() -> tuple[nn.Module, Inputs]:
    name = "google-t5/t5-small"
    return Text(hf.T5EncoderModel.from_pretrained(name, attn_implementation="eager")), sentences(name)


def last_block_doubled(scales: np.ndarray) -> np.ndarray:
    scales.reshape(-1)[-1] *= 2
    return scales


BLOCKS = ("int4", "int4-wide")
RESNET_LAST = "model.encoder.stages.2.layers.1.layer.0.convolution"

CASES = [
    case(long_llama, "clean", (*LOW, *QUANTIZED)),
    case(long_llama, "last-token", CASTS, local(f"{LLAMA}.1.mlp.up_proj", np.s_[0, -1], 1.1)),
    case(long_llama, "one-head", CASTS, local(f"{LLAMA}.1.self_attn.v_proj", np.s_[..., 32:64], 1.02)),
    case(long_llama, "one-channel", CASTS, local(f"{LLAMA}.0.mlp.down_proj", np.s_[..., 7], 1.1)),
    case(long_llama, "small-factor", ("bf16",), weight(f"{LLAMA}.1.mlp.gate_proj", lambda w: w * 1.01)),
    case(long_llama, "scales", QUANTIZED, stored(f"{LLAMA}.1.mlp.up_proj", "scales", lambda s: s * 1.05)),
    case(long_llama, "one-block", BLOCKS, stored(f"{LLAMA}.0.mlp.down_proj", "scales", last_block_doubled)),
    case(long_llama, "nibbles", BLOCKS, stored(f"{LLAMA}.1.self_attn.o_proj", "integers", lambda q: q << 4 | q >> 4)),
    case(long_llama, "rope", ("dynamic", *BLOCKS), helper(f"{LLAMA}.1.self_attn", "rotate_half", interleaved)),
    case(minilm, "clean", QUANTIZED),
    case(minilm, "scales", QUANTIZED, stored(f"{BERT}.3.intermediate.dense", "scales", lambda s: s * 1.1)),
    case(
        minilm, "zero-points", ("dynamic", "channels"), stored(f"{BERT}.2.output.dense", "zero_points", lambda z: z + 1)
    ),
    case(
        minilm,
        "shifted-scales",
        ("channels", *BLOCKS),
        stored(f"{BERT}.1.attention.self.value", "scales", lambda s: np.roll(s, 1)),
    ),
    case(minilm, "bias-lost", QUANTIZED, weight(f"{BERT}.4.intermediate.dense", lambda b: b * 1e-3, "bias")),
    case(
        minilm,
        "silu",
        ("dynamic", *BLOCKS),
        forward(f"{BERT}.4.intermediate.intermediate_act_fn", lambda _, __, x: F.silu(x)),
    ),
    case(minilm, "norm-eps", ("dynamic", *BLOCKS), attribute(f"{BERT}.2.attention.output.LayerNorm", eps=1e-3)),
    case(resnet, "clean", ("static",)),
    case(resnet, "last-column", CASTS, local(RESNET_LAST, np.s_[..., -1], 1.02)),
    case(e5, "clean", (*LOW, *QUANTIZED)),
    case(t5_small, "clean", ("bf16", *QUANTIZED)),
]
