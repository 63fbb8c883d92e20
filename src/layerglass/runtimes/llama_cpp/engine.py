"""A model in llama.cpp, in the child process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError, one_line
from layerglass.runtimes.llama_cpp import abi
from layerglass.runtimes.llama_cpp.records import Setup, Watched
from layerglass.runtimes.llama_cpp.watching import GraphWatcher

_MADV_DONTNEED = 4


class Engine:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._build = build = abi.load(setup.library)
        self._context: int | None = None
        self._watcher: GraphWatcher | None = None
        self._overrides = abi.override_list(setup.overrides)
        build.errors.clear()
        parameters = build.model_parameters(setup, self._overrides)
        self._model = build.llama_model_load_from_file(os.fsencode(setup.model), parameters)
        if not self._model:
            raise LayerglassError(
                f"{setup.model}: llama.cpp does not load it ({self._first_error()}); "
                "convert it again, or use another build"
            )
        weakref.finalize(self, build.llama_model_free, self._model).atexit = False
        self._vocabulary = build.llama_vocab_n_tokens(build.llama_model_get_vocab(self._model))
        _release_pages()
        if build.llama_model_has_encoder(self._model):
            raise LayerglassError(f"{setup.model}: it has an encoder; layerglass runs GGUF models that only decode")

    def _first_error(self) -> str:
        text = self._build.errors[0].partition(": ")[2] if self._build.errors else ""
        return one_line(text.removeprefix("error loading model: ") or "it gives no reason")

    def vocabulary(self) -> int:
        return self._vocabulary

    def start(self, length: int, watch_into: str | None) -> None:
        """An empty cache. With `watch_into`, each call writes its tensors to that file."""
        self.stop()
        build = self._build
        build.errors.clear()
        self._watcher = GraphWatcher(build, watch_into) if watch_into else None
        parameters = build.context_parameters(self._setup, length, self._watcher and self._watcher.callback)
        self._context = build.llama_init_from_model(self._model, parameters)
        if not self._context:
            raise RuntimeError(f"it makes no context ({self._first_error()})")
        build.llama_set_n_threads(self._context, self._setup.threads, self._setup.threads)

    def stop(self) -> None:
        context, self._context = self._context, None
        if context:
            self._build.llama_free(context)
            _release_pages()

    def decode(self, tokens: Sequence[int]) -> Array:
        """The logits of every token."""
        logits = ctypes.cast(self._decode(tokens), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(logits, (1, len(tokens), self._vocabulary)).copy()

    def watch(self, tokens: Sequence[int], keep_all: bool) -> Watched:
        assert self._watcher
        with self._watcher.watching(keep_all) as watched:
            self._decode(tokens)
        return watched

    def _decode(self, tokens: Sequence[int]) -> Any:
        if not self._context:
            raise RuntimeError("its cache was lost in a crash")
        self._build.errors.clear()
        ids, wanted = np.array(tokens, np.int32), np.ones(len(tokens), np.int8)
        batch = abi.Batch(len(ids), ids.ctypes.data, logits=wanted.ctypes.data)
        if status := self._build.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gives the status {status} ({self._first_error()})")
        if not (logits := self._build.llama_get_logits(self._context)):
            raise RuntimeError("it gives no logits")
        return logits


def _release_pages() -> None:
    """Between runs, the mapped weights need no room. They stay in the system's cache while there is some."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            addresses, access, *_ = line.split()
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if access == b"r--s" and b" /dev/" not in line:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_DONTNEED)
