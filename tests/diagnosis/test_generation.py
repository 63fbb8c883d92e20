"""`generate`, and the few steps of decoding that a plain diff and a sweep add."""

import copy
import json
import subprocess
import sys

import language_models as lm
import numpy as np
import pytest
import torch
import transformers
import zoo
from language_models import PROMPT

import layerglass
from layerglass.diagnosis.generation import cache_check, tracing

ATTENTION = "model.layers.1.self_attn"


@pytest.fixture(scope="module")
def llama():
    return lm.causal()


def places(report):
    return [(culprit.module, culprit.decoding_step) for culprit in report.culprits]


def test_the_figures_are_those_of_both_models_on_the_goldens_tokens(llama):
    suspect = copy.deepcopy(llama)
    suspect.model.norm.weight.data[:6] *= -1
    tokens, logits = lm.greedy(llama, 10)
    with torch.no_grad():
        theirs = suspect(torch.tensor([[*PROMPT["input_ids"][0], *tokens[:-1]]])).logits[0, -10:]
    each = (logits.softmax(-1) * (logits.log_softmax(-1) - theirs.log_softmax(-1))).sum(-1)
    same = (theirs.argmax(-1) == torch.tensor(tokens)).tolist()
    report = layerglass.diff(llama, suspect, PROMPT, generate=10)
    found = report.generation
    assert (found.first_different_token, found.top1) == (same.index(False), pytest.approx(np.mean(same)))
    assert [token.kl for token in found.tokens] == pytest.approx(each.tolist(), rel=1e-3)
    assert found.kl == report.outputs[-1].kl == pytest.approx(each.mean().item(), rel=1e-3)
    assert list(map(int, found.texts.golden)) == tokens
    assert list(map(int, found.texts.suspect)) == lm.greedy(suspect, 10)[0]
    assert (places(report), found.parting.reason) == ([("model.norm", 0)], "fault")


@pytest.mark.parametrize(
    ("family", "settings"),
    [("Llama", {}), ("GPT2", {}), ("Gemma2", {"sliding_window": 10}), ("Mixtral", {}), ("Mamba", {"state_size": 4})],
)
def test_a_model_agrees_with_itself_and_comes_back_unchanged(family, settings):
    model = lm.causal(family, **settings)
    before = copy.deepcopy(model.state_dict())
    report = layerglass.diff(model, model, PROMPT, generate=6)
    assert (report.verdict, report.generation.first_different_token, report.notes) == ("match", None, [])
    assert list(map(int, report.generation.texts.golden)) == lm.greedy(model, 6)[0]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fault_that_every_later_step_repeats_is_one_culprit_at_its_first_step(llama, dtype):
    report = layerglass.diff(llama, lm.with_cache_edit(llama, lm.forgets_beyond(10)).to(dtype), PROMPT, generate=8)
    assert (places(report), report.proof.complete) == ([(ATTENTION, 4)], True)
    assert "at decoding step 4" in str(report)


def test_keys_and_values_that_change_places_are_one_culprit(llama):
    def swap(part):
        part.keys, part.values = part.values, part.keys

    assert places(layerglass.diff(llama, lm.with_cache_edit(llama, swap), PROMPT, generate=4)) == [(ATTENTION, 1)]


def test_a_wrong_position_is_found_where_it_is_made(llama):
    suspect = copy.deepcopy(llama)

    class Ahead(type(llama.model.rotary_emb)):
        def forward(self, x, position_ids):
            return super().forward(x, position_ids + 2 if x.shape[1] == 1 else position_ids)

    suspect.model.rotary_emb.__class__ = Ahead
    report = layerglass.diff(llama, suspect, PROMPT, generate=4)
    assert (places(report), report.culprits[0].cause.details) == ([("model.rotary_emb", 1)], {"shift": 2})


def test_of_a_large_model_only_the_steps_that_show_the_fault_are_traced(llama, monkeypatch):
    monkeypatch.setattr(tracing, "_WEIGHTS_TO_TRACE", 1)

    def traced(suspect):
        report = layerglass.diff(llama, suspect, PROMPT, generate=30)
        return places(report), [index for index, token in enumerate(report.generation.tokens) if token.call]

    def after_three_steps(part):
        part.steps = getattr(part, "steps", 0) + 1
        if part.steps >= 3 and part.values.shape[2] > 25:
            part.values = part.values * 1.5

    assert traced(llama) == ([], [1])
    assert traced(lm.with_cache_edit(llama, lm.forgets_beyond(25))) == ([(ATTENTION, 19)], [19])
    assert traced(lm.with_cache_edit(llama, after_three_steps)) == ([(ATTENTION, 19)], [16, 17, 18, 19])


def test_a_fault_that_hides_in_the_rounding_of_the_outputs_is_found(llama):
    def slightly(part):
        part.values = (part.values.float() * 1.01).to(part.values.dtype)

    suspect = lm.with_cache_edit(llama, slightly).to(torch.bfloat16)
    assert zoo.modules(layerglass.diff(llama, suspect, PROMPT)) == [ATTENTION]
    assert layerglass.diff(llama, llama, PROMPT, suspect_dtype="bfloat16").verdict == "noise"


def test_a_tie_that_rounding_tips_is_no_fault(llama):
    golden = copy.deepcopy(llama)
    rows, first = golden.lm_head.weight.data, lm.greedy(golden, 1)[0][0]
    rows[63], rows[0] = rows[first] * 1.5, rows[first] * (1.5 - 1e-5)
    report = layerglass.diff(golden, golden, PROMPT, generate=3, suspect_dtype="bfloat16")
    found = report.generation
    assert (report.verdict, found.first_different_token, found.parting.reason) == ("noise", 0, "near_tie")
    assert "Both are likely tokens" in " ".join(str(report).split())


def test_the_limits_apply_to_the_decoded_tokens(llama):
    def verdict(**limits):
        return layerglass.diff(llama, llama, PROMPT, generate=3, suspect_dtype="float16", **limits).verdict

    assert (verdict(max_kl=1e-9), verdict(max_kl=0.01)) == ("degraded", "noise")


def test_a_suspect_that_stops_while_decoding_is_at_fault(llama):
    def overflow(part):
        if part.keys.shape[2] > 10:
            raise IndexError("the cache is full")

    for count in (8, None):
        report = layerglass.diff(llama, lm.with_cache_edit(llama, overflow), PROMPT, generate=count)
        assert (places(report), "the cache is full" in report.culprits[0].explanation) == ([(ATTENTION, 4)], True)


def test_a_plain_diff_decodes_a_few_steps_and_a_sweep_fills_the_cache():
    golden = lm.causal("GPT2", max_position_embeddings=60)
    early, late = copy.deepcopy(golden), copy.deepcopy(golden)
    for model, first in ((early, 11), (late, 50)):

        def shifted(module, inputs, first=first):
            return (inputs[0] - 1,) if inputs[0].numel() == 1 and inputs[0].item() >= first else None

        model.transformer.wpe.register_forward_pre_hook(shifted)
    report = layerglass.diff(golden, early, PROMPT)
    assert (places(report), report.generation) == ([("transformer.wpe", 4)], None)
    assert report.headline.startswith("While decoding")
    assert layerglass.diff(golden, early, PROMPT, generate=1).verdict == "diverged"
    assert layerglass.diff(golden, early, PROMPT, ignore=["transformer.wpe", "*.0.key"]).verdict == "match"
    assert layerglass.diff(golden, late, PROMPT).verdict == "match"
    report = layerglass.diff(golden, late, PROMPT, sweep=True)
    assert (zoo.modules(report), report.sweep["diagnosed"]) == (["transformer.wpe"], "decoding to 51 tokens")
    assert "decoding to 51 tokens" in str(report)


def test_a_very_large_suspect_is_first_checked_against_its_own_single_pass(llama, monkeypatch):
    monkeypatch.setattr(cache_check, "VERY_LARGE_MODEL", 0)
    assert "its own single pass" in layerglass.diff(llama, llama, PROMPT).notes[0]
    assert places(layerglass.diff(llama, lm.with_cache_edit(llama, lm.forgets_beyond(0)), PROMPT)) == [(ATTENTION, 1)]


def test_each_row_is_a_prompt_without_its_padding_and_the_faulty_one_is_shown(llama):
    ids = np.array([[0, 0, 0, 0, 0, 4, 8, 15], PROMPT["input_ids"][0]])
    inputs = {"input_ids": ids, "attention_mask": ids != 0}
    found = layerglass.diff(llama, lm.with_cache_edit(llama, lm.forgets_beyond(9)), inputs, generate=5).generation
    assert (found.prompt, [prompt.kl > 1e-6 for prompt in found.prompts]) == (1, [False, True])
    assert found.kl == pytest.approx(found.prompts[1].kl / 2)
    assert layerglass.diff(llama, llama, inputs, generate=2).generation.texts.prompt == "4 8 15"


def test_a_port_may_return_its_cache_or_keep_it_inside():
    assert layerglass.diff(lm.Port(), lm.Port(), (torch.tensor(PROMPT["input_ids"]),)).verdict == "match"
    assert places(layerglass.diff(lm.Port(), lm.Port(shift=1), PROMPT)) == [("", 1)]
    stateful = lm.Stateful()
    assert layerglass.diff(lm.Port(), stateful, PROMPT, generate=5).verdict == "match"
    assert not stateful.kept.any()
    report = layerglass.diff(lm.Port(), lm.Stateful(shift=10), PROMPT, generate=6)
    assert (report.verdict, {culprit.decoding_step for culprit in report.culprits}) == ("diverged", {4})


def test_a_port_may_fill_a_cache_that_it_is_lent(llama):
    class Lent(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.net = model

        def forward(self, input_ids, past_key_values=None):
            return self.net(input_ids, past_key_values=past_key_values).logits

    report = layerglass.diff(llama, Lent(lm.with_cache_edit(llama, lm.forgets_beyond(0))), PROMPT)
    assert places(report) == [(f"net.{ATTENTION}", 1)]


def test_a_cache_that_cannot_be_fed_is_listed_as_not_compared():
    class Odd(lm.Port):
        def forward(self, input_ids, cache=None):
            return super().forward(input_ids, cache and cache["own"])

    report = layerglass.diff(lm.Port(), Odd(), PROMPT)
    assert (report.verdict, report.not_compared[-1].startswith("decoding with the cache")) == ("match", True)
    report = layerglass.diff(lm.Port(), Odd(), PROMPT, generate=3)
    assert (report.verdict, "cache was not used" in report.notes[0]) == ("match", True)


def test_either_side_may_have_no_cache_or_give_only_the_last_logits(llama):
    def one_pass(rows):
        module = zoo.Apply(lambda ids: llama(ids, use_cache=False).logits[:, rows])
        module.net = llama
        return module

    for golden, suspect in ((llama, one_pass(slice(None))), (llama, one_pass(-1)), (one_pass(slice(None)), llama)):
        report = layerglass.diff(golden, suspect, PROMPT, generate=4)
        assert (report.verdict, list(map(int, report.generation.texts.suspect))) == ("match", lm.greedy(llama, 4)[0])
    report = layerglass.diff(one_pass(slice(None)), lm.with_cache_edit(llama, lm.forgets_beyond(9)), PROMPT)
    assert places(report) == [(ATTENTION, 3)]


def test_a_model_with_an_encoder_starts_from_its_first_token():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 3}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=64, **sizes)).eval()
    model.lm_head.weight = torch.nn.Parameter(torch.randn(64, 16))
    own = model.generate(torch.tensor(PROMPT["input_ids"]), max_new_tokens=5, eos_token_id=None)[0, 1:].tolist()
    assert list(map(int, layerglass.diff(model, model, PROMPT, generate=5).generation.texts.golden)) == own


def test_decoding_ends_where_the_positions_do():
    model = lm.causal("GPT2", max_position_embeddings=10)
    report = layerglass.diff(model, model, PROMPT, generate=20)
    assert (len(report.generation.tokens), "takes at most 10 tokens" in report.notes[0]) == (3, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"generate": 0}, "cannot generate 0 tokens"),
        ({"generate": 2.5}, "cannot generate 2.5 tokens"),
        ({"generate": 10**9}, "the limit is 65,536"),
        ({"generate": 2, "backward": True}, "no backward pass"),
        ({"generate": 2, "texts": "w1"}, "both inputs and texts"),
    ],
)
def test_bad_options_are_refused(llama, options, words):
    with pytest.raises(layerglass.LayerglassError, match=words):
        layerglass.diff(llama, llama, PROMPT, **options)


def test_a_model_that_is_no_language_model_is_refused(llama):
    model, inputs = zoo.build("mlp")
    with pytest.raises(layerglass.LayerglassError, match="no prompt among the inputs"):
        layerglass.diff(model, model, inputs, generate=2)
    with pytest.raises(layerglass.LayerglassError, match="returns no logits"):
        layerglass.diff(llama.model, llama.model, PROMPT, generate=2)


@pytest.mark.slow
def test_a_fault_of_decoding_gets_a_reproducer(llama, tmp_path):
    def larger(part):
        part.values = part.values * 1.2

    report = layerglass.diff(llama, lm.with_cache_edit(llama, larger), PROMPT, generate=3, repro=tmp_path / "bug")
    assert subprocess.run([sys.executable, report.culprits[0].repro], capture_output=True).returncode == 1


def test_a_report_with_texts_opens_again(llama, tmp_path):
    report = layerglass.diff(llama, lm.with_cache_edit(llama, lm.forgets_beyond(0)), PROMPT, generate=6)
    report.save(tmp_path / "report.json", with_texts=True)
    assert layerglass.Report.load(tmp_path / "report.json").generation == report.generation
    assert json.loads(json.dumps(report.to_dict()))["generation"].keys() >= {"first_different_token", "kl", "top1"}
