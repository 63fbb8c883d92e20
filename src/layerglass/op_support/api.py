"""`analyze`: checks a model's file against the named targets, and returns an Analysis."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.processes import ChildError, Worker
from layerglass.formats.builtin import CAFFE, ONNX
from layerglass.formats.onnx.model import open_file
from layerglass.formats.registry import no_garbage_collection, open_graph, reader_for
from layerglass.graph import Graph
from layerglass.op_support.analysis import Analysis
from layerglass.op_support.ascend.atc import FRAMEWORKS
from layerglass.op_support.ascend.target import Settings
from layerglass.op_support.onnx.source import OnnxSource
from layerglass.op_support.survey import Survey
from layerglass.op_support.target_result import assess
from layerglass.op_support.targets.base import Target
from layerglass.op_support.targets.names import find_target

_Path = str | os.PathLike[str]
_TITLES = {"onnx": "ONNX", "caffe": "Caffe", "tensorflow": "TensorFlow"}


def analyze(
    model: _Path,
    targets: _Path | Sequence[_Path] = (),
    *,
    soc: str | None = None,
    framework: int | None = None,
    weight: _Path | None = None,
    input_shape: str | None = None,
    atc: bool = True,
    atc_timeout: float = Settings.timeout,
) -> Analysis:
    """Check each operator of a model's file against each target. The arguments are the command's options."""
    path = Path(model)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for long names)
        raise LayerglassError(f"{path}: no such file or folder; give an ONNX, Caffe or TensorFlow model")
    if weight is not None and not os.path.isfile(weight):  # noqa: PTH113
        raise LayerglassError(f"{os.fspath(weight)}: no such file; give the net's .caffemodel")
    names = [os.fspath(name) for name in ([targets] if isinstance(targets, str | os.PathLike) else targets)]
    if not names or (soc is not None and "ascend" not in map(str.lower, names)):
        names.insert(0, "ascend")
    settings = Settings(path, soc, None if weight is None else Path(weight), atc, atc_timeout, input_shape)
    with contextlib.closing(Worker()) as worker, no_garbage_collection():
        try:
            if reader_for(path) is ONNX:
                worker.start()  # It loads its library while the tables and the file are read.
            chosen = _distinct([find_target(name, settings, worker) for name in names])
            graph, onnx = _read(path, worker)
            _check_fit(path, graph, chosen, framework)
            if weight is not None and graph.format != "caffe":
                chosen[0].notes.append("-w is for Caffe nets, and is not used.")
            survey = Survey(graph, onnx, {pair for target in chosen for pair in target.watched})
            return Analysis(os.fspath(model), survey, [assess(survey, target) for target in chosen])
        except OSError as error:
            raise LayerglassError(f"{error.filename or path}: {error.strerror}; check the path") from error
        except ChildError as error:
            raise LayerglassError(f"{path}: the onnx library fails ({one_line(error)}); reinstall it") from error


def _read(path: Path, worker: Worker) -> tuple[Graph, OnnxSource | None]:
    """Elsewhere a model with an input that nothing supplies is refused; here that is one of the findings."""
    reader = reader_for(path)
    if reader is ONNX:
        source = OnnxSource(open_file(path), worker)
        return source.graph, source
    if reader is CAFFE:
        from layerglass.formats.caffe.reader import read

        graph = read(path, tolerant=True)
        graph.format = CAFFE.name
        return graph, None
    return open_graph(path), None


def _distinct(targets: list[Target]) -> list[Target]:
    """Results go by a target's name, so two that differ must not share one."""
    kept: dict[str, Target] = {}
    for target in targets:
        if kept.setdefault(target.name, target).evidence != target.evidence:
            raise LayerglassError(f"two targets are named {target.name!r}; rename the table's file")
    return list(kept.values())


def _check_fit(path: Path, graph: Graph, targets: list[Target], framework: int | None) -> None:
    title = _TITLES.get(graph.format, graph.format)
    if framework is not None and FRAMEWORKS.get(graph.format) != framework:
        raise LayerglassError(
            f"{path}: its format is {title}, which is not framework {framework}; leave --framework out"
        )
    for target in targets:
        if target.formats is not None and graph.format not in target.formats:
            taken = " or ".join(_TITLES[format] for format in target.formats)
            raise LayerglassError(f"{path}: its format is {title}, but {target.name} takes {taken}; convert it first")
