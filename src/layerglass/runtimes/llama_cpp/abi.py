"""llama.cpp's C interface, in the child process.

Its structures change from build to build. So each is checked against what the build itself puts into it, and a
layout that does not fit is refused.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError, one_line
from layerglass.runtimes.llama_cpp.records import Device, Setup

_ROOM = 512
"""Structures that go by value are given more bytes than any build has used. The rest is ignored."""
_OBJECT_HEADER = 32
_ERROR_LEVEL = 4
_DEVICE_KINDS = {"CPU": "cpu", "BLAS": "library"}
_UNSET = struct.pack("i", -1)
_OVERRIDES_AT, _GPU_LAYERS_AT = 56, 16

Watcher = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
_Logger = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
ToFloat = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("type", c_int32), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4), ("op", c_int32)),
        *(("op_params", ctypes.c_ubyte * 64), ("flags", c_int32), ("src", c_void_p * 10), ("view_src", c_void_p)),
        *(("view_offs", c_size_t), ("data", c_void_p), ("name", c_char * 64), ("extra", c_void_p), ("_", c_char * 8)),
    )


class TypeTraits(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("block", c_int64), ("interleave", c_int64), ("block_bytes", c_size_t)),
        *(("is_quantized", c_bool), ("to_float", c_void_p)),
    )


class ContextSize(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Batch(ctypes.Structure):
    _fields_ = (
        *(("count", c_int32), ("tokens", c_void_p), ("between", c_void_p * 4), ("logits", c_void_p)),
        ("later", c_void_p * 8),
    )


class Override(ctypes.Structure):
    _fields_ = (("tag", c_int32), ("key", c_char * 128), ("value", c_int64 * 16))


class Parameters(ctypes.Structure):
    _fields_ = (("words", c_int64 * (_ROOM // 8)),)


_P, _I, _S = c_void_p, c_int32, c_size_t
# The result, then the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "llama_log_set": (None, _Logger, _P),
    "llama_backend_init": (None,),
    "llama_model_default_params": (Parameters,),
    "llama_context_default_params": (Parameters,),
    "llama_model_load_from_file": (_P, c_char_p, Parameters),
    "llama_model_free": (None, _P),
    "llama_model_get_vocab": (_P, _P),
    "llama_model_has_encoder": (c_bool, _P),
    "llama_vocab_n_tokens": (_I, _P),
    "llama_init_from_model": (_P, _P, Parameters),
    "llama_free": (None, _P),
    "llama_set_n_threads": (None, _P, _I, _I),
    "llama_batch_init": (Batch, _I, _I, _I),
    "llama_batch_free": (None, Batch),
    "llama_decode": (_I, _P, Batch),
    "llama_get_logits": (_P, _P),
    "ggml_init": (_P, ContextSize),
    "ggml_free": (None, _P),
    "ggml_tensor_overhead": (_S,),
    "ggml_graph_overhead": (_S,),
    "ggml_new_tensor_1d": (_P, _P, _I, c_int64),
    "ggml_view_1d": (_P, _P, _P, c_int64, _S),
    "ggml_set_name": (_P, _P, c_char_p),
    "ggml_op_desc": (c_char_p, _P),
    "ggml_nbytes": (_S, _P),
    "ggml_get_type_traits": (POINTER(TypeTraits), _I),
    "ggml_new_graph": (_P, _P),
    "ggml_build_forward_expand": (None, _P, _P),
    "ggml_backend_load_all": (None,),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_dev_count": (_S,),
    "ggml_backend_dev_get": (_P, _S),
    "ggml_backend_dev_name": (c_char_p, _P),
    "ggml_backend_dev_init": (_P, _P, c_char_p),
    "ggml_backend_dev_backend_reg": (_P, _P),
    "ggml_backend_dev_supports_op": (c_bool, _P, _P),
    "ggml_backend_dev_supports_buft": (c_bool, _P, _P),
    "ggml_backend_reg_get_proc_address": (_P, _P, c_char_p),
    "ggml_backend_buft_get_device": (_P, _P),
    "ggml_backend_buffer_get_type": (_P, _P),
    "ggml_backend_buffer_get_usage": (_I, _P),
    "ggml_backend_buffer_is_host": (c_bool, _P),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_alloc_ctx_tensors": (_P, _P, _P),
    "ggml_backend_tensor_get": (None, _P, _P, _S, _S),
    "ggml_backend_tensor_set": (None, _P, _P, _S, _S),
    "ggml_backend_graph_compute": (_I, _P, _P),
}


@functools.cache
def load(library: str) -> Build:
    return Build(Path(library))


class Build:
    """Has each of the library's functions as an attribute."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.errors: list[str] = []
        """What the library has logged as errors."""
        os.environ["GGML_NO_BACKTRACE"] = "1"  # Else a failed assertion starts a debugger.
        os.environ.setdefault("KMP_BLOCKTIME", "1")  # Idle threads would spin while the parent computes.
        try:
            libraries = [ctypes.CDLL(str(path))]
            if path.suffix == ".dll":  # Windows does not look for a name in a library's dependencies.
                libraries += [ctypes.CDLL(str(path.with_name(name))) for name in ("ggml.dll", "ggml-base.dll")]
        except OSError as error:
            raise LayerglassError(f"{path}: it does not load ({one_line(error)}); check the build") from error
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = next((getattr(library, name) for library in libraries if hasattr(library, name)), None)
            if function is None:
                raise self.unknown(f"it has no {name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self._logger = _Logger(self._log)
        self.llama_log_set(self._logger, None)
        self._check_tensor()
        self._check_batch()
        self.devices = self._devices()
        self.llama_backend_init()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(name)

    def unknown(self, what: str) -> LayerglassError:
        return LayerglassError(
            f"{self.path}: layerglass does not know this build of llama.cpp ({what}); "
            "upgrade layerglass, or use a build from 6191 to 9222"
        )

    def _log(self, level: int, text: bytes, _: Any) -> None:
        if level == _ERROR_LEVEL:
            self.errors.append(text.decode(errors="replace"))

    def _devices(self) -> dict[int, Device]:
        """A build may keep its back ends in libraries of their own."""
        for folder in (self.path.parent, self.path.parent.parent / "bin"):
            if not self.ggml_backend_dev_count():
                self.ggml_backend_load_all_from_path(os.fsencode(folder))
        if not self.ggml_backend_dev_count():
            os.chdir(self.path.parent)  # The search includes the current folder, which may hold a stranger's files.
            self.ggml_backend_load_all()
        handles = map(self.ggml_backend_dev_get, range(self.ggml_backend_dev_count()))
        names = {handle: self.ggml_backend_dev_name(handle).decode() for handle in handles}
        return {handle: Device(name, _DEVICE_KINDS.get(name, "gpu")) for handle, name in names.items()}

    def _check_tensor(self) -> None:
        if self.ggml_tensor_overhead() != ctypes.sizeof(Tensor) + _OBJECT_HEADER:
            raise self.unknown("ggml_tensor has another size")
        context = self.ggml_init(ContextSize(1 << 16, None, False))
        whole = self.ggml_new_tensor_1d(context, 1, 7)
        view = Tensor.from_address(self.ggml_set_name(self.ggml_view_1d(context, whole, 3, 4), b"view"))
        found = view.type, view.ne[:], view.nb[:], view.op_params[0], view.src[0], view.view_src, view.view_offs
        fits = (*found, view.name) == (1, [3, 1, 1, 1], [2, 6, 6, 6], 4, whole, whole, 4, b"view")
        self.ggml_free(context)
        if not fits:
            raise self.unknown("ggml_tensor has other fields")

    def _check_batch(self) -> None:
        batch = self.llama_batch_init(1, 0, 1)
        if not (batch.tokens and batch.logits and [bool(x) for x in batch.between] == [False, True, True, True]):
            raise self.unknown("llama_batch has other fields")
        self.llama_batch_free(batch)

    def model_parameters(self, setup: Setup, overrides: ctypes.Array[Override]) -> Parameters:
        parameters = self.llama_model_default_params()
        if setup.only_cpu or setup.overrides:
            if not is_known_model_layout(bytes(parameters)):
                raise self.unknown("llama_model_params has other fields")
            struct.pack_into("P", parameters, _OVERRIDES_AT, ctypes.addressof(overrides))
        if setup.only_cpu:
            self._no_devices = c_void_p()
            struct.pack_into("P", parameters, 0, ctypes.addressof(self._no_devices))
            struct.pack_into("i", parameters, _GPU_LAYERS_AT, 0)
        return parameters

    def context_parameters(self, setup: Setup, length: int, watcher: Any) -> Parameters:
        """A watched call is one graph, however many tokens it has."""
        parameters = self.llama_context_default_params()
        if (places := context_layout(bytes(parameters))) is None:
            raise self.unknown("llama_context_params has other fields")
        _, batch, at_once = struct.unpack_from("3I", parameters)
        room = length + -length % 256
        struct.pack_into("3I", parameters, 0, room, max(batch, room), room if watcher else at_once)
        struct.pack_into("P", parameters, places[0], ctypes.cast(watcher, c_void_p).value or 0)
        if setup.flash_attention is not None:
            struct.pack_into(places[2], parameters, places[1], setup.flash_attention)
        return parameters


def is_known_model_layout(defaults: bytes) -> bool:
    """Two pointers, the layers on the GPU, two more numbers, four pointers up to `kv_overrides`, and two switches."""
    return struct.unpack_from("2P4x2i4P2B", defaults) == (0, 0, 1, 0, 0, 0, 0, 0, 0, 1)


def context_layout(defaults: bytes) -> tuple[int, int, str] | None:
    """Where `cb_eval` lies, where flash attention is switched, and the format of that switch."""
    # `defrag_thold` is followed by the callback and its data, the cache's two types, and the callback to abort.
    tail = bytes(16) + struct.pack("2i", 1, 1) + bytes(16)
    places = [at for at in range(32, _ROOM // 2, 8) if defaults.startswith(tail, at)]
    if struct.unpack_from("4I", defaults) != (512, 2048, 512, 1) or not places:
        return None
    callback, enums = places[0], defaults.find(_UNSET * 3)
    threshold = defaults.rfind(struct.pack("f", -1), 0, callback)
    # Eight numbers for the rotary embedding and the cache lie between the enums and the callback.
    count = (threshold - 28 - enums) / 4
    if callback - threshold not in (4, 8) or enums < 0 or count not in (3, 4):
        return None
    return (callback, enums + 12, "i") if count == 4 else (callback, callback + len(tail) + 2, "?")


def override_list(overrides: Sequence[tuple[str, Any]]) -> ctypes.Array[Override]:
    """It ends with an empty key."""
    entries = (Override * (len(overrides) + 1))()
    for entry, (key, value) in zip(entries, overrides, strict=False):
        entry.tag, entry.key = (int, float, bool, str).index(type(value)), key.encode()
        packed = value.encode() if isinstance(value, str) else value
        struct.pack_into(("q", "d", "?", "127s")[entry.tag], entry.value, 0, packed)
    return entries
