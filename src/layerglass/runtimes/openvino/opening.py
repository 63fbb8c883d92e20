"""Gives an IR to whatever names a model for OpenVINO. The trace is always made from an IR."""

from __future__ import annotations

import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError, one_line
from layerglass.formats.builtin import OPENVINO, openvino_file
from layerglass.runtimes.inputs.processors import processor_folder
from layerglass.runtimes.model import Placement
from layerglass.runtimes.openvino.child import LIBRARY, call
from layerglass.runtimes.openvino.deployment import Deployment
from layerglass.runtimes.openvino.model import OpenVinoModel
from layerglass.runtimes.openvino.plan import Plan
from layerglass.runtimes.trace import StepError

_HINTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def open_model(thing: Any, placement: Placement) -> OpenVinoModel:
    """`thing` is a path or an `openvino.Model`."""
    is_file = isinstance(thing, Path)
    label, dtype = str(thing) if is_file else "the OpenVINO model", (placement.dtype or "").removeprefix("torch.")
    if dtype and dtype not in _HINTS:
        raise LayerglassError(f"{label}: OpenVINO cannot compute in {dtype}; choose one of {', '.join(_HINTS)}")
    if is_file and not thing.exists():
        raise LayerglassError(f"{thing}: No such file or directory; check the path")
    is_ir = is_file and (thing.suffix.lower() in OPENVINO.suffixes or OPENVINO.recognizes(thing))
    written = openvino_file(thing) if is_ir else Path(tempfile.mkdtemp(prefix="layerglass-"), "model.xml")
    try:
        if not is_ir:
            _write(thing, written, label)
        # Users give OpenVINO the file that they have, so that is the one to run as deployed.
        deployed = thing if is_file and not is_ir else written
        config = {"INFERENCE_PRECISION_HINT": _HINTS[dtype]} if dtype else {}
        deployment = Deployment(str(deployed.absolute()), (placement.device or "CPU").upper(), config)
        model = OpenVinoModel(label, Plan(written), deployment)
    except BaseException:
        if not is_ir:
            shutil.rmtree(written.parent, ignore_errors=True)
        raise
    if not is_ir:
        weakref.finalize(model.plan, shutil.rmtree, written.parent, ignore_errors=True)
    model.folder = processor_folder(deployed) if is_file else None
    if placement.device:
        model.load()
    return model


def _write(thing: Any, target: Path, label: str) -> None:
    try:
        if isinstance(thing, Path):
            call(LIBRARY, "convert", str(thing.absolute()), str(target))
        else:  # The user has imported OpenVINO already.
            sys.modules["openvino"].serialize(thing.clone(), str(target))
    except (StepError, RuntimeError) as error:
        raise LayerglassError(f"{label}: OpenVINO cannot load it: {one_line(error, 300)}") from error
