"""A safetensors file, or the shards of one, as the tree of its tensors' names."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path, PureWindowsPath

import numpy as np
from safetensors import SafetensorError, safe_open

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.errors import LayerglassError
from layerglass.base.limits import LARGEST_TABLE
from layerglass.formats.contents import damaged, is_text, map_file, read_text
from layerglass.formats.name_tree import in_natural_order, name_tree
from layerglass.graph import Graph, Value

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
_SPELLED = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn"}


def read(path: Path) -> Graph:
    headers = {file: _header(file) for file in _files(path)}
    tensors = [value for values, _ in headers.values() for value in values]
    if len({value.name for value in tensors}) < len(tensors):  # Not shards, but several models in one folder.
        for file, (values, _) in headers.items():
            for value in values:
                value.name = f"{file.stem}.{value.name}"
    graph = name_tree(path.name, in_natural_order(tensors), {})
    graph.metadata = {f"header: {key}": fact for _, metadata in headers.values() for key, fact in metadata.items()}
    return graph


def mapped_arrays(path: Path) -> dict[str, Array]:
    """The tensors of one file, as views of it. Nothing is read until it is used."""
    values, data = _header(path)[0], map_file(path)
    start = 8 + int.from_bytes(data[:8], "little")
    entries, whole = json.loads(data[8:start]), np.frombuffer(data, np.uint8, offset=start)
    return {
        value.name: whole[slice(*entries[value.name]["data_offsets"])]
        .view(numpy_dtype(value.dtype or ""))
        .reshape(entries[value.name]["shape"])
        for value in values
    }


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        indexes = sorted(path.glob("*.safetensors.index.json"))
        if len(indexes) != 1:
            return sorted(file for file in path.iterdir() if file.suffix.lower() == ".safetensors")
        path = indexes[0]
    if path.suffix.lower() == ".safetensors" or not is_text(path):
        return [path]
    try:
        shards = sorted(set(json.loads(read_text(path, LARGEST_TABLE))["weight_map"].values()))
        if any(PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts for shard in shards):
            raise damaged(path, "a safetensors index", "it names a shard outside its folder")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged(path, "a safetensors index", error) from error
    return [path.parent / shard for shard in shards]


def _header(path: Path) -> tuple[list[Value], dict[str, str]]:
    try:
        with safe_open(path, "numpy") as file:
            tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            values = [Value(name, _dtype(t.get_dtype()), tuple(t.get_shape()), True) for name, t in tensors.items()]
            for value in values:
                value.load = functools.partial(_array, path, value.name)
            return values, file.metadata() or {}
    except (SafetensorError, OSError, ValueError) as error:
        raise damaged(path, "a safetensors file", error) from error


def _array(path: Path, name: str) -> Array:
    """From the file as it is now, since a map that was kept would end the process once the file is overwritten."""
    try:
        return mapped_arrays(path)[name]
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise LayerglassError(f"{path}: {name} is no longer in it, or it packs several numbers into a byte") from error


def _dtype(code: str) -> str:
    return _SPELLED.get(code) or re.sub(r"^(BF|[FIUC])(?=\d)", lambda kind: _KINDS[kind[0]], code).lower()
