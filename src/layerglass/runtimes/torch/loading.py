"""Finds the module behind `file.py:name` or `hf:NAME`, and readies it to run."""

from __future__ import annotations

import hashlib
import importlib.util
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from layerglass.base.errors import LayerglassError, one_line, require
from layerglass.runtimes.model import Model, Placement

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
"""What DataParallel, DistributedDataParallel and torch.compile put before each name."""


def load_module(spec: str) -> tuple[Any, Any]:
    """The module, and the inputs that came with it or None."""
    if spec[:3].lower() == "hf:":
        return _from_hugging_face(spec[3:]), None
    torch = require("torch", "torch", spec)
    file, _, name = spec.rpartition(":")
    if not file.lower().endswith(".py") or not name:
        raise LayerglassError(f"{spec}: say which model in the file, as in {spec.rstrip(':')}:model")
    found = getattr(_imported(Path(file)), name, None)
    if found is None:
        raise LayerglassError(f"{file}: it defines no {name!r}; name a module, or a function that returns one")
    if callable(found) and not isinstance(found, torch.nn.Module):
        try:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)  # Two models built alike get the same random weights.
                found = found()
        except Exception as error:
            raise LayerglassError(f"{spec}: calling it failed ({_described(error)}); fix it and try again") from error
    module, inputs = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
    if not isinstance(module, torch.nn.Module):
        raise LayerglassError(f"{spec}: it gives a {type(module).__name__}; give an nn.Module or (module, inputs)")
    return module, inputs


def open_module(model: Any, placement: Placement) -> Model:
    if isinstance(model, str):
        module, example = load_module(model)
        label, folder = model, model[3:] if model[:3].lower() == "hf:" else None
    else:
        module, example, label, folder = model, None, type(getattr(model, "_orig_mod", model)).__name__, None
    from layerglass.runtimes.torch.model import TorchModel

    notes = []
    if placement.weights or placement.dtype or placement.device:
        module = module if folder else _copied(module, label)
        if placement.weights:
            notes = _load_weights(module, placement.weights)
            label += f" with {placement.weights if isinstance(placement.weights, Path) else 'other weights'}"
        module = _moved(module, placement, label)
        label += "".join(f", {setting}" for setting in (placement.dtype, placement.device) if setting)
    opened = TorchModel(module, label, folder, example)
    opened.notes += notes
    return opened


def _copied(module: Any, label: str) -> Any:
    from layerglass.runtimes.torch.state import copied

    try:
        return copied(module)
    except Exception as error:  # A module may hold anything.
        raise LayerglassError(
            f"{label}: cannot copy it ({_described(error)}); cast, move or load a second model yourself"
        ) from error


def _moved(module: Any, placement: Placement, label: str) -> Any:
    if placement.dtype:
        from layerglass.runtimes.torch.casting import cast

        module = cast(module, placement.dtype)
    try:
        return module.to(placement.device) if placement.device else module
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LayerglassError(
            f"{label}: cannot move it to {placement.device!r} ({one_line(error, 120)}); choose another device"
        ) from error


def _load_weights(module: Any, weights: Path | Mapping[str, Any]) -> list[str]:
    from layerglass.formats.pytorch.tensors import to_tensor
    from layerglass.runtimes.inputs.files import read_tensors

    path, stored = (weights, read_tensors(weights)) if isinstance(weights, Path) else ("the state dict", weights)
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(wrapper), Mapping):
            stored = stored[wrapper]
    own = module.state_dict()
    if isinstance(stored, Mapping):
        bare = {_WRAPPERS.sub("", name): name for name in own}
        stored = {
            name if name in own else bare.get(_WRAPPERS.sub("", str(name)), name): x for name, x in stored.items()
        }
    if not isinstance(stored, Mapping) or not own.keys() & stored.keys():
        raise LayerglassError(f"{path}: none of its names is one of the model's, such as {next(iter(own), '')!r}")
    try:
        tensors = {name: to_tensor(x) if isinstance(x, np.ndarray) else x for name, x in stored.items() if name in own}
        result = module.load_state_dict(tensors, strict=False)
    except (RuntimeError, AttributeError, TypeError) as error:
        raise LayerglassError(f"{path}: it does not fit the model ({one_line(error)}); check the pair") from error
    unloaded = {"lacks": result.missing_keys, "has unused": [name for name in stored if name not in own]}
    subject = path if isinstance(path, Path) else path.capitalize()
    return [f"{subject} {verb} {len(names)} weights, such as {names[0]}." for verb, names in unloaded.items() if names]


def _imported(file: Path) -> ModuleType:
    """Two models from one file share one import of it."""
    if not file.is_file():
        raise LayerglassError(f"{file}: no such file; check the path")
    name = "layerglass_model_" + hashlib.sha256(bytes(file.resolve()) + file.read_bytes()).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file.resolve())
        if spec is None or spec.loader is None:
            raise LayerglassError(f"{file}: Python imports only files that end in .py; rename it")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(file.resolve().parent))  # As `python file.py` does, so that it finds its neighbours.
        try:
            spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise LayerglassError(f"{file}: importing it failed ({_described(error)}); fix it and try again") from error
    return sys.modules[name]


def _from_hugging_face(name: str) -> Any:
    torch = require("torch", "transformers", f"hf:{name}")
    transformers = require("transformers", "transformers", f"hf:{name}")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = next(iter(config.architectures or ()), "AutoModel")
        kind: Any = getattr(transformers, architecture, None)
        known = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        return (kind if known else transformers.AutoModel).from_pretrained(name, dtype=torch.float32)
    except Exception as error:
        raise LayerglassError(f"hf:{name}: cannot load it ({one_line(error, 160)}); check the name") from error


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error)}"
