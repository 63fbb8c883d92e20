"""One side computes in pieces what the other computes at once."""

import copy

import pytest
import torch
from models_in_pieces import (
    Growing,
    Paged,
    Ring,
    Rotary,
    Shards,
    decoder,
    decoding,
    sharded,
    stateful,
    tokens,
    with_adjacent_pairs,
)
from torch import nn

import layerglass

CACHES = {"growing": Growing(), "ring": Ring(6), "padded": Ring(256), "paged": Paged()}
LOSING = {"small ring": Ring(5), "page used twice": Paged((5, 1, 1, 3))}


def in_micro_batches(golden):
    model = copy.deepcopy(golden)
    model.samples = 2
    return model


FORMS = {
    "decoding": lambda golden: decoding(golden, Growing()),
    "micro-batches": in_micro_batches,
    "shards": sharded,
    "decoding in shards": lambda golden: decoding(sharded(golden, 4), Ring(32)),
    "adjacent pairs": with_adjacent_pairs,
}


def only_culprit(report):
    assert report.verdict == "diverged"
    assert len(report.culprits) == 1, report
    assert report.proof.complete
    return report.culprits[0]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("cache", CACHES)
def test_decoding_with_any_cache_matches_one_pass_and_a_fault_in_attention_is_not_the_caches(cache, fused):
    golden = decoder(window=6, fused=fused)
    suspect = decoding(golden, CACHES[cache])
    report = layerglass.diff(golden, suspect, tokens())
    assert report.verdict == "match"
    assert any("in up to 8 calls" in note for note in report.notes)
    suspect.blocks[1].attn.core.scale = 0.3
    culprit = only_culprit(layerglass.diff(golden, suspect, tokens()))
    assert (culprit.module, culprit.cause.kind) == ("blocks.1.attn.core", "scale")


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("cache", "calls"), [("small ring", "1 to 7"), ("page used twice", "4 to 7")])
def test_a_cache_that_loses_an_entry_is_named_with_the_calls_that_miss_it(cache, calls, fused):
    golden = decoder(window=6, fused=fused)
    suspect = decoding(golden, Ring(6))
    suspect.blocks[1].attn.cache = copy.deepcopy(LOSING[cache])
    culprit = only_culprit(layerglass.diff(golden, suspect, tokens()))
    assert (culprit.module, culprit.cause.kind) == ("blocks.1.attn.cache", "cache-entry-lost")
    assert f"only calls {calls} differ" in culprit.explanation
    assert culprit.region == [culprit.node]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("cache", LOSING)
def test_it_is_named_too_when_both_sides_decode_with_different_caches(cache, fused):
    golden = stateful(decoder(window=6, fused=fused), Growing())
    suspect = stateful(golden, Ring(256))
    assert layerglass.diff(golden, suspect, tokens(5), generate=7).verdict == "match"
    suspect.blocks[1].attn.cache = copy.deepcopy(LOSING[cache])
    report = layerglass.diff(golden, suspect, tokens(5), generate=7)
    assert [(one.module, one.cause.kind) for one in report.culprits] == [("blocks.1.attn.cache", "cache-entry-lost")]


def test_a_cache_is_followed_through_many_calls():
    golden = decoder()
    suspect = decoding(golden, Ring(128))
    suspect.blocks[1].mlp.act = nn.ReLU()
    assert only_culprit(layerglass.diff(golden, suspect, tokens(110))).module == "blocks.1.mlp.act"


def test_positions_that_are_wrong_only_while_decoding_are_named():
    class Ahead(Rotary):
        def forward(self, x, positions):
            return super().forward(x, positions + 1 if len(positions) == 1 else positions)

    golden = decoder()
    suspect = decoding(golden, Growing())
    suspect.blocks[1].attn.rotary = Ahead()
    culprit = only_culprit(layerglass.diff(golden, suspect, tokens()))
    assert culprit.module == "blocks.1.attn.rotary"
    assert "only calls 1 to 7 differ" in culprit.explanation


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_passes_and_a_fault_in_it_gets_its_cause(form, dtype):
    golden = decoder()
    suspect = FORMS[form](golden).to(dtype)
    assert layerglass.diff(golden, suspect, tokens(9, 4)).verdict == ("match" if dtype == torch.float32 else "noise")
    suspect.blocks[1].attn.rotary.base = 1000.0
    suspect.blocks[0].norm2.eps = 0.1
    report = layerglass.diff(golden, suspect, tokens(9, 4))
    found = [(one.module, one.cause and one.cause.kind) for one in report.culprits]
    assert found == [("blocks.0.norm2", "epsilon"), ("blocks.1.attn.rotary", "rotary-base")]


@pytest.mark.parametrize("form", ["decoding", "micro-batches", "shards"])
def test_the_golden_may_be_the_one_in_pieces(form):
    suspect = decoder()
    golden = FORMS[form](suspect)
    assert layerglass.diff(golden, suspect, tokens(9, 4)).verdict == "match"
    suspect.blocks[1].mlp.act = nn.ReLU()
    culprit = only_culprit(layerglass.diff(golden, suspect, tokens(9, 4)))
    assert (culprit.module, culprit.cause.kind) == ("blocks.1.mlp.act", "activation")


def test_a_backward_pass_in_micro_batches_is_joined_too():
    class Steep(nn.GELU):
        def forward(self, x):
            if (y := super().forward(x)).requires_grad:
                y.register_hook(lambda gradient: gradient * 1.5)
            return y

    golden = decoder()
    suspect = in_micro_batches(golden)
    assert layerglass.diff(golden, suspect, tokens(7, 6), backward=True).verdict == "match"
    suspect.blocks[1].mlp.act = Steep()
    culprit = only_culprit(layerglass.diff(golden, suspect, tokens(7, 6), backward=True))
    assert (culprit.module, culprit.stage) == ("blocks.1.mlp.act", "backward")


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("up", lambda shard: shard.up.weight.data.mul_(1.1)),
        ("up", lambda shard: shard.up.weight.data.normal_(0, 0.1)),
        ("down", lambda shard: shard.down.weight.data.mul_(1.1)),
        ("act", lambda shard: setattr(shard, "act", nn.GELU("tanh"))),
        ("act", lambda shard: setattr(shard, "act", nn.ReLU())),
    ],
)
def test_the_one_wrong_shard_is_named(part, change):
    golden = decoder()
    suspect = sharded(golden, 4)
    change(suspect.blocks[0].mlp.shards[2])
    assert only_culprit(layerglass.diff(golden, suspect, tokens(12, 2))).module == f"blocks.0.mlp.shards.2.{part}"


def test_partial_sums_that_are_not_added_up_are_named():
    class Unsummed(Shards):
        def forward(self, x):
            terms = [shard(x) for shard in self.shards]
            return terms[0]

    golden = decoder()
    suspect = sharded(golden)
    suspect.blocks[0].mlp.__class__ = Unsummed
    culprit = only_culprit(layerglass.diff(golden, suspect, tokens()))
    assert (culprit.module, culprit.cause.kind) == ("blocks.0.mlp.shards.0.down", "missing-sum")


def test_a_layer_that_is_wrongly_run_twice_is_not_taken_for_two_pieces():
    golden = decoder()
    suspect = copy.deepcopy(golden)
    suspect.blocks.append(suspect.blocks[1])
    report = layerglass.diff(golden, suspect, tokens())
    assert report.verdict == "diverged"
    assert not any("joined" in note for note in report.notes)


def test_pieces_that_are_put_together_in_the_wrong_order_do_not_pass():
    golden = decoder()
    suspect = in_micro_batches(golden)
    suspect.forward = lambda ids: torch.cat([suspect.call(part, torch.arange(9)) for part in ids.split(2)[::-1]])
    assert layerglass.diff(golden, suspect, tokens(9, 4)).verdict == "diverged"


def test_a_quantized_model_in_pieces_keeps_its_allowance():
    golden = decoder()
    suspect = torch.ao.quantization.quantize_dynamic(decoding(golden, Growing()), {nn.Linear})
    assert not layerglass.diff(golden, suspect, tokens()).culprits
    suspect.blocks[0].norm2.eps = 0.1
    assert [one.module for one in layerglass.diff(golden, suspect, tokens()).culprits] == ["blocks.0.norm2"]


def test_a_culprit_in_pieces_says_why_it_has_no_reproducer(tmp_path):
    golden = decoder()
    suspect = in_micro_batches(golden)
    suspect.blocks[0].norm2.eps = 0.1
    report = layerglass.diff(golden, suspect, tokens(9, 4), repro=tmp_path / "repro")
    assert any("computes that step in several calls" in note for note in report.notes)


class TestQueriesAndKeysInAdjacentPairs:
    def test_a_wrong_weight_is_named_although_its_rows_are_reordered(self):
        golden = decoder()
        suspect = with_adjacent_pairs(golden)
        suspect.blocks[0].attn.q.weight.data *= 1.1
        culprit = only_culprit(layerglass.diff(golden, suspect, tokens()))
        assert (culprit.module, culprit.cause.kind) == ("blocks.0.attn.q", "weight-scaled")

    def test_reordered_weights_with_the_goldens_rotation_are_a_fault(self):
        golden = decoder()
        suspect = with_adjacent_pairs(golden)
        suspect.blocks[1].attn.rotary.adjacent = False
        found = [(one.module, one.cause.kind) for one in layerglass.diff(golden, suspect, tokens()).culprits]
        assert found == [("blocks.1.attn.q", "weight-reordered"), ("blocks.1.attn.k", "weight-reordered")]

    @pytest.mark.parametrize("flat", [False, True])
    def test_an_output_in_that_order_is_wrong(self, flat):
        class Interleaved(nn.Linear):
            def forward(self, x):
                y = super().forward(x).unflatten(-1, (-1, 2, 8)).transpose(-1, -2).flatten(-3)
                return y.flatten(0, 1) if flat else y

        golden = nn.Linear(16, 32)
        suspect = copy.deepcopy(golden)
        suspect.__class__ = Interleaved
        assert layerglass.diff(golden, suspect, (torch.randn(2, 5, 16),)).verdict == "diverged"
