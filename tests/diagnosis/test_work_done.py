"""A fault or a saved report adds little work to a comparison on long inputs. Work is counted, not timed."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import layerglass
from layerglass.base.distance import comparable, relative_error
from layerglass.locating.replay import resync
from layerglass.runtimes import store
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.model import Placement
from layerglass.runtimes.registry import open_model


@pytest.fixture
def reruns(monkeypatch):
    """How often each step runs again, by its operator."""
    counts, take = Counter(), Dataflow.take

    def counted(flow, step, *arguments):
        counts[flow.steps[step].op] += 1
        return take(flow, step, *arguments)

    monkeypatch.setattr(Dataflow, "take", counted)
    return counts


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries, self.keys = nn.Linear(16, 16), nn.Linear(16, 16)
        self.register_buffer("angles", torch.randn(1100, 16))
        self.interleaves = False

    def turned(self, x):
        if self.interleaves:
            other = torch.stack((-x[:, 1::2], x[:, ::2]), -1).flatten(-2)
        else:
            other = torch.cat((-x[:, 8:], x[:, :8]), -1)
        return (x * self.angles.cos() + other * self.angles.sin()) / 2

    def forward(self, x):
        return x + (self.turned(self.queries(x)) @ self.turned(self.keys(x)).T).softmax(-1) @ x


def test_tensors_that_fill_the_cache_do_not_make_a_step_run_twice(monkeypatch, reruns):
    monkeypatch.setattr(store, "MEMORY_BUDGET", 1 << 20)
    model = open_model(nn.Sequential(Block(), Block(), Block()), Placement(), "golden")
    feeds = {"input": np.random.default_rng(0).standard_normal((1100, 16), np.float32)}
    flow, recorded = (Dataflow(model, feeds, keep_all) for keep_all in (False, True))
    wanted = [flow.outputs_of(step)[0] for step, node in enumerate(flow.steps) if node.op in ("_softmax", "add")]
    errors = {value: relative_error(recorded.tensor(value), tensor) for value, tensor in flow.tensors(wanted)}
    assert errors == dict.fromkeys(wanted, pytest.approx(0, abs=1e-6))
    assert reruns["_softmax"] == 3


def test_wrong_guesses_at_a_fault_do_not_each_compute_the_attention(monkeypatch, reruns):
    torch.manual_seed(0)
    golden = nn.Sequential(Block(), Block()).eval()
    suspect = copy.deepcopy(golden)
    suspect[0].interleaves = True
    tokens = torch.randn(1100, 16)
    report = layerglass.diff(golden, suspect, tokens)
    assert [(one.module, one.cause.kind) for one in report.culprits] == [("0", "rotary-pairing")]
    thrifty = reruns.pop("_softmax")
    monkeypatch.setattr(resync, "_COSTLY_SIZE", np.inf)
    assert layerglass.diff(golden, suspect, tokens).culprits == report.culprits
    assert thrifty <= reruns["_softmax"] - 10


@pytest.mark.parametrize("level", [-1e4, -3e38, -np.inf, np.nan, np.inf, -2000])
@pytest.mark.parametrize("scale", [1e-30, 1, 5000, 1e25])
@pytest.mark.parametrize("is_shared", [True, False])
def test_large_tensors_are_compared_by_the_same_rules_as_small_ones(level, scale, is_shared):
    golden, change = np.random.default_rng(0).standard_normal((2, 200_000), np.float32) * np.float32(scale)
    suspect = golden + change / 100
    golden[70_000:150_000:2] = level
    suspect[70_000 : 150_000 if is_shared else 140_000 : 2] = level
    with np.errstate(all="ignore"):
        own, theirs = (part.astype(np.float64) for part in comparable(golden, suspect))
        expected = np.nan_to_num(np.linalg.norm(own - theirs) / np.linalg.norm(own), nan=np.inf, posinf=np.inf)
        assert relative_error(golden, suspect) == pytest.approx(expected, rel=1e-3, abs=0)
