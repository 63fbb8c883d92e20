"""A language model that keeps its cache in OpenVINO's variables, or takes it as inputs and gives it back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.graph.core import elements
from layerglass.graph.operators import Op
from layerglass.runtimes.chaining import TraceChain
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.decoding import LOGITS, TOKENS, Decoder, Feed, UnknownCacheError
from layerglass.runtimes.model import Model
from layerglass.runtimes.openvino.deployment import Deployment
from layerglass.runtimes.openvino.model import BEAMS, OpenVinoModel
from layerglass.runtimes.trace import Kind, RealForms, Trace

_IDS, _PAST, _PRESENT = "input_ids", "past_key_values", "present"


def decoder_of(model: OpenVinoModel) -> OpenVinoDecoder | None:
    inputs = model.plan.graph.inputs
    has_cache = model.plan.variables or any(name.startswith(_PAST) for name in inputs)
    return OpenVinoDecoder(model) if has_cache and _IDS in inputs else None


class OpenVinoDecoder(Decoder):
    optimizer = OpenVinoModel.optimizer

    def __init__(self, model: OpenVinoModel) -> None:
        super().__init__(model)
        self._model, self._graph = model, model.plan.graph
        self.weights = sum(elements(value.shape) or 0 for value in self._graph.values if value.constant)
        self._logits = LOGITS if LOGITS in self._graph.outputs else next(iter(self._graph.outputs))
        self._presents = {name: name.replace(_PAST, _PRESENT) for name in self._graph.inputs if name.startswith(_PAST)}

    @contextlib.contextmanager
    def start(self, context: Mapping[str, Any], length: int) -> Iterator[Feed]:
        yield self._feed(self._model.deployment)
        if (note := self._model.deployment.note()) and note not in self.notes:
            self.notes.append(note)

    def _feed(self, deployment: Deployment) -> Feed:
        lengths: list[int] = []
        cache: dict[str, Array] = {}

        def feed(tokens: Array) -> Array:
            outputs = self._model.run_on(deployment, self._inputs(tokens, sum(lengths)) | cache, len(lengths))
            cache.update({past: outputs[present] for past, present in self._presents.items()})
            lengths.append(tokens.shape[1])
            if outputs[self._logits].ndim != 3:
                raise UnknownCacheError("it returns no logits")
            return outputs[self._logits]

        return feed

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        chain, start = TraceChain(), 0
        whole = chain.trace
        cache: dict[str, Array] = {}
        bound: dict[str, int] = {}
        given = [whole.add_input(f"{TOKENS}.{call}", tokens) for call, tokens in enumerate(feeds[TOKENS])]
        for call, tokens in enumerate(feeds[TOKENS]):
            chain.begin_call()
            inputs = self._inputs(tokens, start) | cache
            bound[_IDS] = given[call]
            if inputs[_IDS].dtype != tokens.dtype:
                kernel = functools.partial(_cast, inputs[_IDS].dtype)
                (bound[_IDS],) = whole.record(
                    "token ids",
                    "Convert",
                    [given[call]],
                    [inputs[_IDS]],
                    kernel=kernel,
                    kind=Kind.MOVE,
                    canonical=Op.CAST,
                )
            tracer = self._model.traced(inputs, keep_all, {})
            trace = tracer.trace
            trace.graph.outputs.update({name: value for name, (value, _) in tracer.state.items()})
            made, tensors = chain.append(trace, bound), trace.outputs()
            for past, present in (*self._presents.items(), *((name, name) for name in tracer.state)):
                cache[past], bound[past] = tensors[present], made[present]
            whole.add_output(f"{LOGITS}.{call}", made[self._logits])
            start += tokens.shape[1]
        return whole

    def real_forms(self, flow: Dataflow) -> RealForms:
        return self._model.real_forms(flow)

    def deployed_rounding(self, flow: Dataflow) -> dict[int, str]:
        return self._model.deployed_rounding(flow)

    def optimized_forms(self) -> Iterator[Model]:
        """None, since exposing the cache takes the place of the kernels that keep it."""
        return iter(())

    def find_fix(
        self, feeds: Mapping[str, Any], error_of: Callable[[Mapping[str, Any]], float], rounding: float | None
    ) -> dict[str, Any] | None:
        def run(deployment: Deployment) -> dict[str, Array]:
            feed = self._feed(deployment)
            return {f"{LOGITS}.{call}": feed(tokens) for call, tokens in enumerate(feeds[TOKENS])}

        return self._model.fix_for(run, error_of)

    def _inputs(self, tokens: Array, start: int) -> dict[str, Array]:
        """For a call after `start` tokens, with an empty cache."""
        end = start + tokens.shape[1]
        known = {
            _IDS: tokens,
            "attention_mask": np.ones((1, end)),
            "position_ids": np.arange(start, end)[None],
            "cache_position": np.arange(start, end),
            "token_type_ids": np.zeros_like(tokens),
            BEAMS: np.zeros(1),
        }
        inputs = {}
        for name, index in self._graph.inputs.items():
            value = self._graph.values[index]
            if self._presents.get(name) in self._graph.outputs and value.shape and None in value.shape[1:]:
                known[name] = np.zeros([1, *(size or 0 for size in value.shape[1:])])
            if name not in known or (value.shape is not None and len(value.shape) != known[name].ndim):
                raise UnknownCacheError(f"it is not known what to give it as {name}")
            if any(size not in (None, own) for size, own in zip(value.shape or (), known[name].shape, strict=False)):
                raise UnknownCacheError(f"its input {name} has a fixed size")
            inputs[name] = known[name].astype(numpy_dtype(value.dtype or "int64"))
        return inputs


def _cast(dtype: Any, inputs: Sequence[Array], exact: bool = False) -> list[Array]:
    return [inputs[0].astype(dtype)]
