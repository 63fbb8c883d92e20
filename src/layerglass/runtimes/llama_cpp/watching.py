"""Records a graph through llama.cpp's callback, in the child process."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from layerglass.runtimes.llama_cpp import abi
from layerglass.runtimes.llama_cpp.records import (
    OUTPUT,
    VIEWS,
    WRITES,
    Device,
    Extent,
    Memory,
    Operand,
    Operator,
    Record,
    Watched,
)


class GraphWatcher:
    def __init__(self, build: abi.Build, path: str) -> None:
        self._build, self._path = build, path
        self.callback = abi.Watcher(self._called)
        self._file: IO[bytes] | None = None
        self._failure: BaseException | None = None
        self._keep_all = True
        self._known: dict[int, Record] = {}
        self._contents: dict[int, Extent] = {}

    @contextlib.contextmanager
    def watching(self, keep_all: bool) -> Iterator[Watched]:
        """What it gives is complete after the block. Unless `keep_all`, only the last result is kept."""
        self._known, self._contents, self._failure, self._keep_all = {}, {}, None, keep_all
        watched = Watched([], self._contents)
        with Path(self._path).open("wb") as self._file:
            yield watched
        if self._failure:
            raise self._failure
        watched.records.extend(self._known.values())

    def _called(self, address: int, ask: bool, _: Any) -> bool:
        """Before a node runs, True asks to be called again after it."""
        if self._failure or not self._file or self._file.closed:
            return not ask
        try:
            if ask:
                return self._before(address)
            self._keep(address)
        except Exception as error:  # ctypes would only print it.
            self._failure = error
        return True

    def _before(self, address: int) -> bool:
        """Reads the inputs now, since the node may overwrite them."""
        node = self._record(address)
        assert node.operator
        if node.operator.name in VIEWS:
            return False
        is_write = node.operator.name in WRITES and node.memory is Memory.CACHE
        for source in filter(None, node.sources):
            record = self._known[source]
            is_input = record.operator is None and record.memory is Memory.COMPUTE
            if is_input or (record.memory is Memory.CACHE and not (is_write and record.root == node.root)):
                self._keep(source)
        # A write to the cache is shown by what is read from there, but it must have happened by then.
        return self._keep_all or is_write or node.name == OUTPUT

    def _record(self, address: int) -> Record:
        if address not in self._known:
            build, tensor = self._build, abi.Tensor.from_address(address)
            sources = tensor.src[:] if tensor.op else []
            while sources and not sources[-1]:
                sources.pop()
            sources = [0 if source == address else source or 0 for source in sources]  # A cast writes to itself.
            for source in filter(None, (*sources, tensor.view_src)):
                if (record := self._record(source)).operator is None and record.memory is Memory.COMPUTE:
                    self._keep(source)
            operator = None
            if tensor.op:
                name = build.ggml_op_desc(address).decode()
                device = None if name in VIEWS else self._device(address, sources)
                operator = Operator(tensor.op, name, bytes(tensor.op_params), tensor.flags, device)
            self._known[address] = Record(
                address,
                tensor.name.decode(errors="replace"),
                Operand(tensor.type, tuple(tensor.ne[::-1]), tuple(tensor.nb[::-1])),
                Memory(build.ggml_backend_buffer_get_usage(tensor.buffer)) if tensor.buffer else Memory.COMPUTE,
                operator,
                tuple(sources),
                tensor.view_src or address,
                tensor.view_offs,
            )
        return self._known[address]

    def _device(self, address: int, sources: list[int]) -> Device | None:
        """As the scheduler chooses: a library such as BLAS takes from the CPU what it can."""
        build = self._build
        buffers = [abi.Tensor.from_address(one).buffer for one in (address, *filter(None, sources))]
        if not all(buffers):
            return None
        kinds = list(map(build.ggml_backend_buffer_get_type, buffers))
        if not build.ggml_backend_buffer_is_host(buffers[0]):
            return build.devices.get(build.ggml_backend_buft_get_device(kinds[0]))
        for handle, device in build.devices.items():
            reads_them = device.kind == "library" and all(
                build.ggml_backend_dev_supports_buft(handle, x) for x in kinds
            )
            if reads_them and build.ggml_backend_dev_supports_op(handle, address):
                return device
        return next(device for device in build.devices.values() if device.kind == "cpu")

    def _keep(self, address: int) -> None:
        record, tensor = self._known.get(address), abi.Tensor.from_address(address)
        is_write = record and record.operator and record.operator.name in WRITES and record.memory is Memory.CACHE
        if address in self._contents or is_write or not tensor.buffer:
            return
        assert self._file
        size = self._build.ggml_nbytes(address)
        if self._build.ggml_backend_buffer_is_host(tensor.buffer):
            content = (ctypes.c_char * size).from_address(tensor.data)
        else:
            content = ctypes.create_string_buffer(size)
            self._build.ggml_backend_tensor_get(address, content, 0, size)
        self._contents[address] = Extent(self._path, self._file.tell(), size)
        self._file.write(content)
