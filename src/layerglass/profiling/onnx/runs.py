"""Profiles an ONNX model as ONNX Runtime runs it for users: with every optimization on."""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from layerglass.base.errors import LayerglassError, one_line
from layerglass.formats.onnx.schema import pb
from layerglass.formats.registry import open_graph
from layerglass.profiling.measured import FORWARD, Measured, Place, Step
from layerglass.profiling.onnx.events import Event, runs_in
from layerglass.profiling.onnx.kernels import Kernel, place_kernels
from layerglass.profiling.onnx.layers import layer_paths, layers_of, sample_layers
from layerglass.profiling.timing import step_count, warm_up
from layerglass.runtimes.onnx.model import OnnxModel
from layerglass.runtimes.onnx.providers import CPU, CUDA, check_started

_SAVES_ITS_GRAPH = (CPU, CUDA, "ROCMExecutionProvider")  # The others compile theirs.
_MOST_EVENTS = 500_000  # ONNX Runtime stops recording at a million.


def measure(model: OnnxModel, feeds: Mapping[str, Any], steps: int | None) -> Measured:
    path, providers, graph = model.path, model.providers, open_graph(model.path)
    device = providers[0].removesuffix("ExecutionProvider").lower()
    try:
        with tempfile.TemporaryDirectory(prefix="layerglass-", ignore_cleanup_errors=True) as folder:
            kernels, plain, trace = _traced(path, providers, dict(feeds), steps, Path(folder))
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise LayerglassError(f"{path}: ONNX Runtime cannot run it ({one_line(error)}); check the inputs") from error
    runs = list(runs_in(trace, str(path)))[1:]
    if not runs:
        raise LayerglassError(f"{path}: ONNX Runtime's profiler has no room for so many nodes; profile a part of it")
    placed = place_kernels(graph, kernels or [Kernel(event.kernel) for event in runs[0][1]])
    paths = layer_paths(graph)
    taken = [_step(run, events, placed, paths) for run, events in runs]
    layers, notes = layers_of(graph, paths), list[str]()
    try:
        sample_layers(model, feeds, graph, paths, layers)
    except LayerglassError:
        notes.append("Its layers could not be run one by one, so a comparison can match them only by name.")
    if device != "cpu":
        notes.append(f"ONNX Runtime times each node on the host, and {device} may finish its work later.")
    return Measured(model.label, "onnx", device, taken, layers, graph, trace, notes, True, plain)


def _traced(
    path: Path, providers: list[str], feeds: dict[str, Any], steps: int | None, folder: Path
) -> tuple[list[Kernel], float, bytes]:
    """The optimized graph is saved and then run, since only that tells which values a fused kernel makes."""
    options, saved = _options(), folder / "optimized.onnx"
    if providers[0] in _SAVES_ITS_GRAPH:
        options.optimized_model_filepath = str(saved)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    session = ort.InferenceSession(path, options, providers, enable_fallback=0)
    check_started(session, providers[0])
    plain = warm_up(lambda: _timed(session, feeds))
    session = None
    options, kernels = _options(), list[Kernel]()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "trace")
    options.enable_mem_pattern = False  # One block for a whole run would hide when memory is needed.
    if saved.exists():
        path, kernels = saved, _name_kernels(saved)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options, providers, enable_fallback=0)
    for _ in range(1 + min(step_count(plain, steps), max(_MOST_EVENTS // (len(kernels) + 1), 1))):
        session.run(None, feeds)
    return kernels, plain, Path(session.end_profiling()).read_bytes()


def _options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Every failure also comes as an exception.
    return options


def _timed(session: ort.InferenceSession, feeds: dict[str, Any]) -> float:
    started = time.perf_counter()
    session.run(None, feeds)
    return time.perf_counter() - started


def _name_kernels(path: Path) -> list[Kernel]:
    """Gives each kernel a unique name with no special character, since the profiler's JSON escapes none."""
    model, kernels = pb.ModelProto.FromString(path.read_bytes()), []
    counts = Counter(node.name for node in model.graph.node)
    for at, node in enumerate(model.graph.node):
        if not (node.name and counts[node.name] == 1 and node.name.isprintable()) or {'"', "\\"} & set(node.name):
            node.name = f"{node.op_type} #{at}"
        kernels.append(Kernel(node.name, tuple(node.input), tuple(node.output)))
        _forget_inner_names(node)
    path.write_bytes(model.SerializeToString())
    return kernels


def _forget_inner_names(node: pb.NodeProto) -> None:
    """A body's time is its owner's, but its nodes' names go into the trace too."""
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
        inner.ClearField("name")
        _forget_inner_names(inner)


def _step(run: Event, events: Sequence[Event], placed: Mapping[str, int], paths: Sequence[str]) -> Step:
    step = Step(run.dur / 1e6)
    for event in events:
        node = placed.get(event.kernel)
        cost = step.costs[Place(FORWARD, "" if node is None else paths[node], event.args.op_name, node)]
        cost.calls += 1
        cost.seconds += event.dur / 1e6
        cost.bytes += event.args.output_size
    if held := [(used, event) for event in events if (used := event.args.mem_bytes_in_use) is not None]:
        before = held[0][0] - held[0][1].args.mem_in_use_delta
        step.peak_bytes = max(used for used, _ in held) - before
    return step
