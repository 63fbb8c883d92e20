"""A GGUF file as its metadata and the tree of its tensors' names. The file holds no graph: llama.cpp builds that."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import gguf

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError, one_line
from layerglass.formats.gguf.file import GgufFile, LongList, StoredTensor
from layerglass.formats.name_tree import in_natural_order, name_tree
from layerglass.graph import Graph, Value

_LONGEST_TEXT = 120


def read(path: Path) -> Graph:
    file = GgufFile(path)
    graph = name_tree(path.name, in_natural_order(map(_value, file.tensors.values())), {})
    graph.metadata = {f"header: {key}": _shown(key, value) for key, value in file.metadata.items()}
    return graph


def _value(tensor: StoredTensor) -> Value:
    kind = tensor.type
    if kind.dtype:
        return Value(tensor.name, kind.dtype, tensor.shape, True, tensor.array)
    stored = {"block": kind.block, "bits": 8 * kind.block_bytes / kind.block}
    return Value(tensor.name, kind.name, tensor.shape, True, functools.partial(_numbers, tensor), quantization=stored)


def _numbers(tensor: StoredTensor) -> Array:
    try:
        return gguf.dequantize(tensor.array(), gguf.GGMLQuantizationType(tensor.code))
    except NotImplementedError as error:
        raise LayerglassError(
            f"{tensor.path}: the gguf package cannot unpack {tensor.type.name}; upgrade it"
        ) from error


def _shown(key: str, value: Any) -> str:
    if isinstance(value, LongList):
        return f"a list of {value.length:,}"
    if key == "general.file_type" and value in list(gguf.LlamaFileType):
        return gguf.LlamaFileType(value).name.partition("_")[2]
    return one_line(str(value) or '""', _LONGEST_TEXT)
