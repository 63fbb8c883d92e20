"""Models that run in OpenVINO: IR files, `openvino.Model` objects, and other files that are named as openvino:FILE."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from layerglass.base.errors import require_installed
from layerglass.formats.builtin import OPENVINO, is_instance
from layerglass.runtimes.model import Model, Placement, Runtime

PREFIX = "openvino:"


def _recognizes(thing: Any) -> bool:
    if isinstance(thing, str):
        return thing.startswith(PREFIX)
    if isinstance(thing, Path):
        return (thing.suffix.lower() in OPENVINO.suffixes and not thing.is_dir()) or OPENVINO.recognizes(thing)
    return is_instance(thing, "openvino", "Model")


def _open(thing: Any, placement: Placement) -> Model:
    if isinstance(thing, str | Path):
        require_installed("openvino", "openvino", f"{thing}: running it")
    from layerglass.runtimes.openvino.opening import open_model

    return open_model(Path(thing.removeprefix(PREFIX)) if isinstance(thing, str) else thing, placement)


RUNTIME = Runtime(
    "OpenVINO",
    _recognizes,
    _open,
    ("device", "dtype"),
    takes="An IR file, also with NNCF's int8 and int4; an ONNX file on request",
    extra="openvino",
)
