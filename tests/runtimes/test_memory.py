"""A failed allocation says nothing of a model, unless a trial made the size up."""

import numpy as np
import pytest
import torch
import zoo
from torch import nn

import layerglass
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.onnx.model import OnnxModel
from layerglass.runtimes.trace import StepError

_MORE_THAN_ANY_MACHINE_HAS = 1 << 55


def test_a_step_that_has_no_room_to_run_again_ends_the_comparison():
    calls = []

    @torch.library.custom_op("planted::greedy", mutates_args=())
    def greedy(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.shape)
        torch.empty(_MORE_THAN_ANY_MACHINE_HAS if len(calls) > 2 else 1)  # After each model's own run.
        return x.tanh()

    model = nn.Sequential(nn.Linear(8, 8), zoo.Apply(greedy), nn.Linear(8, 8))
    with pytest.raises(MemoryError, match="allocate"):
        layerglass.diff(model, model, {"input": zoo.normal(4, 8)})


def test_a_trial_that_asks_for_an_absurd_size_only_fails(tmp_path):
    text = "g (float[1] x, int64[1] size) => (float[n] y) { y = Expand(x, size) }"
    model, x = OnnxModel(zoo.write_onnx(tmp_path / "m.onnx", text)), zoo.normal(1)
    flow = Dataflow(model, {"x": x, "size": np.array([3])}, keep_all=True)
    with pytest.raises(StepError, match="alloc"):
        flow.take(0, [x, np.array([_MORE_THAN_ANY_MACHINE_HAS])])
