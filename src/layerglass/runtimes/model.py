"""What `diff` needs of a model, and how a name becomes one."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from layerglass.base.errors import LayerglassError
from layerglass.graph import Shape
from layerglass.runtimes.trace import Trace

TORCH_SPEC = re.compile(r"hf:.+|.+\.py(:[^:/\\]*)?", re.IGNORECASE)
_WEIGHTS_ONLY = {".pt", ".pth", ".bin", ".ckpt", ".safetensors"}


@dataclass(frozen=True, slots=True)
class InputSpec:
    name: str
    dtype: str | None = None
    shape: Shape | None = None
    """The shape that the model declares, and insists on."""
    hint: Shape | None = None
    """A shape that probably works, for a model that declares none."""
    required: bool = True
    limit: int | None = None
    """For an index into a table: the number of rows."""


@dataclass(frozen=True, slots=True)
class Placement:
    """Where and how a model is to run, if not as it is."""

    device: str | None = None
    provider: str | None = None
    dtype: str | None = None
    weights: Path | Mapping[str, Any] | None = None


class Model(Protocol):
    label: str
    folder: str | None
    """A hub name or folder that may hold the model's tokenizer or processor."""
    example: Any
    """Inputs that came with the model, or None."""
    takes_any_keyword: bool
    names_its_tensors: bool
    """Its other keywords are for settings only, as those of Hugging Face models are."""
    differentiates: bool
    notes: list[str]

    def input_specs(self) -> list[InputSpec]: ...

    def run(self, feeds: Mapping[str, Any], record: bool) -> Trace:
        """`record` keeps every activation."""


def open_model(model: Any, placement: Placement, role: str) -> Model:
    is_module = (torch := sys.modules.get("torch")) is not None and isinstance(model, torch.nn.Module)
    if not is_module and not isinstance(model, str | os.PathLike):
        raise LayerglassError(
            f"the {role} is a {type(model).__name__}; pass an nn.Module, an ONNX file, 'file.py:name' or 'hf:NAME'"
        )
    flag = "--" if role == "model" else f"--{role}-"
    if is_module or TORCH_SPEC.fullmatch(os.fspath(model)):
        if placement.provider:
            raise LayerglassError(f"the {role} is a PyTorch model, which has no providers; use {flag}device")
        from layerglass.runtimes.torch.loading import open_module

        return open_module(model if is_module else os.fspath(model), placement)
    path = Path(model)
    if placement.dtype or placement.weights:
        raise LayerglassError(f"{path}: {flag}dtype and --weights apply to PyTorch models only; leave them out")
    if placement.device:
        raise LayerglassError(f"{path}: an ONNX model has no device; use {flag}provider")
    if path.is_dir():
        raise LayerglassError(f"{path}: it is a folder; name an ONNX file in it, or write hf:{path}")
    if path.suffix.lower() != ".onnx":
        from layerglass.formats.builtin import CAFFE, RELAY, TENSORFLOW, TFLITE
        from layerglass.runtimes.inputs.files import refuse_program

        refuse_program(path)
        if reader := next((each for each in (CAFFE, RELAY, TENSORFLOW, TFLITE) if each.recognizes(path)), None):
            raise LayerglassError(f"{path}: a {reader.name} model can be shown but not run; convert it to ONNX")
    if path.suffix.lower() in _WEIGHTS_ONLY and path.exists():
        raise LayerglassError(f"{path}: weights alone cannot run; name the model as file.py:name and add --weights")
    from layerglass.runtimes.onnx.model import OnnxModel

    return OnnxModel(path, placement.provider)
