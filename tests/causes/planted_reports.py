"""The kinds of fault that public bug reports are full of: caps, routers, rotary scaling, fused layers and masks."""

import math

import torch
import torch.nn.functional as F
from causes.planted import CAUSAL, Fault, attending, attention, heads, plain, resize, rms

PLACES = torch.arange(10)
BACK = PLACES[:, None] - PLACES
DOCUMENTS = torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 2, 2])


def capped(m, x, cap):
    q, k, v = map(heads, m.qkv(x).chunk(3, -1))
    scores = q @ k.transpose(-1, -2) * 0.5
    scores = cap * torch.tanh(scores / cap) if cap else scores
    return (scores.softmax(-1) @ v).transpose(1, 2).reshape(x.shape)


def capping(words, right, wrong):
    return Fault("soft-cap", words, lambda m, x: capped(m, x, right), lambda m, x: capped(m, x, wrong))


def routed(m, x, renormalize=True, score=lambda x: x.softmax(-1), late_softmax=False):
    logits = m.a(x)[..., :8]
    shares, chosen = (logits if late_softmax else score(logits)).topk(3, -1)
    shares = shares.softmax(-1) if late_softmax else shares / shares.sum(-1, keepdim=True) if renormalize else shares
    return (m.table(chosen) * shares[..., None]).sum(-2) * m.b(x)


def routing(kind, words, right, wrong):
    return Fault(kind, words, lambda m, x: routed(m, x, **right), lambda m, x: routed(m, x, **wrong))


def frequencies(base=1e4, linear=1, llama=1, yarn=1):
    plain = base ** -(torch.arange(16) / 16)
    kept = ((2048 * plain / (2 * math.pi) - 1) / 3).clamp(0, 1)
    ramp = ((torch.arange(16) - 4) / 7).clamp(0, 1)
    return plain / linear * (kept + (1 - kept) / llama) * (1 - ramp + ramp / yarn)


def turned(m, x, magnitude=1.0, halves=False, **rule):
    angles = torch.outer(PLACES.float(), frequencies(**rule))
    cos, sin = angles.cos() * magnitude, angles.sin() * magnitude
    low, high = (y := m.a(x)).chunk(2, -1)
    if halves:
        return m.b(torch.cat((low * cos - high * sin, high * cos + low * sin), -1))
    return m.b(y * cos.repeat(1, 2) + torch.cat((-high, low), -1) * sin.repeat(1, 2))


def turning(kind, words, right, wrong):
    return Fault(kind, words, lambda m, x: turned(m, x, **right), lambda m, x: turned(m, x, **wrong))


def attend(q, k, v):
    return F.scaled_dot_product_attention(heads(q), heads(k), heads(v)).transpose(1, 2).flatten(2)


def three_layers(m, x):
    return attend(m.a(x), m.b(x), m.c(x))


def by_head(m, x):
    return attend(*m.qkv(x).unflatten(-1, (4, 24)).chunk(3, -1))


def stack(*order):
    def edit(m):
        for name in ("weight", "bias"):
            getattr(m.qkv, name).copy_(torch.cat([getattr(getattr(m, layer), name) for layer in order]))

    return edit


def cut(m):
    for name in ("weight", "bias"):
        for layer, part in zip("abc", getattr(m.qkv, name).chunk(3), strict=True):
            getattr(getattr(m, layer), name).copy_(part)


def pooling(words, right, wrong):
    return plain("pooling", words, right, wrong, True)


YARN = {"yarn": 4, "magnitude": 0.1 * math.log(4) + 1}
FAULTS = {
    "no-cap": capping("no soft cap on the attention scores, where the golden has 30 ", 30, None),
    "extra-cap": capping("a soft cap of 20 on the attention scores", None, 20),
    "other-cap": capping("is 10 where the golden's is 30", 30, 10),
    "no-cap-on-logits": plain("soft-cap", "no soft cap on this result", lambda x: 15 * torch.tanh(x / 15), lambda x: x),
    "small-tanh-left-out": plain("activation", "no activation", lambda x: torch.tanh(x / 12), lambda x: x / 12),
    "raw-shares": routing("router", "does not scale the top 3 weights", {}, {"renormalize": False}),
    "scaled-shares": routing("router", "scales the top 3 weights", {"renormalize": False}, {}),
    "sigmoid-scores": routing("activation", "is sigmoid where the golden uses softmax", {}, {"score": torch.sigmoid}),
    "base": turning("rotary-base", "base 500000 where the golden's is 10000", {}, {"base": 5e5}),
    "base-in-halves": turning("rotary-base", "base 1e6 where", {}, {"base": 1e6, "halves": True}),
    "linear": turning(
        "rotary-scaling", "no scaling where the golden has linear scaling by a factor of 4", {"linear": 4}, {}
    ),
    "llama-3": turning("rotary-scaling", "has Llama 3 scaling by a factor of 32 where", {}, {"llama": 32}),
    "llama-3-factor": turning(
        "rotary-scaling",
        "factor of 8 where the golden has Llama 3 scaling by a factor of 32",
        {"llama": 32},
        {"llama": 8, "halves": True},
    ),
    "yarn": turning("rotary-scaling", "golden has YaRN scaling by a factor of 4", YARN, {"halves": True}),
    "yarn-magnitude": turning(
        "rotary-scaling", "scaled by 1 where the golden's are scaled by 1.139", YARN, {"yarn": 4}
    ),
    "qkv-read-by-head": Fault(
        "fused-order", "read head by head, in 4 groups", three_layers, by_head, edit=stack(*"abc")
    ),
    "kvq": Fault("fused-order", "read in another order", three_layers, attention, edit=stack(*"bca")),
    "qkv-cut-in-thirds": Fault("fused-order", "the golden reads it head by head", by_head, three_layers, edit=cut),
    "window": attending(
        "mask", "is 5 wide where the golden's is 4", {"mask": CAUSAL & (BACK < 4)}, {"mask": CAUSAL & (BACK < 5)}
    ),
    "no-window": attending("mask", "the golden's has a window of 4", {"mask": CAUSAL & (BACK < 4)}, {"mask": CAUSAL}),
    "documents": attending(
        "mask", "boundaries between packed", {"mask": CAUSAL & (DOCUMENTS[:, None] == DOCUMENTS)}, {"mask": CAUSAL}
    ),
    "norm-in-parts": plain("normalization", "each of 4 parts", rms, lambda x: rms(x.unflatten(-1, (4, 8))).flatten(-2)),
    "overhang": pooling(
        "by the whole kernel though they overhang",
        lambda x: F.avg_pool2d(x, 5, 3, ceil_mode=True),
        lambda x: F.avg_pool2d(F.pad(x, (0, 2, 0, 2)), 5, 3),
    ),
    "one-pixel": plain(
        "resize",
        "align_corners|nearest, rounding down or linear",
        resize("bilinear", 1),
        resize("bilinear", 1, align_corners=True),
        True,
    ),
    "resized-size": plain(
        "resize",
        "by 2 to .24, 24.",
        lambda x: resize("bilinear")(x).amax((2, 3), True),
        lambda x: resize("bilinear", 24)(x).amax((2, 3), True),
        True,
    ),
    "channels-last": plain(
        "layout", "stored channels-last", lambda x: x, lambda x: x.permute(0, 2, 3, 1).reshape(x.shape), True
    ),
    "instance-statistics": Fault(
        "statistics",
        "each input's own statistics",
        lambda m, x: m.bn(x.relu()),
        lambda m, x: F.instance_norm(x.relu(), weight=m.bn.weight, bias=m.bn.bias),
        images=True,
    ),
}
NOT_EXPORTED = {
    "divisor-override": pooling(
        "every window by 5", lambda x: F.avg_pool2d(x, 2), lambda x: F.avg_pool2d(x, 2, divisor_override=5)
    ),
}
