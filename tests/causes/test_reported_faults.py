import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from causes.planted import Fault
from causes.planted_reports import FAULTS, NOT_EXPORTED
from torch import nn

import layerglass


def check(report, kind, words):
    assert report.culprits, str(report)
    for culprit in report.culprits:
        assert (culprit.cause and culprit.cause.kind) == kind, str(report)
        assert re.search(words, culprit.explanation), str(report)
    assert report.proof.complete, str(report)


@pytest.mark.parametrize("name", [*FAULTS, *NOT_EXPORTED])
def test_in_a_port(name):
    fault = (FAULTS | NOT_EXPORTED)[name]
    check(layerglass.diff(*fault.models()), fault.kind, fault.words)


@pytest.mark.parametrize("name", FAULTS)
def test_in_an_export(name, tmp_path):
    golden, suspect, inputs = FAULTS[name].models()
    report = layerglass.diff(golden, zoo.export(suspect, inputs, tmp_path / "suspect.onnx"), inputs)
    check(report, FAULTS[name].kind, FAULTS[name].words)


def llama(**rope):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 50,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    rope = {"rope_type": "default", "rope_theta": 1e4, **rope}
    config = transformers.LlamaConfig(**sizes, rope_parameters=rope, initializer_range=0.1, use_cache=False)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("rope", "kind", "words"),
    [
        ({"rope_theta": 5e5}, "rotary-base", "base 10000 where the golden's is 500000"),
        ({"rope_type": "linear", "factor": 2.0}, "rotary-scaling", "golden has linear scaling by a factor of 2"),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 256,
            },
            "rotary-scaling",
            "golden has Llama 3 scaling by a factor of 8",
        ),
        (
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
            "rotary-scaling",
            "golden has YaRN scaling by a factor of 4",
        ),
    ],
)
def test_a_config_that_lost_its_rotary_settings(rope, kind, words, dtype):
    inputs = {"input_ids": torch.randint(50, (2, 40), generator=torch.Generator().manual_seed(0))}
    check(layerglass.diff(llama(**rope), llama(), inputs, suspect_dtype=dtype), kind, words)


class Counting(nn.Module):
    def __init__(self, net, count):
        super().__init__()
        self.net, self.count = net, count

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids, attention_mask=attention_mask, position_ids=self.count(attention_mask)).logits


def from_first_token(mask):
    return (mask.cumsum(-1) - 1).clamp(min=0)


def along_the_row(mask):
    return torch.arange(mask.shape[1])[None]


def by_document(mask):
    return torch.arange(mask.shape[1])[None] % 4


LEFT_PADDED = {"input_ids": torch.arange(20).view(2, 10), "attention_mask": torch.tensor([[1] * 10, [0] * 3 + [1] * 7])}


def gpt():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize(
    ("build", "module", "right", "wrong", "words"),
    [
        (gpt, "wpe", from_first_token, along_the_row, "positions count the padding"),
        (gpt, "wpe", along_the_row, from_first_token, "positions start at each sequence's first real token"),
        (llama, "rotary_emb", by_document, along_the_row, "positions run on through the whole row"),
        (llama, "", along_the_row, by_document, "positions start again with each packed sequence"),
    ],
)
def test_wrong_positions_are_blamed_where_they_are_made_or_looked_up(build, module, right, wrong, words):
    report = layerglass.diff(Counting(build(), right), Counting(build(), wrong), LEFT_PADDED)
    check(report, "positions", words)
    assert [culprit.module.rpartition(".")[2] for culprit in report.culprits] == [module]


class Padded(nn.Module):
    """Two layers of attention whose scores are all far below zero."""

    def __init__(self, masked):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.masked = nn.Embedding(20, 16), masked
        self.layers = nn.ModuleList(nn.Linear(16, 48) for _ in range(2))

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids)
        hidden = ~(torch.ones(10, 10, dtype=torch.bool).tril() & attention_mask.bool()[:, None])
        for layer in self.layers:
            q, k, v = layer(x).chunk(3, -1)
            x = x + self.masked(q @ k.mT - 40, hidden).softmax(-1) @ v
        return x


def filled(scores, hidden):
    return scores.masked_fill(hidden, torch.finfo(scores.dtype).min)


def added(scores, hidden):
    return scores + hidden * torch.tensor(torch.finfo(scores.dtype).min, dtype=scores.dtype)


@pytest.mark.parametrize(
    ("masked", "dtype", "words"),
    [
        (added, "float16", "masked entirely.*overflows float16"),
        (lambda scores, hidden: scores.masked_fill(hidden, -torch.inf), "bfloat16", "masked entirely.*-Inf.$"),
        (lambda scores, hidden: scores.masked_fill(hidden, -torch.inf), None, "masked entirely.*-Inf.$"),
    ],
)
def test_nan_that_spreads_from_padding_is_blamed_where_it_is_first_made(masked, dtype, words):
    report = layerglass.diff(Padded(filled), Padded(masked), LEFT_PADDED, suspect_dtype=dtype)
    assert report.verdict == "diverged"
    assert report.culprits[0].node == "_softmax"
    assert re.search(words, report.culprits[0].cause.text), str(report)


def test_nan_that_stays_at_padded_positions_is_no_fault():
    models = Padded(filled), Padded(added)
    for model in models:
        del model.layers[1]
    assert not layerglass.diff(*models, LEFT_PADDED, suspect_dtype="float16").culprits


@pytest.mark.parametrize("epsilon", [1e-4, 0.5])
@pytest.mark.parametrize("layer", [lambda m, x: m.a(x), lambda m, x: x], ids=["behind a layer", "at once"])
@pytest.mark.parametrize("exported", [False, True])
def test_two_faults_in_a_row_are_each_blamed_on_itself(epsilon, layer, exported, tmp_path):
    golden, suspect, inputs = Fault(
        None,
        "",
        lambda m, x: F.silu(layer(m, m.norm(x))),
        lambda m, x: F.relu(layer(m, m.norm(x))),
        edit=lambda m: setattr(m.norm, "eps", epsilon),
    ).models()
    suspect = zoo.export(suspect, inputs, tmp_path / "suspect.onnx") if exported else suspect
    report = layerglass.diff(golden, suspect, inputs)
    assert [culprit.cause and culprit.cause.kind for culprit in report.culprits] == ["epsilon", "activation"], str(
        report
    )


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(64, 64, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class FusedAndPacked(nn.Module):
    def __init__(self, source, zero):
        super().__init__()
        groups = torch.cat((source.gate.weight, source.up.weight)).detach().unflatten(1, (-1, 32))
        self.register_buffer("scales", groups.abs().amax(-1, keepdim=True) / 7.5)
        self.register_buffer("codes", (groups / self.scales + 8).round().clamp(0, 15).to(torch.uint8))
        self.zero, self.down = zero, copy.deepcopy(source.down)

    def forward(self, x):
        gate, up = F.linear(x, ((self.codes.int() - self.zero) * self.scales).flatten(1)).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def test_a_wrong_zero_point_of_a_fused_weight():
    torch.manual_seed(0)
    golden, inputs = Gated(), {"x": torch.randn(4, 12, 64) + 1}
    report = layerglass.diff(golden, FusedAndPacked(golden, 7), inputs)
    check(report, "weight-offset", "1 step of its grid above the golden's: its zero point is wrong")


class Overflowing(nn.Module):
    """`first` passes the range of float16 for the token 0, and `second` for all."""

    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.between = nn.Embedding(20, 32), between
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        with torch.no_grad():
            self.words.weight[0] *= 3000
            self.first.weight[3] = 5 * self.words.weight[0].sign()
            self.second.weight[5] = 3000

    def forward(self, input_ids, attention_mask):
        x = self.first(self.words(input_ids))
        return F.layer_norm(self.second(self.between(x, attention_mask[..., None].to(x.dtype)).abs()), [32])


def pooled(x, mask):
    x = F.layer_norm(x, [32])
    return 4 * x + (x * mask).mean(1, keepdim=True)


def clamped(x, mask):
    return 4 * F.layer_norm(x.clamp(-6e4, 6e4) if x.dtype == torch.float16 else x, [32])


@pytest.mark.parametrize(("between", "first_token"), [(pooled, 1), (clamped, 0)])
def test_the_first_overflow_is_not_skipped_at_padding_or_behind_a_clip(between, first_token):
    mask = LEFT_PADDED["attention_mask"]
    inputs = {"input_ids": LEFT_PADDED["input_ids"].clamp(min=first_token) * mask, "attention_mask": mask}
    report = layerglass.diff(Overflowing(between), Overflowing(between), inputs, suspect_dtype="float16")
    assert [culprit.module for culprit in report.culprits] == ["first", "second"], str(report)
    assert {culprit.cause and culprit.cause.kind for culprit in report.culprits} == {"overflow"}, str(report)
