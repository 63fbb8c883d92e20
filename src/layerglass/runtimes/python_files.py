"""Finds the model behind `file.py:name`, whichever framework it is written in."""

from __future__ import annotations

import hashlib
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from layerglass.base.errors import LayerglassError, described, require

_SPEC = re.compile(r".+\.py(:[^:/\\]*)?", re.IGNORECASE)


def is_python_spec(name: str) -> bool:
    return bool(_SPEC.fullmatch(name))


def load_object(spec: str, is_model: Callable[[Any], bool]) -> tuple[Any, Any]:
    """The model, and the inputs that came with it or None."""
    file, _, name = spec.rpartition(":")
    if not file.lower().endswith(".py") or not name:
        raise LayerglassError(f"{spec}: say which model in the file, as in {spec.rstrip(':')}:model")
    found = getattr(_imported(Path(file)), name, None)
    if found is None:
        raise LayerglassError(f"{file}: it defines no {name!r}; name a model, or a function that returns one")
    if callable(found) and not is_model(found):
        try:
            found = _called_with_seed(found)
        except Exception as error:
            _name_the_extra(error, spec)
            raise LayerglassError(f"{spec}: calling it failed ({described(error)}); fix it and try again") from error
    model, inputs = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
    if not is_model(model):
        raise LayerglassError(f"{spec}: it gives a {type(model).__name__}; give a model or (model, inputs)")
    return model, inputs


def _name_the_extra(error: BaseException, name: str) -> None:
    """Raises if the user's code lacks a framework that one of our extras installs."""
    if isinstance(error, ImportError) and error.name in ("torch", "jax", "mindspore"):
        require(error.name, error.name, name)


def _called_with_seed(build: Callable[[], Any]) -> Any:
    """Two models that are built alike get the same random weights."""
    if "torch" not in sys.modules:
        built = build()
        if "torch" not in sys.modules:  # Else the function imported it, and has to be called again with the seed.
            return built
    torch = sys.modules["torch"]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return build()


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
            _name_the_extra(error, str(file))
            raise LayerglassError(f"{file}: importing it failed ({described(error)}); fix it and try again") from error
    return sys.modules[name]
