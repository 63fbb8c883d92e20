"""The three text forms of ONNX: its own syntax, protobuf's text format, and JSON."""

from __future__ import annotations

import re
from pathlib import Path

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from layerglass.base.processes import ChildError, call_once
from layerglass.formats.contents import damaged, read_text
from layerglass.formats.onnx import native
from layerglass.formats.onnx.schema import pb
from layerglass.formats.protobuf import parse_text

_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)


def parse_model(path: Path) -> pb.ModelProto:
    text = read_text(path)
    code = _COMMENT.sub("", text).lstrip()
    try:
        if code.startswith("{"):
            return json_format.Parse(text, pb.ModelProto(), ignore_unknown_fields=True)
        if re.match(r"\w+\s*[:{]", code):
            return parse_text(text, pb.ModelProto())
        return pb.ModelProto.FromString(call_once(native.parse, text))
    except (json_format.Error, text_format.Error, ChildError, DecodeError, RecursionError) as error:
        raise damaged(path, "an ONNX model", error) from error
