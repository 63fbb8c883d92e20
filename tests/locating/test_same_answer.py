"""Identical comparisons give identical reports, whatever the allocator's memory holds."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layerglass
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.model import Placement
from layerglass.runtimes.registry import open_model


@contextlib.contextmanager
def fresh_memory_full_of_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(4).isnan().all()
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Experts(nn.Module):
    """Holds the first `local` of four experts. The other experts' tokens belong to no group."""

    def __init__(self, local):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.up, self.down = (nn.Parameter(torch.randn(local, 32, 32) / 6) for _ in range(2))

    def forward(self, x):
        local = len(self.up)
        experts, order = self.router(x).argmax(-1).sort()
        offsets = torch.histc(experts.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)[:local]
        hidden = F.silu(F.grouped_mm(x[order], self.up, offs=offsets))
        result = F.grouped_mm(hidden, self.down, offs=offsets).masked_fill((experts >= local)[:, None], 0)
        return x + result[order.argsort()]


def with_transposed_experts(local):
    torch.manual_seed(0)
    golden = nn.Sequential(Experts(local), Experts(local)).eval()
    suspect = copy.deepcopy(golden)
    for layer in suspect:
        layer.down.data = layer.down.data.mT.contiguous()
    return golden, suspect, torch.randn(48, 32)


@pytest.mark.parametrize("local", [4, 3])
def test_a_report_on_experts_does_not_depend_on_what_fresh_memory_holds(local):
    pair = with_transposed_experts(local)
    with fresh_memory_full_of_nan():
        poisoned = layerglass.diff(*pair)
    assert [(one.module, bool(one.cause)) for one in poisoned.culprits] == [("0", True), ("1", True)]
    assert poisoned.to_dict() == layerglass.diff(*pair).to_dict()


def test_simulated_rounding_does_not_change_how_many_tokens_an_expert_gets():
    assert layerglass.diff(*with_transposed_experts(4)).culprits[0].expected < 1e-5


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


OFFSETS = torch.tensor([8, 16], dtype=torch.int32)
PARTLY_WRITTEN = {
    "rows": lambda x: F.grouped_mm(x[0], x[:2], offs=OFFSETS),
    "columns": lambda x: F.grouped_mm(x[:2], x[0], offs=OFFSETS),
    "ctc": lambda x: F.ctc_loss(x.log_softmax(2), torch.ones(32, 2, dtype=torch.int64), [4, 3] * 16, [2, 1] * 16),
}


@pytest.mark.parametrize("name", PARTLY_WRITTEN)
def test_what_a_kernel_never_writes_is_zero_when_traced_and_when_run_again(name):
    model = open_model(Calls(PARTLY_WRITTEN[name]), Placement(), "golden")
    with fresh_memory_full_of_nan():
        flow = Dataflow(model, {"x": np.ones((4, 32, 32), np.float32)}, keep_all=True)
        (step,) = [at for at, node in enumerate(flow.steps) if node.op in ("_grouped_mm", "_ctc_loss")]
        again = flow.take(step, [flow.tensor(value) for value in flow.steps[step].inputs])
    for value, tensor in zip(flow.steps[step].outputs, again, strict=True):
        assert not np.isnan(tensor).any()
        np.testing.assert_array_equal(flow.tensor(value), tensor)
