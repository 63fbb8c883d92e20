"""Readies a module to run: loads `hf:NAME`, and applies other weights, a dtype or a device to a copy."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.errors import LayerglassError, described, one_line, require
from layerglass.runtimes.model import Model, Placement
from layerglass.runtimes.store import LARGE_MODEL
from layerglass.runtimes.torch.hub import from_hugging_face

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
"""What DataParallel, DistributedDataParallel and torch.compile put before each name."""


def is_hub_name(thing: Any) -> bool:
    return isinstance(thing, str) and thing[:3].lower() == "hf:" and len(thing) > 3


def is_package_name(thing: Any) -> bool:
    """A package is native code, so a bare path is not enough to run it."""
    return isinstance(thing, str) and thing[:5].lower() == "aoti:" and len(thing) > 5


def open_module(thing: Any, placement: Placement) -> Model:
    if is_package_name(thing):
        return _open_package(thing, placement)
    module = from_hugging_face(thing[3:]) if is_hub_name(thing) else thing
    label = thing if is_hub_name(thing) else type(getattr(module, "_orig_mod", module)).__name__
    from layerglass.runtimes.torch.casting import cast
    from layerglass.runtimes.torch.compiled import compiled
    from layerglass.runtimes.torch.deferred import hold_weights

    notes = []
    if placement != Placement(compile=placement.compile) and not is_hub_name(thing):
        module = _copied(module, label)
    if placement.dtype:
        module = cast(module, placement.dtype)
    if placement != Placement(dtype=placement.dtype):
        hold_weights(module)
        notes = _load_weights(module, placement.weights) if placement.weights else []
        module = _moved(module, placement.device, label) if placement.device else module
        module = compiled(module) if placement.compile else module
    model = _model_class()(module, label, placement.dtype)
    model.notes += notes
    return model


def _model_class() -> Callable[[Any, str, str | None], Model]:
    from layerglass.runtimes.torch.model import TorchModel
    from layerglass.runtimes.torch.sharding import has_ranks

    if not has_ranks():
        return TorchModel
    from layerglass.runtimes.torch.distributed.model import DistributedModel

    return DistributedModel


def _open_package(name: str, placement: Placement) -> Model:
    require("torch", "torch", name)
    if placement != Placement():
        raise LayerglassError(f"{name}: it is built already; leave out its device, dtype, weights and compiling")
    from layerglass.runtimes.torch.compiler.package import PackageModel

    return PackageModel(Path(name[5:]))


def _copied(module: Any, label: str) -> Any:
    from torch.nn.parameter import is_lazy

    from layerglass.runtimes.torch.compiled import is_compiled
    from layerglass.runtimes.torch.deferred import borrowed_weights
    from layerglass.runtimes.torch.state import copied

    try:
        is_large = sum(weight.numel() for weight in module.parameters() if not is_lazy(weight)) >= LARGE_MODEL
        borrows = is_large and not any(map(is_compiled, module.modules()))
        return copied(module, borrowed_weights(module) if borrows else {})
    except Exception as error:  # A module may hold anything.
        raise LayerglassError(
            f"{label}: cannot copy it ({described(error)}); cast, move or load a second model yourself"
        ) from error


def _moved(module: Any, device: str, label: str) -> Any:
    try:
        return module.to(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LayerglassError(
            f"{label}: cannot move it to {device!r} ({one_line(error, 120)}); choose another device"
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
