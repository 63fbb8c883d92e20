"""Nested training state as JSON and a flat set of arrays, so that loading it runs no code."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.training.payloads import as_array, is_torch

_STORABLE = ("bool", "int", "uint", "float16", "float32", "float64", "bfloat16")
_SEQUENCES: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "set": set}


def pack(state: Any) -> tuple[Any, dict[str, Array]]:
    """Every node of the tree is a JSON scalar, or a list that starts with its kind."""
    arrays: dict[str, Array] = {}
    names: dict[Any, str] = {}

    def stored(thing: Any, path: str) -> list[Any]:
        same: Any = id(thing)
        if is_torch(thing) and str(thing.layout) == "torch.strided" and thing.numel():
            if type(thing).__name__ == "DTensor":
                raise TypeError(f"{path} is sharded; use torch.distributed.checkpoint")
            same = thing.data_ptr(), thing.shape, thing.stride(), thing.dtype, thing.device  # Tied weights.
        array = None if same in names else np.require(as_array(thing), requirements="C")
        if array is not None:
            while path in arrays:
                path += "_"
            storable = array.dtype.name.startswith(_STORABLE)
            arrays[path] = array if storable else array.reshape(-1).view(np.uint8)
            if not isinstance(same, int):
                names[same] = path
        dtype = str(thing.dtype).removeprefix("torch.")
        kind = "torch" if is_torch(thing) else "number" if isinstance(thing, np.generic) else "numpy"
        return [kind, names.get(same, path), dtype, list(thing.shape)]

    def packed(thing: Any, path: str) -> Any:
        if hasattr(thing, "dtype") and hasattr(thing, "shape"):
            return stored(thing, path)
        if isinstance(thing, float):
            return ["float", thing.hex()]
        if thing is None or isinstance(thing, int | str):
            return thing
        if isinstance(thing, bytes):
            return ["bytes", thing.hex()]
        if isinstance(thing, Mapping):
            items = [[packed(key, path), packed(item, f"{path}.{key}".lstrip("."))] for key, item in thing.items()]
            if isinstance(thing, collections.Counter):
                return ["counter", items]
            # A module's state names the version of each layer's code in an attribute.
            return ["dict", items, packed(getattr(thing, "_metadata", None), path)]
        if isinstance(thing, list | tuple | set):
            kind = "tuple" if isinstance(thing, tuple) else "set" if isinstance(thing, set) else "list"
            return [kind, [packed(item, f"{path}.{at}") for at, item in enumerate(thing)]]
        raise TypeError(f"{path} is a {type(thing).__name__}, which only a pickle could hold")

    return packed(state, ""), arrays


def unpack(tree: Any, read: Callable[[str], Array]) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, content, *more = tree
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](unpack(item, read) for item in content)
    if kind in ("float", "bytes"):
        return float.fromhex(content) if kind == "float" else bytes.fromhex(content)
    if kind in ("dict", "counter"):
        items = {unpack(key, read): unpack(item, read) for key, item in content}
        if kind == "counter" or more[0] is None:
            return collections.Counter(items) if kind == "counter" else items
        versioned = collections.OrderedDict(items)
        vars(versioned)["_metadata"] = unpack(more[0], read)
        return versioned
    array = read(content).reshape(-1).view(numpy_dtype(more[0])).reshape(more[1])
    if kind == "torch":
        from layerglass.formats.pytorch.tensors import to_tensor

        return to_tensor(array).clone()  # PyTorch's own memory is aligned, which some kernels' rounding depends on.
    return array[()] if kind == "number" else array


def array_readers(tree: Any, read: Callable[[str], Array], path: str = "") -> Iterator[tuple[str, Callable[[], Array]]]:
    """For each array in the tree, its dotted name and a function that reads it as NumPy's."""
    kind, content, *more = tree if isinstance(tree, list) else (None, [])
    if kind in ("torch", "numpy", "number"):
        yield path, lambda: unpack(["numpy", content, *more], read)
    elif kind == "dict" or kind in _SEQUENCES:
        for key, item in content if kind == "dict" else enumerate(content):
            yield from array_readers(item, read, f"{path}.{key}".lstrip("."))
