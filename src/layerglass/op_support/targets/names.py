"""Finds a target by the name that the user gives."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable
from pathlib import Path

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.processes import ChildError, Worker
from layerglass.op_support.ascend.target import Ascend, Settings
from layerglass.op_support.targets import ort_probe
from layerglass.op_support.targets.base import Target
from layerglass.op_support.targets.custom import read_table
from layerglass.op_support.targets.kernels import KernelTarget
from layerglass.op_support.targets.lists import NamesOnly, TensorRT
from layerglass.op_support.targets.runtime import RuntimeTarget

_FROM_TABLES: dict[str, Callable[[], Target]] = {
    "tensorrt": functools.partial(TensorRT, "10.15"),
    "tensorrt-10.15": functools.partial(TensorRT, "10.15"),
    "tensorrt-10.1": functools.partial(TensorRT, "10.1"),
    "cuda": functools.partial(KernelTarget, "cuda", "cuda"),
    "directml": functools.partial(KernelTarget, "directml", "dml"),
    "coreml": functools.partial(NamesOnly, "coreml", "coreml_mlprogram"),
    "coreml-neuralnetwork": functools.partial(NamesOnly, "coreml-neuralnetwork", "coreml_neuralnetwork"),
    **{name: functools.partial(NamesOnly, name, name) for name in ("nnapi", "qnn", "cann")},
}
_SYNONYMS = {"trt": "tensorrt", "dml": "directml", "cpu": "ort:cpu", "ort": "ort:cpu", "onnxruntime": "ort:cpu"}
_SUFFIX = "executionprovider"


def find_target(name: str, ascend: Settings, worker: Worker) -> Target:
    key = _SYNONYMS.get(name.lower(), name.lower())
    if key in _FROM_TABLES:
        return _FROM_TABLES[key]()
    if key.endswith((".csv", ".tsv", ".txt")):
        return read_table(Path(name))
    if key.startswith("ort:") or key.endswith(_SUFFIX):
        return _installed(name, key.removeprefix("ort:").removesuffix(_SUFFIX), worker)
    if key == "ascend":
        return Ascend(None, ascend)
    near = difflib.get_close_matches(key, [*_FROM_TABLES, "ascend", "cpu"], n=2)
    if key.startswith("ascend") or re.search(r"\d{3}", key):  # Such a number is a chip's, however the rest is spelt.
        return Ascend(name, ascend)
    choices = ", ".join(near or ["an Ascend chip", *_FROM_TABLES, "cpu", "ort:PROVIDER", "a FILE.csv"])
    raise LayerglassError(f"there is no target {name!r}; {'the nearest:' if near else 'choose from'} {choices}")


def _installed(name: str, short: str, worker: Worker) -> Target:
    try:
        version, providers = worker.call(ort_probe.providers)
    except ChildError as error:
        raise LayerglassError(f"{name} needs onnxruntime, which does not load ({one_line(error)})") from error
    by_name = {provider.lower().removesuffix(_SUFFIX): provider for provider in providers}
    short = "dml" if short == "directml" else short
    if short not in by_name:
        table = f", or {short} for the table" if _SYNONYMS.get(short, short) in _FROM_TABLES else ""
        choices = ", ".join(f"ort:{known}" for known in by_name)
        raise LayerglassError(f"this ONNX Runtime has no provider {name!r}; choose from {choices}{table}")
    return RuntimeTarget(by_name[short], version, worker)
