"""Readies a module to run: loads `hf:NAME`, and applies other weights, a dtype or a device to a copy."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.errors import LayerglassError, described, one_line, require
from layerglass.runtimes.model import Model, Placement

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
    from layerglass.runtimes.torch.model import TorchModel

    notes = []
    if placement != Placement(compile=placement.compile):
        module = module if is_hub_name(thing) else _copied(module, label)
        notes = _load_weights(module, placement.weights) if placement.weights else []
        module = _moved(module, placement, label)
    if placement.compile:
        from layerglass.runtimes.torch.compiled import compiled

        module = compiled(module)
    model = TorchModel(module, label, placement.dtype)
    model.notes += notes
    return model


def _open_package(name: str, placement: Placement) -> Model:
    require("torch", "torch", name)
    if placement != Placement():
        raise LayerglassError(f"{name}: it is built already; leave out its device, dtype, weights and compiling")
    from layerglass.runtimes.torch.compiler.package import PackageModel

    return PackageModel(Path(name[5:]))


def _copied(module: Any, label: str) -> Any:
    from layerglass.runtimes.torch.state import copied

    try:
        return copied(module)
    except Exception as error:  # A module may hold anything.
        raise LayerglassError(
            f"{label}: cannot copy it ({described(error)}); cast, move or load a second model yourself"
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


def from_hugging_face(name: str) -> Any:
    torch = require("torch", "transformers", f"hf:{name}")
    transformers = require("transformers", "transformers", f"hf:{name}")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = next(iter(config.architectures or ()), "AutoModel")
        kind: Any = getattr(transformers, architecture, None)
        known = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        # Releases before 4.56, which older PyTorch needs, have another name for the dtype.
        keyword = "dtype" if hasattr(transformers.PretrainedConfig(), "dtype") else "torch_dtype"
        return (kind if known else transformers.AutoModel).from_pretrained(name, **{keyword: torch.float32})
    except Exception as error:
        raise LayerglassError(f"hf:{name}: cannot load it ({one_line(error, 160)}); check the name") from error
