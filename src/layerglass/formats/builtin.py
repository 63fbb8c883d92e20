"""The readers that come with layerglass, and how each format is told from the others by its contents."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from layerglass.formats.contents import head, is_text
from layerglass.formats.reader import Reader
from layerglass.formats.recordings import is_recording
from layerglass.formats.signatures import binary_message, text_fields
from layerglass.graph import Graph

_TORCH_SPEC = re.compile(r"hf:.+|.+\.py:[\w.]+", re.IGNORECASE)
_OPENVINO = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<net[\s>]")
_RELAY = re.compile(
    rb"#\[version\s*=|\bdef\s+@|^(\xef\xbb\xbf)?(fn ?\(%|free_var %|type \w+(\[\w+\])? \{)", re.MULTILINE
)


def is_instance(model: Any, module: str, name: str) -> bool:
    """An object cannot be of a class whose module was never imported."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name, ()))


def _is_onnx(model: Any) -> bool:
    if getattr(getattr(model, "DESCRIPTOR", None), "full_name", None) == "onnx.ModelProto":
        return True
    if is_text(model):
        as_json = re.search(rb'"(irVersion|ir_version)"\s*:', head(model)[:256])
        return bool(as_json or text_fields(model) & {"ir_version", "op_type", "opset_import"})
    return binary_message(model) == "onnx"


def _is_caffe(model: Any) -> bool:
    return bool(text_fields(model) & {"layer", "layers"}) or binary_message(model) == "caffe"


def _is_tensorflow(model: Any) -> bool:
    if isinstance(model, Path) and model.is_dir():
        return any((model / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt"))
    fields = text_fields(model)
    as_text = bool(fields & {"meta_graphs", "meta_info_def", "node_def"}) or fields >= {"node", "op"}
    return as_text or binary_message(model) in ("GraphDef", "MetaGraphDef", "SavedModel")


def _is_gguf(model: Any) -> bool:
    return head(model).startswith(b"GGUF")


def _is_tflite(model: Any) -> bool:
    return head(model)[4:8] == b"TFL3"


def openvino_file(path: Path) -> Path:
    """A folder stands for the IR that Optimum saves in it."""
    return path / "openvino_model.xml" if path.is_dir() else path


def _is_openvino(model: Any) -> bool:
    return isinstance(model, Path) and bool(_OPENVINO.match(head(openvino_file(model))))


def _is_relay(model: Any) -> bool:
    return callable(getattr(type(model), "astext", None)) or (is_text(model) and bool(_RELAY.search(head(model))))


def _is_safetensors(model: Any) -> bool:
    if isinstance(model, Path) and model.is_dir():
        return any(file.suffix.lower() == ".safetensors" for file in model.iterdir())
    start = head(model)
    return start[4:9] == b"\0\0\0\0{" or (start.lstrip(b"\xef\xbb\xbf \r\n")[:1] == b"{" and b'"weight_map"' in start)


def is_pytorch(model: Any) -> bool:
    if isinstance(model, str):
        return bool(_TORCH_SPEC.fullmatch(model))
    if isinstance(model, Path):
        return model.suffix.lower() == ".pt2" and head(model).startswith(b"PK")
    module = model[0] if isinstance(model, tuple) and len(model) == 2 else model
    return is_instance(module, "torch.nn", "Module") or is_instance(model, "torch.export", "ExportedProgram")


def is_report(model: Any) -> bool:
    if is_instance(model, "layerglass.report.result", "Report"):
        return True
    return bool(re.search(rb'"format"\s*:\s*"layerglass-report"', head(model)))


def is_profile(model: Any) -> bool:
    if is_instance(model, "layerglass.profiling.result", "Profile"):
        return True
    return bool(re.search(rb'"format"\s*:\s*"layerglass-profile"', head(model)))


def read_with(module: str, function: str = "read", **options: Any) -> Callable[[Any], Graph]:
    """Only the reader in play is imported."""
    return lambda model: getattr(importlib.import_module(f"layerglass.{module}"), function)(model, **options)


CAFFE = Reader(
    "caffe",
    _is_caffe,
    read_with("formats.caffe.reader"),
    (".prototxt", ".caffemodel"),
    read_with("formats.caffe.reader", tolerant=True),
)
GGUF = Reader("gguf", _is_gguf, read_with("formats.gguf.reader"), (".gguf",))
ONNX = Reader(
    "onnx",
    _is_onnx,
    read_with("formats.onnx.model"),
    (".onnx", ".onnxtxt", ".onnxtext", ".onnxjson"),
    read_with("formats.onnx.model", "read_incomplete"),
)
OPENVINO = Reader("openvino", _is_openvino, read_with("formats.openvino.reader"), (".xml",))
RECORDING = Reader("recording", is_recording, read_with("formats.recording_reader"), (".vis", ".db"))
RELAY = Reader("relay", _is_relay, read_with("formats.relay.reader"), (".relay", ".rly"))
SAFETENSORS = Reader("safetensors", _is_safetensors, read_with("formats.safetensors"), (".safetensors",))
TENSORFLOW = Reader("tensorflow", _is_tensorflow, read_with("formats.tensorflow.reader"), (".pb", ".pbtxt", ".meta"))
TFLITE = Reader("tflite", _is_tflite, read_with("formats.tflite.reader"), (".tflite",))
