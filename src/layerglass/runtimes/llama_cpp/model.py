"""A GGUF file as a model, in the user's build of llama.cpp."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError
from layerglass.base.processes import ChildError, kernel_threads
from layerglass.formats.gguf.file import GgufFile
from layerglass.runtimes.corrections import Correction
from layerglass.runtimes.decoding import LOGITS, TOKENS, Decoder, Feed, split_feeds
from layerglass.runtimes.llama_cpp import metadata
from layerglass.runtimes.llama_cpp.builds import find_library, host_of
from layerglass.runtimes.llama_cpp.kernels import NodeKernel
from layerglass.runtimes.llama_cpp.real_forms import FORMS
from layerglass.runtimes.llama_cpp.records import Setup
from layerglass.runtimes.llama_cpp.tracer import Tracer
from layerglass.runtimes.llama_cpp.weights import Unpacker, shared_file
from layerglass.runtimes.model import InputSpec, Model, Placement
from layerglass.runtimes.trace import RealForms, StepError, Trace

if TYPE_CHECKING:
    from layerglass.runtimes.dataflow import Dataflow

_IDS, _MASK = "input_ids", "attention_mask"
_SWITCH = dict.fromkeys(("on", "enabled", "true", "1"), True) | dict.fromkeys(("off", "disabled", "false", "0"), False)


def open_gguf(path: Path, placement: Placement) -> GgufModel:
    file, library = GgufFile(path), find_library(path, placement.provider)
    if placement.device not in (None, "cpu"):
        raise LayerglassError(f"{path}: llama.cpp uses the devices of its build; name cpu as the device, or none")
    setup = Setup(
        str(library),
        str(file.paths[0].absolute()),
        placement.device == "cpu",
        _SWITCH.get(os.environ.get("LLAMA_ARG_FLASH_ATTN", "").lower()),
        kernel_threads(),
    )
    return GgufModel(str(path), file, setup)


class GgufModel(Model):
    operator_domain = "ggml"

    def __init__(self, label: str, file: GgufFile, setup: Setup) -> None:
        super().__init__(label)
        self._file, self._setup = file, setup
        host = host_of(Path(setup.library))
        self._engine = host.make("layerglass.runtimes.llama_cpp.engine:Engine", setup)
        self._computer = host.make("layerglass.runtimes.llama_cpp.computing:Computer", setup.library, setup.threads)
        self._unpacker = Unpacker(self._computer)
        try:
            self._vocabulary: int = self._engine.call("vocabulary")
        except ChildError as error:
            raise LayerglassError(f"{label}: {error}; check the file and {setup.library}") from error
        library = Path(setup.library)
        shown = Path("~", library.relative_to(Path.home())) if library.is_relative_to(Path.home()) else library
        self.notes.append(f"{label} ran in {shown}.")

    def input_specs(self) -> list[InputSpec]:
        return [
            InputSpec(_IDS, "int64", (1, "tokens"), limit=self._vocabulary),
            InputSpec(_MASK, "int64", (1, "tokens"), required=False),
        ]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with self.started(feeds[_IDS].shape[1]) as feed:
            return {LOGITS: feed(self._ids(feeds))}

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        trace = self.trace_calls([(self._ids(feeds), _IDS, LOGITS)], keep_all)
        trace.calls.clear()
        if _MASK in feeds:
            trace.add_input(_MASK, feeds[_MASK])
        return trace

    def _ids(self, feeds: Mapping[str, Any]) -> Array:
        """Padding at the end changes no real token's logits."""
        if _MASK in feeds and (np.diff(feeds[_MASK]) > 0).any():
            raise LayerglassError(f"{self.label}: llama.cpp takes no mask; give a text with no padding before it")
        return feeds[_IDS]

    def _checked(self, tokens: Array) -> list[int]:
        if not tokens.size:
            raise StepError("there are no tokens")
        if not 0 <= tokens.min() <= tokens.max() < self._vocabulary:
            raise StepError(f"a token is not among the {self._vocabulary:,} of its vocabulary")
        return tokens[0].tolist()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._engine.call(method, *arguments)
        except ChildError as error:
            raise StepError(str(error)) from error

    @contextlib.contextmanager
    def started(self, length: int, watch_into: str | None = None) -> Iterator[Feed]:
        """An empty cache. Raises StepError."""
        self._call("start", length, watch_into)
        try:
            yield lambda tokens: self._call("decode", self._checked(tokens))
        finally:
            with contextlib.suppress(StepError):
                self._call("stop")

    def trace_calls(self, calls: Sequence[tuple[Array, str, str]], keep_all: bool) -> Trace:
        """Each call has its tokens, and the names of its input and its output."""
        tracer = Tracer(self._file, self._computer)
        try:
            with contextlib.ExitStack() as cleanup:
                length = sum(tokens.shape[1] for tokens, *_ in calls)
                cleanup.enter_context(self.started(length, shared_file(cleanup)[1]))
                for tokens, *names in calls:
                    tracer.trace.calls.append(len(tracer.trace.kinds))
                    tracer.add_call(self._call("watch", self._checked(tokens), keep_all), tokens, *names)
        except StepError as error:
            raise LayerglassError(f"{self.label}: it cannot be traced in llama.cpp: {error}") from error
        return tracer.trace

    def real_forms(self, flow: Dataflow) -> RealForms:
        forms = RealForms()
        for step, kernel in enumerate(flow.trace.kernels):
            if isinstance(kernel, NodeKernel) and kernel.operator.name in FORMS:
                forms.kernels[step] = dataclasses.replace(kernel, always_exact=True)
        for index, value in enumerate(flow.values):
            if value.constant and (stored := self._file.tensors.get(value.name)) and not stored.type.dtype:
                forms.weights[index] = functools.partial(self._unpacker.weight, stored)
        return forms

    def decoder(self) -> Decoder:
        return GgufDecoder(self, sum(math.prod(tensor.shape) for tensor in self._file.tensors.values()))

    def corrections(self, cause: str, details: Mapping[str, Any]) -> Iterator[Correction]:
        return metadata.corrections(self._file, cause, details)

    def corrected(self, keys: Mapping[str, Any]) -> GgufModel:
        return GgufModel(self.label, self._file, self._setup._replace(overrides=tuple(keys.items())))


class GgufDecoder(Decoder):
    def __init__(self, model: GgufModel, weights: int) -> None:
        super().__init__(model)
        self._model, self.weights = model, weights

    def start(self, context: Mapping[str, Any], length: int) -> contextlib.AbstractContextManager[Feed]:
        return self._model.started(length)

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        calls = enumerate(split_feeds(feeds)[0])
        return self._model.trace_calls([(x, f"{TOKENS}.{call}", f"{LOGITS}.{call}") for call, x in calls], keep_all)

    def real_forms(self, flow: Dataflow) -> RealForms:
        return self._model.real_forms(flow)

    def corrections(self, cause: str, details: Mapping[str, Any]) -> Iterator[Correction]:
        return self._model.corrections(cause, details)

    def corrected(self, keys: Mapping[str, Any]) -> Decoder:
        return self._model.corrected(keys).decoder()
