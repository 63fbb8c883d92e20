"""GGUF files of a small Llama, for llama.cpp, each with a converter's mistake."""

import numpy as np

from faults.reported.case import Case
from faults.reported.parts import hf, tokens
from faults.runtimes.builds import to_gguf


def _case(folder, kind, where, truth, also=(), **mistake):
    rope = {"rope_type": "default", "rope_theta": 100_000.0}
    golden = hf("Llama", hidden_size=256, intermediate_size=512, head_dim=64, vocab_size=256, rope_parameters=rope)
    suspect, control = (
        to_gguf(golden, folder / "suspect.gguf", kind, **mistake),
        to_gguf(golden, folder / "control.gguf", kind),
    )
    return Case(golden, suspect, control, tokens(24, 1), where, truth, also=also)


def gguf_rope_base_missing(folder):
    """The converter writes no rotary base, so llama.cpp takes 10,000."""
    return _case(
        folder,
        "F16",
        ("layers.0.self_attn", "rotary_emb"),
        "rotary base 10,000 for 100,000",
        settings={"rope_freq_base": None},
    )


def gguf_rope_base_missing_in_q8(folder):
    """The same, under quantization."""
    return _case(
        folder,
        "Q8_0",
        ("layers.0.self_attn", "rotary_emb"),
        "rotary base 10,000 for 100,000",
        settings={"rope_freq_base": None},
    )


def gguf_norm_epsilon(folder):
    """The file names another epsilon than the config."""
    return _case(
        folder,
        "Q4_0",
        ("layers.0.input_layernorm",),
        "epsilon 1e-3 for 1e-6",
        also=("layers.0.post_attention_layernorm", "model.norm"),
        settings={"layer_norm_rms_eps": 1e-3},
    )


def gguf_block_scales(folder):
    """One 4-bit matrix has all its scales an eighth too large."""

    def edit(name, stored):
        if name == "blk.1.ffn_down.weight":
            stored.view(np.float16).reshape(-1, 9)[:, 0] *= 1.125
        return stored

    return _case(folder, "Q4_0", ("layers.1.mlp.down_proj",), "scales times 1.125", edit=edit)
