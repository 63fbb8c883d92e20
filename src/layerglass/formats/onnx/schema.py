"""ONNX's protobuf messages and element types.

Importing the `onnx` package costs as much as loading and running a small model, so only its generated
messages are loaded here. They are the same classes that `import onnx` gives.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message


def _messages_alone() -> ModuleType:
    package = importlib.util.find_spec("onnx")
    assert package is not None
    spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", package.submodule_search_locations)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _messages_alone()

__all__ = ["DTYPES", "ELEMENT_TYPES", "declare_tensor", "pb", "strict_model"]

_NUMPY_SPELLING = {"float": "float32", "double": "float64"}


def _spelled(name: str) -> str:
    name = name.lower().replace("float8e", "float8_e").replace("float4e", "float4_e")
    return _NUMPY_SPELLING.get(name, name)


DTYPES = {code: _spelled(name) for name, code in pb.TensorProto.DataType.items() if code}
ELEMENT_TYPES = {name: code for code, name in DTYPES.items()}


def declare_tensor(info: pb.ValueInfoProto, element_type: int, shape: Iterable[object]) -> None:
    """Give `info` a tensor type. Each size that is not a number is left unknown."""
    tensor = info.type.tensor_type
    tensor.elem_type = element_type
    tensor.shape.SetInParent()  # A scalar has a shape too.
    for size in shape:
        tensor.shape.dim.add(dim_value=size if isinstance(size, int) else None)


@functools.cache
def strict_model() -> type[Message]:
    """ModelProto, but refusing a name that is not UTF-8. ONNX's own class would hand it over as bytes."""
    file = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    file.syntax = "proto3"
    for field in (field for message in file.message_type for field in message.field if field.name == "doc_string"):
        field.type = field.TYPE_BYTES
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))
