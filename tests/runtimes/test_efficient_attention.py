"""CUDA's memory-efficient attention, with a stand-in kernel for the CPU that has the same needs and padding."""

import math
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn

import layerglass
from layerglass.training.pytorch.nan_tracer import NanTracer

NAME, TOKENS = "_scaled_dot_product_efficient_attention", 7


def scores_of(query, key, mask):
    if any(stride % 8 for stride in mask.stride()[:-1]):
        raise RuntimeError("attn_bias is not correctly aligned")
    return query @ key.mT / math.sqrt(query.shape[-1]) + mask


def forward(query, key, value, mask, *_, **__):
    scores = scores_of(query, key, mask)
    logsumexp = F.pad(scores.logsumexp(-1).float(), (0, -query.shape[-2] % 32), value=math.inf)
    seed, offset = (torch.tensor(next(_LEFTOVERS)) for _ in range(2))
    return scores.softmax(-1) @ value, logsumexp, seed, offset


_LEFTOVERS = iter(range(1, 10**9, 977))


def backward(gradient, query, key, value, mask, out, logsumexp, *_, **__):
    if not logsumexp[..., query.shape[-2] :].isposinf().all():
        raise RuntimeError("the real kernel would add rows that do not exist")
    weights = (scores_of(query, key, mask) - logsumexp[..., : query.shape[-2], None]).exp().to(query.dtype)
    of_scores = weights * (gradient @ value.mT - (gradient * out).sum(-1, keepdim=True))
    scale = query.shape[-1] ** -0.5
    return of_scores @ key * scale, of_scores.mT @ query * scale, weights.mT @ gradient, of_scores


@pytest.fixture(scope="module", autouse=True)
def kernels():
    library = torch.library.Library("aten", "IMPL")
    library.impl(NAME, forward, "CPU")
    library.impl(f"{NAME}_backward", backward, "CPU")
    yield
    del library


class Attention(nn.Module):
    def __init__(self, efficient=True, slope=0.3):
        super().__init__()
        self.efficient, self.slope = efficient, slope

    def forward(self, x):
        heads = x.view(2, TOKENS, 2, 16).transpose(1, 2)
        mask = (-self.slope * (torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)).abs()).to(x.dtype)
        if self.efficient:  # The mask is padded and cut again, as `scaled_dot_product_attention` does on CUDA.
            mask = F.pad(mask, (0, -TOKENS % 8))[:, :TOKENS].expand(2, 2, -1, -1)
            mixed = getattr(torch.ops.aten, NAME)(heads, heads, heads, mask, True)[0]
        else:
            mixed = (heads @ heads.mT / 4 + mask).softmax(-1) @ heads
        return mixed.transpose(1, 2).reshape(x.shape)


def network(**settings):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), Attention(**settings), nn.Linear(32, 32))


X = (torch.randn(2, TOKENS, 32, generator=torch.Generator().manual_seed(1)),)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("efficient", [False, True])
def test_healthy_attention_is_cleared(efficient, backward):
    report = layerglass.diff(network(efficient=efficient), network(), X, backward=backward)
    assert report.verdict == "match", str(report)
    report = layerglass.diff(network(efficient=efficient), network().bfloat16(), X, backward=backward)
    assert report.verdict == "noise", str(report)


@pytest.mark.parametrize("backward", [False, True])
def test_a_fault_before_it_is_proven_through_it(backward):
    suspect = network()
    suspect[0].weight.data *= 1.1
    report = layerglass.diff(network(), suspect, X, backward=backward)
    assert zoo.modules(report) == ["0"]
    assert report.proof.complete


def test_a_wrong_mask_is_found_and_its_reproducer_runs(tmp_path):
    report = layerglass.diff(network(), network(slope=0.5), X, repro=tmp_path / "repro")
    assert zoo.modules(report) == ["1"]
    (script,) = (tmp_path / "repro").rglob("*.py")
    functions = runpy.run_path(str(script))
    assert abs(functions["run_golden"]() - functions["run_suspect"]()).max() > 0.01


def test_its_padding_is_no_overflow_in_a_capture(tmp_path):
    model = network()
    with layerglass.capture(model, tmp_path / "capture", "op"):
        model(*X).sum().backward()
    lines = "".join(path.read_text() for path in tmp_path.rglob("*.jsonl"))
    assert f"{NAME}_backward" in lines
    assert not re.search(r'"-?inf', lines, re.IGNORECASE)
    assert layerglass.diff(tmp_path / "capture", tmp_path / "capture").verdict == "match"


def test_its_padding_is_not_the_origin_of_a_nan():
    model = network()
    tracer = NanTracer(model, "", {})
    with tracer.following(model), tracer:
        loss = (model(*X) * 0).sqrt().sum()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
    assert tracer.origin_of(gradients).operator == "div"
