"""Faults of decoders: heads, masks that layers share, and positions after a cache."""

import pytest
import torch
import torch.nn.functional as F
import zoo
from causes.planted import Fault, attending, heads
from torch import nn

import layerglass


def grouped(m, x, share=None):
    """Four heads of queries, and two of keys and values."""
    q, k, v = map(heads, m.qkv(x).chunk(3, -1))
    k, v = (share(part[:, :2]) if share else part[:, :2] for part in (k, v))
    attended = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return attended.transpose(1, 2).reshape(x.shape)


class Windows(nn.Module):
    """Layers with the same window read one mask."""

    def __init__(self, *windows):
        super().__init__()
        torch.manual_seed(0)
        self.windows = windows
        self.blocks = nn.ModuleList(zoo.Block(32) for _ in windows)

    def forward(self, x, attention_mask):
        back = torch.arange(10)[:, None] - torch.arange(10)
        seen = attention_mask[:, None, None].bool() & (back >= 0)
        masks = {window: torch.where(seen & (back < window), 0.0, -1e9) for window in set(self.windows)}
        for block, window in zip(self.blocks, self.windows, strict=True):
            x, _ = block(x, mask=masks[window])
        return x


class Positions(nn.Module):
    def __init__(self, restart):
        super().__init__()
        torch.manual_seed(0)
        self.restart, self.words, self.places = restart, nn.Embedding(30, 16), nn.Embedding(30, 16)

    def forward(self, ids, position_ids):
        return (
            self.words(ids) + self.places(position_ids - position_ids.min() if self.restart else position_ids)
        ).tanh()


PADDED = {"x": torch.from_numpy(zoo.normal(2, 10, 32)), "attention_mask": torch.tensor([[1] * 10, [1] * 7 + [0] * 3])}


@pytest.mark.parametrize("exported", [0, 1, 2])
def test_another_number_of_heads(exported, tmp_path):
    models, inputs = [zoo.build("encoder")[0] for _ in range(2)], zoo.build("encoder")[1]
    models[1].blocks[1].attention.heads = 2
    for side in (1, 0)[:exported]:
        models[side] = zoo.export(models[side], inputs, tmp_path / f"{side}.onnx")
    (culprit,) = layerglass.diff(*models, inputs).culprits
    assert culprit.explanation == "Attention has 2 heads of 16 where the golden has 4 of 8."


class Rotating(nn.Module):
    def __init__(self, heads, style, base=100):
        super().__init__()
        torch.manual_seed(0)
        self.heads, self.style = heads, style
        self.query, self.key, self.value = (nn.Linear(64, width) for width in (64, 32, 32))
        self.out = nn.Linear(64, 8)
        pairs = {"a fraction": 16 // heads, "four pairs": 4}.get(style, 32 // heads)
        self.frequencies = base ** -(torch.arange(pairs) / pairs)
        if style == "stretched":  # As Llama 3 slows its low frequencies.
            self.frequencies = torch.where(self.frequencies < 0.09, self.frequencies / 8, self.frequencies)

    def turn(self, x):
        angles, width = (5 + torch.arange(10.0))[:, None] * self.frequencies, 2 * len(self.frequencies)
        if self.style == "complex":
            return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * (1j * angles).exp()).flatten(-2)
        neighbours = self.style == "four pairs"
        a, b = (x[..., :width:2], x[..., 1:width:2]) if neighbours else x[..., :width].chunk(2, -1)
        parts = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
        turned = torch.stack(parts, -1).flatten(-2) if neighbours else torch.cat(parts, -1)
        return torch.cat((turned.to(x.dtype), x[..., width:]), -1)

    def forward(self, x):
        layers = self.query, self.key, self.value
        q, k, v = (layer(x).view(2, 10, -1, 64 // self.heads).transpose(1, 2) for layer in layers)
        q, k, v = self.turn(q), self.turn(k).repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


WIDE = {"x": 3 * torch.from_numpy(zoo.normal(2, 10, 64))}


def causes(report):
    return [culprit.cause and (culprit.cause.kind, culprit.cause.details) for culprit in report.culprits]


@pytest.mark.parametrize("counts", [(4, 2), (2, 8), (8, 4)])
@pytest.mark.parametrize("style", ["halves", "complex", "a fraction", "four pairs", "stretched"])
def test_another_number_of_heads_with_rotary_embeddings(style, counts):
    report = layerglass.diff(*(nn.Sequential(Rotating(count, style)) for count in counts), list(WIDE.values()))
    assert causes(report) == [("heads", {"golden": counts[0], "suspect": counts[1]})], str(report)
    assert report.proof.complete


@pytest.mark.parametrize("form", ["exported", "both exported", "bfloat16"])
def test_rotary_heads_in_another_form(form, tmp_path):
    models = [nn.Sequential(Rotating(count, "halves")) for count in (4, 2)]
    for side in (1, 0)[: {"exported": 1, "both exported": 2}.get(form, 0)]:
        models[side] = zoo.export(models[side], WIDE, tmp_path / f"{side}.onnx")
    report = layerglass.diff(*models, list(WIDE.values()), suspect_dtype=form if form == "bfloat16" else None)
    assert causes(report) == [("heads", {"golden": 4, "suspect": 2})], str(report)


@pytest.mark.parametrize("other", [{"style": "halves", "base": 500}, {"style": "complex"}])
def test_the_heads_are_not_the_whole_cause_if_the_rotation_differs_too(other):
    models = nn.Sequential(Rotating(4, "halves")), nn.Sequential(Rotating(2, **other))
    assert causes(layerglass.diff(*models, list(WIDE.values()))) == [None]


def test_shared_heads_that_are_tiled():
    fault = Fault("heads", "", grouped, lambda m, x: grouped(m, x, lambda part: part.repeat(1, 2, 1, 1)))
    (culprit,) = layerglass.diff(*fault.models()).culprits
    assert "tiled" in culprit.cause.text


def test_no_guess_hands_an_attention_kernel_shapes_that_would_kill_the_process():
    fault = Fault(None, "", grouped, lambda m, x: grouped(m, x, lambda part: part.roll(1, -1) * part.sigmoid()))
    report = layerglass.diff(*fault.models())
    assert report.verdict == "diverged"
    assert not any(culprit.cause for culprit in report.culprits)


@pytest.mark.parametrize("scale", [0.1, 8**-0.5 / 3, 0.02])
def test_a_scale_that_the_exporter_split_in_two_is_given_whole(scale, tmp_path):
    golden, suspect, inputs = attending("scale", "", {"fused": True}, {"fused": True, "scale": scale}).models()
    (culprit,) = layerglass.diff(zoo.export(golden, inputs, tmp_path / "golden.onnx"), suspect, inputs).culprits
    assert culprit.cause.details == pytest.approx({"golden": 8**-0.5, "suspect": scale}, rel=1e-4)


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("exported", [False, True])
def test_a_layer_that_reads_the_other_layers_mask_is_blamed_and_not_the_mask(layer, exported, tmp_path):
    golden, suspect = Windows(*(3 if index == layer else 99 for index in range(3))), Windows(99, 99, 99)
    suspect = zoo.export(suspect, PADDED, tmp_path / "suspect.onnx") if exported else suspect
    report = layerglass.diff(golden, suspect, PADDED)
    assert zoo.modules(report) == [f"blocks.{layer}.attention"]
    assert report.culprits[0].cause.details == {"mask": "no window", "golden": 3}
    assert report.proof.complete


def test_a_mask_that_is_wrong_for_all_its_readers_is_one_fault():
    (culprit,) = layerglass.diff(Windows(99, 3, 3), Windows(99, 4, 4), PADDED).culprits
    assert (culprit.module, culprit.operator) == ("", "lt")


def test_positions_that_start_again_after_a_cache():
    inputs = {"ids": torch.tensor([[3, 1, 7]]), "position_ids": torch.tensor([[9, 10, 11]])}
    (culprit,) = layerglass.diff(Positions(False), Positions(True), inputs).culprits
    assert culprit.cause.details == {"shift": -9}
    assert "cache" in culprit.explanation


def test_a_cache_that_takes_in_the_wrong_tensor_is_not_the_fault_of_the_layer_that_made_it():
    def caching(part):
        return lambda m, x: torch.cat((heads(x), heads((m.a(x), m.b(x))[part])), 2).flatten(1).view(2, 20, 32)

    (culprit,) = layerglass.diff(*Fault("wrong-input", "", caching(0), caching(1)).models()).culprits
    assert (culprit.module, culprit.operator, culprit.cause.kind) == ("1", "cat", "wrong-input")
