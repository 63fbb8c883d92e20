"""Turns whatever names a model into a `Model`, through the runtime that recognizes it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.plugins import installed
from layerglass.formats.registry import reader_for
from layerglass.runtimes.model import Model, Placement, Runtime
from layerglass.runtimes.python_files import is_python_spec, load_object

_WEIGHTS_ONLY = {".pt", ".pth", ".bin", ".ckpt", ".safetensors"}


def runtimes() -> list[Runtime]:
    return installed("layerglass.runtimes", Runtime)


def runtime_for(thing: Any) -> Runtime | None:
    return next((runtime for runtime in runtimes() if runtime.recognizes(thing)), None)


def open_model(named: Any, placement: Placement, role: str) -> Model:
    """`role` is "golden", "suspect" or "model", as the options for `placement` are named."""
    return open_models([named], placement, role)[0]


def open_models(names: list[Any], placement: Placement, role: str) -> list[Model]:
    """Each model takes the settings of `placement` that its runtime follows. One that none follows is an error."""
    found = [_resolved(named, role) for named in names]
    asked = {key: setting for key in Placement.__slots__ if (setting := getattr(placement, key))}
    if refused := [key for key in asked if not any(key in runtime.options for runtime, *_ in found)]:
        runtime = found[0][0]
        other = [f", or use {_flag(role, key)}" for key in ("device", "provider") if key in runtime.options]
        advice = other[0] if other and refused[0] in ("device", "provider") else ""
        if (role, refused[0]) == ("suspect", "weights"):
            advice = ", or use --golden-weights"
        raise LayerglassError(
            f"the {role} runs in {runtime.name}, which takes no {_flag(role, refused[0])}; leave it out{advice}"
        )
    models = []
    for named, (runtime, thing, example) in zip(names, found, strict=True):
        own = Placement(**{key: setting for key, setting in asked.items() if key in runtime.options})
        models.append(model := runtime.open(thing, own))
        model.example = model.example if example is None else example
        model.label = (os.fspath(named) if isinstance(named, str | os.PathLike) else model.label) + _changes(own)
    return models


def _flag(role: str, key: str) -> str:
    return f"--{key}" if role == "model" or (role, key) == ("suspect", "weights") else f"--{role}-{key}"


def _resolved(named: Any, role: str) -> tuple[Runtime, Any, Any]:
    """The runtime, what it is to open, and the inputs that came with that."""
    thing, example = named, None
    if isinstance(named, str | os.PathLike):
        thing = name = os.fspath(named)
        if is_python_spec(name):
            thing, example = load_object(name, lambda found: runtime_for(found) is not None)
        elif not runtime_for(name):
            thing = Path(name)
    try:
        if runtime := runtime_for(thing):
            return runtime, thing, example
        if isinstance(thing, Path):
            raise _cannot_run(thing, role)
    except OSError as error:
        raise LayerglassError(f"{named}: {error.strerror}; check the path") from error
    known = ", ".join(runtime.name for runtime in runtimes())
    raise LayerglassError(
        f"the {role} is a {type(thing).__name__}; pass an nn.Module, an ONNX file, 'file.py:name' or 'hf:NAME' "
        f"(the runtimes installed are: {known})"
    )


def _cannot_run(path: Path, role: str) -> LayerglassError:
    from layerglass.runtimes.inputs.files import refuse_program

    path.stat()
    if path.is_dir():
        return LayerglassError(f"{path}: it is a folder; name an ONNX file in it, or write hf:{path}")
    refuse_program(path)
    if path.suffix.lower() in _WEIGHTS_ONLY:
        advice = f"name the model as file.py:name and add {_flag(role, 'weights')}"
        return LayerglassError(f"{path}: weights alone cannot run; {advice}")
    return LayerglassError(f"{path}: a {reader_for(path).name} model can be shown but not run; convert it to ONNX")


def _changes(placement: Placement) -> str:
    weights = placement.weights
    loaded = f" with {weights if isinstance(weights, Path) else 'other weights'}" if weights else ""
    return loaded + "".join(
        f", {setting}" for setting in (placement.dtype, placement.device, "compiled" * placement.compile) if setting
    )
