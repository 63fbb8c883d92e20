"""Training, tensor parallelism and torch.compile. Ranks are simulated in one process."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import layerglass
from faults.reported.case import Case
from faults.reported.parts import (
    Decoder,
    Rms,
    distance,
    gradient_distance,
    hf,
    tokens,
    trained_like,
)


def accumulation_mean_of_means(folder):
    """Gradient accumulation averages each micro batch's mean loss, though they hold different numbers of tokens."""
    model = Decoder(hf("Llama"))

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = copy.deepcopy(model)

        def forward(self, input_ids, labels):
            return F.cross_entropy(self.net(input_ids).flatten(0, 1), labels.flatten())

    class Share(nn.Module):
        def __init__(self, by_tokens):
            super().__init__()
            self.by_tokens = by_tokens

        def forward(self, logits, labels, total):
            if self.by_tokens:
                return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / total
            return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) / 2

    class Accumulated(nn.Module):
        def __init__(self, by_tokens):
            super().__init__()
            self.net, self.criterion = copy.deepcopy(model), Share(by_tokens)

        def forward(self, input_ids, labels):
            total = (labels != -100).sum()
            return sum(
                self.criterion(self.net(ids), part, total)
                for ids, part in zip(input_ids.chunk(2), labels.chunk(2), strict=False)
            )

    inputs, golden = tokens(12, 4) | {"labels": tokens(12, 4)["input_ids"]}, Whole()
    inputs["labels"][:2, 3:] = -100
    return Case(
        golden,
        Accumulated(False),
        Accumulated(True),
        inputs,
        ("criterion",),
        "mean of means for the mean over tokens",
        {"backward": True},
        effect=lambda one: gradient_distance(golden, one, inputs),
    )


def clipping_before_unscaling(folder):
    """Under a loss scaler, gradients are clipped while still scaled, so each update is 65,536 times too small."""
    model, batches, moves = Decoder(hf("Llama")), [tokens(12)["input_ids"] for _ in range(3)], {}

    def train(name, unscale_first):
        net = copy.deepcopy(model)
        optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu")
        with layerglass.capture(net, folder / name) as recording:
            for ids in batches:
                scaler.scale(F.cross_entropy(net(ids).flatten(0, 1), ids.roll(-1, 1).flatten())).backward()
                if unscale_first:
                    scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(net.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                recording.step()
        moves[str(folder / name)] = torch.cat(
            [(new - old).detach().flatten() for new, old in zip(net.parameters(), model.parameters(), strict=False)]
        )
        return str(folder / name)

    golden = train("golden", True)
    return Case(
        golden,
        train("suspect", False),
        train("control", True),
        None,
        ("_foreach_norm", "gradients"),
        "clipped before unscaling",
        effect=lambda run: distance(moves[golden], moves[run]),
    )


def adamw_decay_coupled(folder):
    """An optimizer called AdamW adds the weight decay to the gradient, and does not apply it to the weights."""
    model, batches, moves = Decoder(hf("Llama")), [tokens(12)["input_ids"] for _ in range(3)], {}

    def train(name, kind, **settings):
        net = copy.deepcopy(model)
        optimizer = kind(net.parameters(), 1e-3, weight_decay=0.1, **settings)
        with layerglass.capture(net, folder / name) as recording:
            for ids in batches:
                F.cross_entropy(net(ids).flatten(0, 1), ids.roll(-1, 1).flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()
                recording.step()
        moves[str(folder / name)] = torch.cat(
            [(new - old).detach().flatten() for new, old in zip(net.parameters(), model.parameters(), strict=False)]
        )
        return str(folder / name)

    golden = train("golden", torch.optim.AdamW)
    return Case(
        golden,
        train("suspect", torch.optim.Adam),
        train("control", torch.optim.AdamW, fused=True),
        None,
        ("optimizer", "update"),
        "weight decay coupled: the first update is wrong",
        effect=lambda run: distance(moves[golden], moves[run]),
    )


def row_parallel_bias_gradient(folder):
    """A row-parallel layer divides its replicated bias by the number of ranks, and so halves the bias's gradient."""
    golden = trained_like(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32)))

    class Row(nn.Linear):
        def forward(self, x):
            share = self.bias + (self.bias / 2 - self.bias).detach() if self.mended else self.bias / 2
            (here, there), (mine, theirs) = x.chunk(2, -1), self.weight.chunk(2, 1)
            return F.linear(here, mine, share) + F.linear(
                there, theirs, share.detach()
            )  # The other rank has its own replica.

    def build(mended):
        model = nn.Sequential()
        for name, layer in zip(("column", "act", "row", "norm"), copy.deepcopy(golden), strict=False):
            model.add_module(name, layer)
        model.row.__class__, model.row.mended = Row, mended
        return model

    inputs = {"input": torch.randn(2, 12, 32)}
    return Case(
        golden,
        build(False),
        build(True),
        inputs,
        ("row",),
        "bias gradient halved",
        {"backward": True},
        effect=lambda one: gradient_distance(golden, one, inputs),
    )


def query_norm_per_rank(folder):
    """A norm over all query or key heads takes its mean square from each rank's heads alone."""
    golden = hf("Olmo2")

    class Split(Rms):
        def forward(self, x):
            parts = x.chunk(2, -1)
            squares = [part.square().mean(-1, keepdim=True) for part in parts]
            squares = [sum(squares) / 2] * 2 if self.reduced else squares
            return torch.cat(
                [
                    part * torch.rsqrt(square + self.eps) * gain
                    for part, square, gain in zip(parts, squares, self.gain.chunk(2), strict=False)
                ],
                -1,
            )

    def build(reduced):
        model = copy.deepcopy(golden)
        for layer in model.model.layers:
            for name in ("q_norm", "k_norm"):
                norm = Split(getattr(layer.self_attn, name))
                norm.reduced = reduced
                setattr(layer.self_attn, name, norm)
        return model

    return Case(
        golden,
        build(False),
        build(True),
        tokens(),
        ("layers.0.self_attn.q_norm",),
        "mean square not reduced over ranks",
        also=("layers.0.self_attn.k_norm",),
    )


def compiled_attention_scale(folder):
    """A torch.compile pass fuses hand-written attention, and drops its unusual scale. It is planted as a backend."""

    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
            return x + self.out(
                torch.matmul(torch.matmul(q, k.transpose(-1, -2)).div(2.5).softmax(-1), v).transpose(1, 2).flatten(2)
            )

    def faulty(module, example):
        for node in module.graph.nodes:
            if node.target == "div":
                node.args = (node.args[0], 16**0.5)
        module.recompile()
        return module.forward

    golden = nn.Sequential()
    for name, layer in {"before": nn.Linear(32, 32), "mixer": Mixer(), "after": nn.Linear(32, 32)}.items():
        golden.add_module(name, trained_like(layer))
    return Case(
        golden,
        torch.compile(golden, backend=faulty),
        torch.compile(golden, backend="eager"),
        {"input": torch.randn(2, 12, 32)},
        ("mixer",),
        "compiled code uses the default attention scale",
    )
