"""Reads the tensor in a `torch.save` file without PyTorch, and without running anything that the file names."""

from __future__ import annotations

import io
import pickle
import pickletools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.errors import LayerglassError
from layerglass.base.limits import LARGEST_PICKLE, check_memory, check_size
from layerglass.formats.contents import damaged

_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64",
    "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool", "Untyped": "uint8",
    "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip
_MOST_REUSES = 16
_NEWER_DTYPES = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


def read_tensor(folder: Path, name: str) -> Array | None:
    """None if the file is missing, since dumps are often copied in part."""
    try:
        path = (folder / name).resolve()
        inside = path.is_relative_to(folder.parent.resolve() / folder.name) and "\\" not in name
    except (OSError, ValueError, RuntimeError):
        inside = False
    if not inside:
        raise LayerglassError(f"{folder}: the tensor {name!r} lies outside this folder; put the files themselves there")
    try:
        if not path.is_file():
            return None
        if path.suffix.lower() == ".npy":  # MindSpore's dumps.
            return np.load(path, allow_pickle=False)
        with zipfile.ZipFile(path) as archive:
            check_memory(path, sum(entry.file_size for entry in archive.infolist()))
            tensor = _TensorUnpickler(archive).load()
    except LayerglassError:
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise damaged(path, "a plain tensor", error) from error
    if not isinstance(tensor, _Tensor):
        raise damaged(path, "a plain tensor", f"it holds a {type(tensor).__name__}")
    check_memory(path, tensor.array.nbytes)  # Strides may repeat a few stored elements.
    return tensor.array


class _Sealed:
    """A pickle may set the state of whatever it has been handed, so it is handed nothing that allows this."""

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError("it changes an object")


class _Tensor(_Sealed):
    def __init__(self, array: Array) -> None:
        self.array = array


class _Builder(_Sealed):
    def __init__(self, build: Callable[..., Any]) -> None:
        self._build = build

    def __call__(self, *arguments: Any) -> Any:
        return self._build(*arguments)


def _dtype(name: str) -> np.dtype[Any]:
    if name not in (*_STORAGES.values(), *_NEWER_DTYPES):
        raise pickle.UnpicklingError("its dtype is unknown")
    return numpy_dtype(name)


def _view(storage: _Tensor, offset: int, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    dtype = _dtype(rest[2]) if len(rest) > 2 and isinstance(rest[2], str) else storage.array.dtype
    # NumPy checks that the view lies within the buffer.
    steps = [stride * dtype.itemsize for stride in strides]
    return _Tensor(np.ndarray(shape, dtype, storage.array.view(np.uint8), offset * dtype.itemsize, steps))


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_tensor_v3": _view,
    # The last argument is the format that it had on the NPU. Its elements are stored in the plain order.
    "torch_npu.utils.storage._rebuild_npu_tensor": lambda *arguments: _view(*arguments[:6]),
    "torch_npu.npu._format.Format": lambda code: code,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "collections.OrderedDict": lambda: {},
}


def _bounded(pickled: bytes) -> bytes:
    """The unpickler allocates whatever length or memo slot it is told to, and each reuse can double an object."""
    reuses = 0
    for operation, argument, _ in pickletools.genops(pickled):
        reuses += operation.name.endswith(("GET", "DUP"))
        if reuses > _MOST_REUSES or (operation.name.endswith("PUT") and int(argument or 0) > len(pickled)):
            raise pickle.UnpicklingError("it describes more than one tensor")
    return pickled


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        (entry,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        check_size(archive.filename, archive.getinfo(entry).file_size, LARGEST_PICKLE)
        super().__init__(io.BytesIO(_bounded(archive.read(entry))))
        self._archive = archive
        self._prefix = entry.removesuffix("data.pkl")
        order = f"{self._prefix}byteorder"
        self._swapped = order in archive.namelist() and archive.read(order) == b"big"

    def find_class(self, module: str, name: str) -> Any:
        if build := _BUILDERS.get(f"{module}.{name}"):
            return _Builder(build)
        if module in ("torch", "torch.storage") and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        if module == "torch" and name in _NEWER_DTYPES:
            return name
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not loaded")

    def persistent_load(self, pid: Any) -> _Tensor:
        _, dtype, key, *_ = pid
        array = np.frombuffer(self._archive.read(f"{self._prefix}data/{key}"), _dtype(dtype))
        return _Tensor(array.byteswap() if self._swapped else array)
