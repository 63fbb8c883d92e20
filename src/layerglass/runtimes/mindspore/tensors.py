"""Moves tensors between MindSpore and NumPy, and finds them inside arguments and results."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import google_crc32c
import mindspore as ms
import numpy as np

from layerglass.base.arrays import Array, dtype_name, numpy_dtype

_SAMPLE = 16


@functools.cache
def prepare() -> None:
    """Under NumPy 2, MindSpore's first reshape prints a long warning and fails. All later ones work."""
    if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
        with _quiet(), contextlib.suppress(SystemError):
            ms.Tensor([1.0]).reshape(1, 1)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    sys.stderr.flush()
    saved, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)  # Its C++ code writes there directly.
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(nowhere)


def to_array(tensor: Any) -> Array:
    """It may share the tensor's memory. MindSpore's own bfloat16 arrays need NumPy 1."""
    if tensor.dtype == ms.bfloat16:
        return np.asarray(tensor.astype(ms.float32).asnumpy()).astype(numpy_dtype("bfloat16"))
    return np.asarray(tensor.asnumpy())


def to_tensor(array: Array) -> Any:
    """A copy."""
    if dtype_name(array.dtype) == "bfloat16":
        return ms.Tensor(np.array(array, np.float32, order="C")).astype(ms.bfloat16)
    return ms.Tensor.from_numpy(np.array(array, order="C"))


def contents_key(array: Array) -> Hashable:
    flat = np.ascontiguousarray(array).reshape(-1)
    sample = flat[:: flat.size // _SAMPLE + 1].tobytes()
    return array.shape, array.dtype, google_crc32c.value(flat.view(np.uint8)), sample


def named_tensors(thing: Any, name: str = "") -> dict[str, Any]:
    """Named as other runtimes name their outputs."""
    if isinstance(thing, ms.Tensor):
        return {name or "output": thing}
    if isinstance(thing, Mapping):
        parts = [(str(key), part) for key, part in thing.items()]
    elif isinstance(thing, list | tuple):
        parts = list(zip(getattr(thing, "_fields", map(str, range(len(thing)))), thing, strict=True))
    else:
        parts = [(key, getattr(thing, key)) for key in getattr(type(thing), "__dataclass_fields__", ())]
    found: dict[str, Any] = {}
    for key, part in parts:
        found |= named_tensors(part, f"{name or 'output'}.{key}" if name or key.isdigit() else key)
    return found


def mapped(thing: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments, with each object of that kind changed."""
    if isinstance(thing, kind):
        return change(thing)
    if isinstance(thing, slice):
        return slice(*mapped((thing.start, thing.stop, thing.step), kind, change))
    if type(thing) is dict:
        return {key: mapped(part, kind, change) for key, part in thing.items()}
    return type(thing)(mapped(part, kind, change) for part in thing) if type(thing) in (list, tuple) else thing


def stored_tensors(model: Any) -> dict[str, Any]:
    """Each parameter, buffer and other tensor that the cells hold, once, by its dotted name."""
    found: dict[int, tuple[str, Any]] = {}
    for path, cell in model.cells_and_names():
        held = {**vars(cell), **getattr(cell, "_params_list", {}), **getattr(cell, "_buffers", {}), **cell._params}
        for key, thing in sorted(held.items(), key=lambda item: item[0] not in cell._params):
            if isinstance(thing, ms.Tensor | list | tuple):
                for name, tensor in named_tensors(thing, f"{path}.{key}".lstrip(".")).items():
                    found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def learns(tensor: Any) -> bool:
    return isinstance(tensor, ms.Parameter) and bool(tensor.requires_grad)
