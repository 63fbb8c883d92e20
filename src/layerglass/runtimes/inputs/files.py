"""Reads tensors from the files that users keep them in. None of these readers runs code from a file."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.arrays import numpy_dtype
from layerglass.base.errors import LayerglassError, one_line, require
from layerglass.base.limits import check_memory, read_within
from layerglass.runtimes.inputs.nesting import rebuilt

_SAFE_TORCH = "2.10"  # Before it, weights_only did not hold: CVE-2025-32434 and CVE-2026-24747.
_PROGRAMS = {
    "constants.pkl": ("a TorchScript file", "torch.jit.load(path)"),
    **dict.fromkeys(
        ("archive_format", "serialized_exported_program.json"),  # The second is that of older releases.
        ("an exported PyTorch program", "torch.export.load(path).module()"),
    ),
}


def read_inputs(specs: Iterable[str]) -> dict[str, Any]:
    """Each spec is FILE, or NAME=FILE for a file with one tensor. Without a name, that tensor takes the file's."""
    inputs: dict[str, Any] = {}
    for spec in specs:
        name, named, file = spec.partition("=")
        path = Path(file if named and not Path(spec).exists() else spec)
        stored = read_tensors(path)
        if path != Path(spec):
            stored = {name: next(iter(stored.values())) if isinstance(stored, Mapping) and len(stored) == 1 else stored}
        elif isinstance(stored, list | tuple):
            stored = {str(len(inputs) + index): item for index, item in enumerate(stored)}
        elif not isinstance(stored, Mapping):
            stored = {path.stem: stored}
        if not stored:
            raise LayerglassError(f"{path}: it holds no tensor; save the inputs again")
        if twice := inputs.keys() & stored.keys():
            raise LayerglassError(f"{path}: the input {min(twice)!r} is given twice; leave one out")
        inputs.update(stored)
    return inputs


def read_tensors(path: Path) -> Any:
    """An array, or whatever nesting of arrays the file holds."""
    if path.suffix.lower() not in (".npz", ".npy"):
        refuse_program(path)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise LayerglassError(f"{path}: not a kind of file that holds tensors; use {', '.join(_READERS)}")
    try:
        path.open("rb").close()
        return reader(path)
    except LayerglassError:
        raise
    except pickle.UnpicklingError as error:
        raise LayerglassError(f"{path}: damaged, or it holds more than tensors; save plain tensors only") from error
    except json.JSONDecodeError as error:
        raise LayerglassError(f"{path}: not valid JSON ({error}); correct it there") from error
    except Exception as error:  # Each library has its own ways to refuse a damaged file.
        if isinstance(error, OSError) and error.filename:
            raise LayerglassError(f"{path}: {error.strerror}; check the path") from error
        raise LayerglassError(f"{path}: cannot read it ({one_line(error, 120)}); save it again") from error


def refuse_program(path: Path) -> None:
    """A saved PyTorch program looks like a checkpoint from outside, and loading one can run code."""
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return
    if any(member.endswith("wrapper.so") for member in members):
        raise LayerglassError(f"{path}: a package of AOTInductor is native code; if you trust it, write aoti:{path}")
    for member, (kind, call) in _PROGRAMS.items():
        if member in members:
            raise LayerglassError(
                f"{path}: {kind}, which can run code when loaded; "
                f"if you trust it, name a file.py:name that returns {call}"
            )


def _numpy(path: Path) -> Any:
    stored = np.load(path, allow_pickle=False)
    if isinstance(stored, np.ndarray):
        return stored
    with stored:
        check_memory(path, sum(entry.file_size for entry in stored.zip.infolist()))
        return dict(stored)


def _safetensors(path: Path) -> Any:
    from safetensors.numpy import load_file

    numpy_dtype("bfloat16")  # Makes the dtype known to NumPy.
    return load_file(path)


def _pytorch(path: Path) -> Any:
    torch = require("torch", "torch", str(path))
    from layerglass.formats.pytorch.tensors import to_array

    if torch.__version__ < _SAFE_TORCH:  # Its version compares as numbers do.
        raise LayerglassError(
            f"{path}: PyTorch {torch.__version__} can run code from such a file; "
            f"upgrade to {_SAFE_TORCH}, or save the tensors as .safetensors or .npz"
        )
    return rebuilt("", torch.load(path, map_location="cpu", weights_only=True), lambda _, tensor: to_array(tensor))


def _json(path: Path) -> Any:
    def converted(name: str, item: Any) -> Any:
        if not isinstance(item, list):
            return item
        try:
            array = np.array(item)
        except ValueError as error:
            raise LayerglassError(f"{path}: the rows of {name} differ in length; pad them") from error
        if array.dtype.kind == "O":
            raise LayerglassError(f"{path}: {name} holds something other than numbers; use nested lists of numbers")
        return array

    stored = json.loads(read_within(path))
    if isinstance(stored, dict):
        return {name: converted(repr(name), item) for name, item in stored.items()}
    return converted("the list", stored)


_READERS: dict[str, Callable[[Path], Any]] = {
    ".npz": _numpy,
    ".npy": _numpy,
    ".safetensors": _safetensors,
    ".pt": _pytorch,
    ".pth": _pytorch,
    ".bin": _pytorch,
    ".ckpt": _pytorch,
    ".json": _json,
}
