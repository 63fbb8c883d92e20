"""What fuzz/run.py has found in the traces of profilers."""

import json

import pytest

from layerglass import LayerglassError
from layerglass.graph import Graph
from layerglass.profiling.onnx.events import runs_in
from layerglass.profiling.torch.trace import STEP, TraceReader

KERNEL = {"name": "a_kernel_time", "cat": "Node"}
MARK = {"name": STEP, "cat": "user_annotation", "ts": 0, "dur": 10}


def read_torch(*events):
    return TraceReader(json.dumps({"traceEvents": events}).encode(), Graph(), True, [True])


@pytest.mark.parametrize(
    "events",
    [
        1,
        [1],
        [{"name": "model_run", "dur": []}],
        [{"name": "model_run", "dur": 10**400}],
        [KERNEL | {"args": {"op_name": 0.5}}],
        [KERNEL | {"args": {"output_size": "8x"}}],
        [KERNEL | {"args": {"mem_bytes_in_use": []}}],
    ],
)
def test_an_event_of_onnx_runtime_of_another_shape_is_refused(events):
    with pytest.raises(LayerglassError, match="trace cannot be read"):
        list(runs_in(json.dumps(events).encode(), "model"))


def test_a_trace_that_was_cut_short_is_refused():
    with pytest.raises(LayerglassError, match="trace cannot be read"):
        list(runs_in(b'[{"name": ', "model"))
    with pytest.raises(LayerglassError, match="trace cannot be read"):
        TraceReader(b'{"traceEvents": [', Graph(), True, [True])


@pytest.mark.parametrize("event", [MARK | {"tid": []}, {"name": "[memory]", "args": {"Bytes": 10**400}}])
def test_an_event_of_pytorch_of_another_shape_is_refused(event):
    with pytest.raises(LayerglassError, match="trace cannot be read"):
        read_torch(event)


def test_a_trace_of_pytorch_that_lacks_a_step_is_refused():
    with pytest.raises(LayerglassError, match="0 steps, not 1"):
        read_torch()


def test_a_span_with_the_name_of_an_allocation_is_not_its_own_child():
    [step] = read_torch(MARK, {"name": "[memory]", "cat": "user_annotation", "ts": 2, "dur": 4}).steps
    assert (sum(cost.seconds for cost in step.costs.values()), step.peak_bytes) == (pytest.approx(4e-6), None)
