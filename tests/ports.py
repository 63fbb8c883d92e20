"""Small PyTorch models, for the tests that port them to other frameworks."""

import numpy as np
import torch
from torch import nn

WIDTH, HEADS, WORDS = 16, 2, 30


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.act(self.up(x)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.Sequential(Block(), Block())

    def forward(self, ids):
        return self.blocks(self.embed(ids)) @ self.embed.weight.T


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bn = nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6)
        self.mix, self.drop, self.head = nn.Conv2d(6, 8, 1), nn.Dropout(0.25), nn.Linear(8, 5)

    def forward(self, image):
        x = nn.functional.max_pool2d(torch.relu(self.bn(self.stem(image))), 2)
        return self.head(self.drop(nn.functional.silu(self.mix(x))).mean((2, 3)))


def _trained(model):
    """Returns the model, and its weights as arrays."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif "embed" in name:
                tensor.normal_(0, 0.1)
            elif tensor.ndim:
                tensor.add_(0.2 * torch.randn_like(tensor))
    return model.eval(), {name: tensor.numpy().copy() for name, tensor in model.state_dict().items() if tensor.ndim}


def decoder():
    torch.manual_seed(0)
    return *_trained(Decoder()), {"ids": np.random.default_rng(0).integers(WORDS, size=(3, 7))}


def cnn(size=16):
    torch.manual_seed(0)
    return *_trained(Cnn()), {"image": np.random.default_rng(0).standard_normal((4, 3, size, size), np.float32)}


def assert_blames(report, modules, kind, *words, argument=None):
    """The culprits are at these modules of the golden, and all have one cause."""
    assert [culprit.golden_module for culprit in report.culprits] == modules, f"{report}\n{report.culprits}"
    for culprit in report.culprits:
        assert culprit.cause and culprit.cause.kind == kind, str(report)
        assert all(word in culprit.explanation for word in words), str(report)
        assert culprit.cause.details.get("argument") == argument, str(report)
    assert report.proof.complete, str(report)


def assert_passes(report, verdict="match"):
    assert (report.verdict, report.coverage > 0.95) == (verdict, True), str(report)
