"""Protobuf files have no magic number. Their formats are told apart by the fields that they start with."""

from __future__ import annotations

import itertools
import re
from mmap import mmap
from typing import Any

from google.protobuf.message import DecodeError

from layerglass.base.backports import possessive
from layerglass.formats.contents import head, is_text, map_file
from layerglass.formats.wire import long_fields

_Fields = dict[int, tuple[int, int]]

_COMMENTS_AND_STRINGS = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?""")
_FIELD_NAME = possessive(r"\b(\w++)\s*+[:{<]")
_OPERATOR = re.compile(rb"[A-Za-z_][\w>.]*")
_FIELDS_LOOKED_AT = 200


def text_fields(model: Any) -> set[str]:
    """The names of the fields near the start of a file in protobuf's text format."""
    if not is_text(model):
        return set()
    text = head(model).decode("utf-8-sig", errors="ignore")
    return set(_FIELD_NAME.findall(_COMMENTS_AND_STRINGS.sub(" ", text)))


def binary_message(model: Any) -> str | None:
    """One of "onnx", "caffe", and TensorFlow's "GraphDef", "MetaGraphDef" and "SavedModel"."""
    if not head(model) or is_text(model):
        return None
    data = map_file(model)
    outer = _fields(data, (0, len(data)))
    second = _fields(data, outer.get(2))
    # Each of these messages holds the next as its field 2.
    for name, fields in (("SavedModel", _fields(data, second.get(2))), ("MetaGraphDef", second), ("GraphDef", outer)):
        node = _fields(data, fields.get(1))
        if 1 in node and 2 in node and _OPERATOR.fullmatch(data[slice(*node[2])][:256]):
            return name
    if 7 in outer and 1 not in outer and 100 not in outer:  # ONNX has its graph there, and a number as field 1.
        return "onnx"
    if 100 in outer or {3, 4} <= second.keys():  # A current layer, or the top and the name of a V1 layer.
        return "caffe"
    return None


def _fields(data: mmap, extent: tuple[int, int] | None) -> _Fields:
    """Where the first payload of each field lies, leaving out numbers. Empty if `extent` is no message."""
    fields: _Fields = {}
    try:
        for number, _, start, end in itertools.islice(long_fields(data, *extent or (0, 0), 0), _FIELDS_LOOKED_AT):
            fields.setdefault(number, (start, end))
    except DecodeError:
        return {}
    return fields
