"""Ports and converted weights."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from faults.reported.case import Case
from faults.reported.parts import Decoder, Rms, Rotary, fused, hf, linear, recast, tokens, trained_like


def norm_epsilon(folder):
    """A Llama port hard-codes the norms' epsilon at 1e-5; the checkpoint has 1e-6."""
    golden = hf("Llama", rms_norm_eps=1e-6)
    suspect = Decoder(golden)
    for module in suspect.modules():
        if isinstance(module, Rms):
            module.eps = 1e-5
    return Case(
        golden, suspect, Decoder(golden), tokens(), ("blocks.0.rms_",), "epsilon 1e-5 for 1e-6", also=("rms_z",)
    )


def clip_gelu_and_epsilon(folder):
    """A sequence-first CLIP text port has the exact GELU for QuickGELU, and its framework's default epsilon."""
    config = transformers.CLIPTextConfig(
        vocab_size=200,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=0,
        eos_token_id=2,
    )
    golden = trained_like(transformers.CLIPTextModel(config))
    body = getattr(golden, "text_model", golden)

    class Quick(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(1.702 * x)

    def norm(source, eps):
        layer = copy.deepcopy(source)
        layer.eps = eps
        return layer

    class Residual(nn.Module):
        def __init__(self, source, act, eps):
            super().__init__()
            self.ln_1, self.ln_2 = norm(source.layer_norm1, eps), norm(source.layer_norm2, eps)
            self.mha, old = nn.MultiheadAttention(64, 4), source.self_attn
            qkv = fused(old.q_proj, old.k_proj, old.v_proj)
            self.mha.in_proj_weight, self.mha.in_proj_bias, self.mha.out_proj = (
                qkv.weight,
                qkv.bias,
                fused(old.out_proj),
            )
            self.widen, self.act, self.narrow = fused(source.mlp.fc1), act(), fused(source.mlp.fc2)

        def forward(self, x, mask):
            y = self.ln_1(x)
            x = x + self.mha(y, y, y, need_weights=False, attn_mask=mask)[0]
            return x + self.narrow(self.act(self.widen(self.ln_2(x))))

    class Port(nn.Module):
        def __init__(self, act, eps):
            super().__init__()
            self.words = copy.deepcopy(body.embeddings.token_embedding)
            self.places = nn.Parameter(body.embeddings.position_embedding.weight.detach().clone())
            self.stack = nn.ModuleList(Residual(layer, act, eps) for layer in body.encoder.layers)
            self.ln_3 = norm(body.final_layer_norm, eps)

        def forward(self, input_ids):
            length = input_ids.shape[1]
            x = (self.words(input_ids) + self.places[:length]).transpose(0, 1)
            for block in self.stack:
                x = block(x, torch.full((length, length), -torch.inf).triu(1))
            return self.ln_3(x.transpose(0, 1))

    return Case(
        golden,
        Port(nn.GELU, 1e-7).eval(),
        Port(Quick, 1e-5).eval(),
        tokens(),
        ("stack.0.ln_1",),
        "epsilon 1e-7 for 1e-5; GELU for QuickGELU",
        also=("stack.0.act", "ln_3"),
    )


def gemma_exact_gelu(folder):
    """A Gemma port uses the exact GELU where the reference has the tanh approximation."""
    golden = hf("Gemma")
    suspect = Decoder(golden)
    for block in suspect.blocks:
        block.ffn.act = nn.GELU()
    return Case(golden, suspect, Decoder(golden), tokens(), ("blocks.0.ffn.act",), "exact GELU for tanh")


def rotary_pairing(folder):
    """A port rotates neighbouring channels where the model rotates the two halves of a head."""
    golden = hf("Llama")

    class Neighbours(Rotary):
        def forward(self, x, positions):
            cos, sin = self.cos[positions].unsqueeze(-2), self.sin[positions].unsqueeze(-2)
            even, odd = x[..., 0::2], x[..., 1::2]
            return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

    control = Decoder(golden)
    return Case(
        golden,
        recast(control, Rotary, Neighbours),
        control,
        tokens(),
        ("blocks.0.attn.rotary",),
        "interleaved pairs for halves",
    )


def same_padding_stride_two(folder):
    """A channels-last ResNet port pads its stride-2 convolutions the SAME way, which is one-sided on even sizes."""
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    golden = trained_like(transformers.ResNetModel(config))

    class Unit(nn.Module):
        def __init__(self, source, same):
            super().__init__()
            conv, norm = source.convolution, source.normalization
            self.stride, self.same = conv.stride[0], same
            self.kernel = nn.Parameter(conv.weight.detach().permute(2, 3, 1, 0).clone())
            self.gain = nn.Parameter((norm.weight / (norm.running_var + norm.eps).sqrt()).detach())
            self.shift = nn.Parameter((norm.bias - norm.running_mean * self.gain).detach())

        def forward(self, x):
            size = len(self.kernel)
            total = max(size - self.stride, 0) if self.same else size - 1
            x = F.pad(x.permute(0, 3, 1, 2), (total // 2, total - total // 2) * 2)
            return (
                F.conv2d(x, self.kernel.permute(3, 2, 0, 1), stride=self.stride).permute(0, 2, 3, 1) * self.gain
                + self.shift
            )

    class Port(nn.Module):
        def __init__(self, same):
            super().__init__()
            one, two = (stage.layers[0] for stage in golden.encoder.stages)
            self.stem = Unit(golden.embedder.embedder, False)
            self.a1, self.a2, self.reduce, self.b2, self.skip = (
                Unit(unit, same) for unit in (*one.layer, *two.layer, two.shortcut)
            )

        def forward(self, pixel_values):
            x = self.stem(pixel_values.permute(0, 2, 3, 1)).relu()
            x = F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)
            x = (x + self.a2(self.a1(x).relu())).relu()
            return (self.skip(x) + self.b2(self.reduce(x).relu())).relu().permute(0, 3, 1, 2)

    return Case(
        golden,
        Port(True).eval(),
        Port(False).eval(),
        {"pixel_values": torch.randn(2, 3, 32, 32)},
        ("reduce",),
        "padding at the end only",
    )


def qkv_per_head_and_epsilon_outside(folder):
    """A converter stacks Q, K and V for a model that reads them by head, and whose norm adds epsilon after the root."""
    from faults.reported.parts import Attention

    golden = hf("Llama", num_key_value_heads=4, rms_norm_eps=1e-5)

    class PerHead(Attention):
        def forward(self, x, positions):
            q, k, v = self.qkv(x).unflatten(-1, (4, 48)).chunk(3, -1)
            q, k, v = (part.transpose(1, 2) for part in (self.rotary(q, positions), self.rotary(k, positions), v))
            return self.out(self.core(q, k, v).transpose(1, 2).flatten(2))

    class Outside(Rms):
        def forward(self, x):
            return self.gain * (x / (x.norm(dim=-1, keepdim=True) / 8 + self.eps))

    control = recast(Decoder(golden), Attention, PerHead)
    suspect = recast(control, Rms, Outside)
    for block in control.blocks:
        block.attn.qkv = linear(block.attn.qkv.weight.view(3, 4, 16, 64).transpose(0, 1).reshape(192, 64))
    return Case(
        golden,
        suspect,
        control,
        tokens(),
        ("blocks.0.rms_",),
        "epsilon after the root; QKV rows not per head",
        also=("blocks.0.attn.qkv", "rms_z"),
    )


def norm_weight_shifted_twice(folder):
    """A loader adds 1 to zero-centred norm weights that an earlier conversion had already shifted."""
    golden = hf("Gemma")

    def convert(times):
        port = Decoder(golden)
        for module in port.modules():
            if isinstance(module, Rms):
                module.gain.data += times
                module.offset = 0.0
        return port

    return Case(golden, convert(2), convert(1), tokens(), ("blocks.0.rms_",), "norm weight plus 1", also=("rms_z",))


def square_experts_transposed(folder):
    """A loader transposes stacked expert weights only if their shape does not fit, so square ones stay transposed."""
    golden = hf("Mixtral", intermediate_size=64, num_local_experts=4, num_experts_per_tok=2)
    suspect = copy.deepcopy(golden)
    for layer in suspect.model.layers:
        layer.mlp.experts.down_proj.data = layer.mlp.experts.down_proj.data.mT.contiguous()
    return Case(
        golden,
        suspect,
        copy.deepcopy(golden),
        tokens(),
        ("layers.0.mlp.experts",),
        "each expert's down_proj transposed",
    )
