"""Runs one operator and unpacks weights with the build's own code, in the child process."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from layerglass.base.arrays import Array
from layerglass.formats.gguf.file import TensorType
from layerglass.runtimes.llama_cpp import abi
from layerglass.runtimes.llama_cpp.records import Extent, Operand, Operator

_CHUNK = 1 << 17
"""The elements to unpack at a time, so that they stay in the processor's cache."""


class Computer:
    def __init__(self, library: str, threads: int) -> None:
        self._build, self._threads = abi.load(library), threads
        self._backends: dict[str, int] = {}

    def compute(
        self, operator: Operator, result: Operand, sources: Sequence[tuple[Operand, Array | Extent] | None]
    ) -> Array:
        """On the device that ran it before. Tensors go both ways as the bytes that their strides span."""
        build, backend = self._build, self._backend(operator.device.name if operator.device else "CPU")
        room = (len(sources) + 2) * build.ggml_tensor_overhead() + build.ggml_graph_overhead()
        with contextlib.ExitStack() as cleanup:
            context = build.ggml_init(abi.ContextSize(room, None, True))
            cleanup.callback(build.ggml_free, context)
            addresses = [self._tensor(context, source[0]) if source else None for source in sources]
            node = abi.Tensor.from_address(made := self._tensor(context, result))
            node.op, node.flags = operator.code, operator.flags
            node.op_params[:], node.src[: len(sources)] = operator.parameters, addresses
            if not (buffer := build.ggml_backend_alloc_ctx_tensors(context, backend)):
                raise MemoryError("llama.cpp has no room for a step")
            cleanup.callback(build.ggml_backend_buffer_free, buffer)
            for address, source in zip(addresses, sources, strict=True):
                if address and source:
                    self._fill(address, source[1])
            build.ggml_build_forward_expand(graph := build.ggml_new_graph(context), made)
            if status := build.ggml_backend_graph_compute(backend, graph):
                raise RuntimeError(f"{operator.name} gives the status {status}")
            content = np.empty(build.ggml_nbytes(made), np.uint8)
            build.ggml_backend_tensor_get(made, content.ctypes.data, 0, content.size)
            return content

    def _backend(self, name: str) -> int:
        if name not in self._backends:
            build = self._build
            handle = next(handle for handle, device in build.devices.items() if device.name == name)
            self._backends[name] = backend = build.ggml_backend_dev_init(handle, None)
            registry = build.ggml_backend_dev_backend_reg(handle)
            if address := build.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads"):
                ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(address)(backend, self._threads)
        return self._backends[name]

    def _tensor(self, context: int, operand: Operand) -> int:
        address = self._build.ggml_new_tensor_1d(context, 0, 1)
        tensor = abi.Tensor.from_address(address)
        tensor.type, tensor.ne[:], tensor.nb[:] = operand.code, operand.shape[::-1], operand.strides[::-1]
        return address

    def _fill(self, address: int, content: Array | Extent) -> None:
        if isinstance(content, Extent):
            content = np.memmap(content.path, np.uint8, "r", content.offset, content.size)
        if content.nbytes != self._build.ggml_nbytes(address):
            raise ValueError("a tensor has another size than its layout")
        self._build.ggml_backend_tensor_set(address, content.ctypes.data, 0, content.nbytes)

    def dequantize(self, code: int, kind: TensorType, packed: Extent, path: str) -> None:
        """Writes the weight as float32 to the start of the file at `path`."""
        traits = self._build.ggml_get_type_traits(code).contents
        if (traits.block, traits.block_bytes) != kind[1:] or not traits.to_float:
            raise self._build.unknown(f"it does not unpack {kind.name} as the gguf package describes it")
        to_float, numbers = abi.ToFloat(traits.to_float), np.empty(_CHUNK, np.float32)
        with Path(packed.path).open("rb") as source, Path(path).open("r+b") as target:
            source.seek(packed.offset)
            for start in range(0, packed.size, kind.size(_CHUNK)):
                blocks = source.read(min(kind.size(_CHUNK), packed.size - start))
                count = len(blocks) // kind.block_bytes * kind.block
                to_float(blocks, numbers.ctypes.data, count)
                target.write(numbers[:count].data)
