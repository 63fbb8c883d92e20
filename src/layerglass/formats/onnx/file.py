"""An open ONNX file: its structure in memory, its weights mapped and read on demand."""

from __future__ import annotations

import os
from mmap import mmap
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from layerglass.base.errors import LayerglassError, one_line
from layerglass.formats.contents import damaged, map_file
from layerglass.formats.onnx.schema import DTYPES, pb
from layerglass.formats.onnx.wire import THIS_FILE, without_large_tensors

if TYPE_CHECKING:
    from layerglass.base.arrays import Array

LISTED = {"float32": "float_data", "int64": "int64_data", **dict.fromkeys(("int8", "uint8", "int32"), "int32_data")}
_PLAIN = {"bool", "float16", "float32", "float64"} | {f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}


class OnnxFile:
    def __init__(self, path: Path, proto: pb.ModelProto | None = None) -> None:
        """`proto` stands in for the contents of a file that is not in the binary form."""
        self.path = path
        self._mapped: dict[str, mmap] = {}
        self._written: dict[str, tuple[Path, os.stat_result]] = {}
        if proto is None:
            self._map(THIS_FILE, path, "check the path")
        try:
            self.proto = proto or pb.ModelProto.FromString(without_large_tensors(self._mapped[THIS_FILE]))
        except DecodeError as error:
            raise self._unreadable(one_line(error)) from error
        if not self.proto.graph.output:
            raise self._unreadable("it has no graph with outputs")
        if not self.proto.opset_import and self.proto.ir_version >= 3:
            raise self._unreadable("it names no opset")

    def array(self, tensor: pb.TensorProto) -> Array:
        """The tensor's values; for the usual dtypes, a read-only view of the file."""
        import numpy as np  # A model can be described without it.

        external = tensor.data_location == pb.TensorProto.EXTERNAL
        data = self._external_bytes(tensor) if external else tensor.raw_data
        try:
            if data and DTYPES.get(tensor.data_type) in _PLAIN:
                count = int(np.prod(tensor.dims, dtype=np.int64))
                return np.frombuffer(data, DTYPES[tensor.data_type], count).reshape(tuple(tensor.dims))
            if listed := LISTED.get(DTYPES.get(tensor.data_type, "")):  # Quantizers store their scales so.
                return np.array(getattr(tensor, listed), DTYPES[tensor.data_type]).reshape(tuple(tensor.dims))
            from onnx import numpy_helper

            if external:
                tensor = pb.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise self._unreadable(f"tensor {tensor.name!r}: {one_line(error)}") from error

    def _external_bytes(self, tensor: pb.TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", THIS_FILE)
        if location not in self._mapped:
            # Links are followed, since a Hugging Face cache is made of them; only the written path must stay inside.
            written = PureWindowsPath(location)
            if written.anchor or "\0" in location or ".." in written.parts:
                raise LayerglassError(
                    f"{self.path}: its weights are at {location!r}, outside the model's folder; save them beside it"
                )
            weights = self.path.parent / written.as_posix()
            self._map(location, weights, f"it holds the weights of {self.path}")
        self._check_unchanged(location)
        data = memoryview(self._mapped[location])
        try:
            offset = int(entries.get("offset", 0))
            end = offset + int(entries.get("length", len(data) - offset))
        except ValueError as error:
            raise self._unreadable(f"tensor {tensor.name!r}: {one_line(error)}") from error
        if not 0 <= offset <= end <= len(data):
            raise LayerglassError(
                f"{self.path.parent / location}: the weights end before {tensor.name!r}; copy or export the file again"
            )
        return data[offset:end]

    def _map(self, location: str, path: Path, remedy: str) -> None:
        self._mapped[location] = map_file(path, remedy)
        self._written[location] = path.absolute(), path.stat()

    def _check_unchanged(self, location: str) -> None:
        """An export writes over the old file. Its map would then give other weights, or end the process by SIGBUS."""
        path, then = self._written[location]
        try:
            now = path.stat()
        except OSError:  # The map outlives a file that is removed, as it does one that another is renamed onto.
            return
        if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise LayerglassError(f"{path}: it has changed since it was opened; open it again")

    def _unreadable(self, reason: str) -> LayerglassError:
        return damaged(self.path, "an ONNX model", reason)
