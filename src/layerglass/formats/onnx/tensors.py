"""A tensor of an ONNX file, read when it is asked for."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import Any

from layerglass.formats.onnx.file import LISTED, OnnxFile
from layerglass.formats.onnx.schema import DTYPES, pb
from layerglass.graph.literals import ListingLoader

_CODES = {"float32": "f", "float16": "e", "int64": "q", "int32": "i", "int8": "b", "uint8": "B", "bool": "?"}


@dataclass(slots=True, eq=False)
class StoredTensor(ListingLoader):
    file: OnnxFile
    proto: pb.TensorProto

    def __call__(self) -> Any:
        return self.file.array(self.proto)

    def listed(self) -> Any | None:
        dtype, shape, data = DTYPES.get(self.proto.data_type, ""), self.proto.dims, self.proto.raw_data
        if len(shape) > 1 or dtype not in _CODES:
            return None
        layout = f"<{math.prod(shape)}{_CODES[dtype]}"
        if len(data) == struct.calcsize(layout):
            numbers = list(struct.unpack(layout, data))
        else:
            numbers = list(getattr(self.proto, LISTED[dtype])) if dtype in LISTED and not data else []
        return None if len(numbers) != math.prod(shape) else numbers if shape else numbers[0]
