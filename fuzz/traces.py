"""The traces of PyTorch's and ONNX Runtime's profilers, from the file that each writes to the finished profile."""

from __future__ import annotations

import copy
import functools
import json
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import seeds

import layerglass
from layerglass.profiling.measured import Measured
from layerglass.profiling.onnx import runs
from layerglass.profiling.result import Profile
from layerglass.profiling.torch.trace import TraceReader
from layerglass.profiling.totals import to_profile
from layerglass.runtimes.model import Placement
from layerglass.runtimes.registry import open_model

_READ = ("name", "cat", "tid", "ts", "dur", "args")
_ONNX = """<ir_version: 10, opset_import: ["" : 17]> g (float[2] x, bool flag) => (float[2] y) {
  a = Relu(x)
  y = If(flag) <then_branch = yes () => (float[2] b) { b = Exp(a) }, else_branch = no () => (float[2] c) { c = Neg(a) }>
}"""
_FEEDS = {"x": np.ones(2, np.float32), "flag": np.array(True)}


def _trimmed(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without the fields that nothing reads, on which mutations would be wasted."""
    return [{key: event[key] for key in _READ if key in event} for event in events]


@functools.cache
def _torch_profile() -> tuple[Profile, Measured]:
    with mock.patch("layerglass.profiling.api.to_profile", wraps=to_profile) as tallied:
        profile = layerglass.profile(*seeds.small_module(), optimizer="sgd", steps=1)
    return profile, tallied.call_args.args[0]


def of_torch(_: Path) -> list[bytes]:
    """As it was written, and with a kernel for each operator, as on an accelerator."""
    events = _trimmed(json.loads(_torch_profile()[0].trace)["traceEvents"])
    kernels = [event | {"cat": "kernel"} for event in events if event.get("cat") == "cpu_op"]
    return seeds.as_json({"traceEvents": events}, {"traceEvents": events + kernels[-20:]})


def read_torch(path: Path) -> Profile:
    trace, measured = path.read_bytes(), copy.copy(_torch_profile()[1])
    measured.steps = TraceReader(trace, measured.graph, b'"kernel"' not in trace, [False, True]).steps
    return to_profile(measured)


def _onnx_file(folder: Path) -> Path:
    import onnx

    onnx.save(onnx.parser.parse_model(_ONNX), folder / "model.onnx")
    return folder / "model.onnx"


def of_onnx(folder: Path) -> list[bytes]:
    return seeds.as_json(_trimmed(json.loads(layerglass.profile(_onnx_file(folder), _FEEDS, steps=2).trace)))


_opened: list[Any] = []


def read_onnx(path: Path) -> Profile:
    """The model is opened once and never run."""
    if not _opened:
        file = _onnx_file(path.parent)
        _opened.extend([open_model(file, Placement(), "model"), layerglass.open_graph(file)])
    model, graph = _opened
    traced = [], 1e-3, path.read_bytes()
    with mock.patch.multiple(runs, _traced=lambda *_: traced, open_graph=lambda _: graph, sample_layers=mock.DEFAULT):
        return to_profile(runs.measure(model, _FEEDS, 2))
