"""A decoder for any language model: its own, or one that stands in where it keeps no cache."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float, is_numeric
from layerglass.base.errors import LayerglassError
from layerglass.graph.operators import Op
from layerglass.runtimes.abilities import Decoding, Quantized, Replacing
from layerglass.runtimes.chaining import TraceChain
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.decoding import LOGITS, TOKENS, Decoder, Feed, split_feeds
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.inputs.generated import is_derivable
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.trace import Kind, RealForms, StepError, Trace

_MASK = "attention_mask"


def own_decoder(model: Model) -> Decoder | None:
    return model.decoder() if isinstance(model, Decoding) else None


class _StandIn(Decoder):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.model = model

    def real_forms(self, flow: Dataflow) -> RealForms:
        return self.model.real_forms(flow) if isinstance(self.model, Quantized) else RealForms()


class WholeText(_StandIn):
    """For a model with no cache. Each call runs all the tokens so far, and a trace is one pass over all of them."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._specs = specs = {spec.name: spec for spec in model.input_specs()}
        names = ("decoder_input_ids", "input_ids", *(name for name in specs if not is_derivable(specs[name])), "0")
        self._name = next(name for name in names if name in specs or name == "0")
        spec = specs.get(self._name, InputSpec(self._name))
        if is_float(spec.dtype) and spec.hint is None:
            raise LayerglassError(f"{model.label}: it takes no tokens, so it cannot generate; leave out --generate")
        rows, width = spec.shape if spec.shape and len(spec.shape) == 2 else (None, None)
        self._rows = rows if isinstance(rows, int) else 1
        self.max_length = width if isinstance(width, int) else None
        self.first_tokens = () if self._name == "decoder_input_ids" else None

    def input_specs(self) -> list[InputSpec]:
        def is_context(spec: InputSpec) -> bool:
            return not is_derivable(spec) or (spec.name == _MASK and self.first_tokens is not None)

        return [InputSpec(TOKENS), *(x for x in self._specs.values() if x.name != self._name and is_context(x))]

    def inputs(self, calls: Sequence[Array], context: Mapping[str, Any]) -> dict[str, Any]:
        """For one pass. A model of a fixed size gets padding at the end, which no earlier token may look at."""
        inputs = {self._name: self._joined(calls), **context}
        if self.max_length and self.first_tokens is None and _MASK in self._specs:
            inputs[_MASK] = self._joined([np.ones_like(tokens) for tokens in calls])
        return inputs

    def _joined(self, calls: Sequence[Array]) -> Array:
        tokens = np.concatenate(calls, 1)
        return np.pad(tokens, ((0, 0), (0, max((self.max_length or 0) - tokens.shape[1], 0)))).repeat(self._rows, 0)

    def _feeds(self, calls: Sequence[Array], context: Mapping[str, Any]) -> dict[str, Any]:
        return fit_inputs([self.model], self.inputs(calls, context))[0][0].arguments

    @contextlib.contextmanager
    def start(self, context: Mapping[str, Any], length: int) -> Iterator[Feed]:
        calls: list[Array] = []

        def feed(tokens: Array) -> Array:
            calls.append(tokens)
            end = sum(earlier.shape[1] for earlier in calls)
            try:
                outputs = self.model.run(self._feeds(calls, context))
            except LayerglassError as error:
                raise StepError(str(error).removeprefix(f"{self.label}: ")) from error
            return _rows_of(outputs[self._logits_among(outputs)], end - tokens.shape[1], end)

        yield feed

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        calls, context = split_feeds(feeds)
        chain, arguments = TraceChain(), self._feeds(calls, context)
        whole, inner, dtype = chain.trace, self.model.trace(arguments, keep_all), arguments[self._name].dtype
        given = [whole.add_input(f"{TOKENS}.{call}", tokens) for call, tokens in enumerate(calls)]
        bound = {name: whole.add_input(name, x) for name, x in context.items() if is_numeric(x)}
        bound[self._name] = _moved(whole, Op.CONCAT, lambda *pieces: self._joined(pieces).astype(dtype), given)
        logits, end = chain.append(inner, bound)[self._logits_among(inner.outputs())], 0
        for call, tokens in enumerate(calls):
            start, end = end, end + tokens.shape[1]
            rows = functools.partial(_rows_of, start=start, end=end)
            whole.add_output(f"{LOGITS}.{call}", _moved(whole, Op.SLICE, rows, [logits]))
        return whole

    def _logits_among(self, outputs: Mapping[str, Any]) -> str:
        names = [name for name, x in outputs.items() if is_numeric(x) and is_float(dtype_name(x.dtype))]
        names = [name for name in names if outputs[name].ndim in (2, 3) and not name.startswith("last_hidden")]
        if not names:
            raise LayerglassError(f"{self.label}: it returns no logits, so it cannot generate; name it with its head")
        return next((name for name in names if LOGITS in name.lower()), names[0])


class LastToken(_StandIn):
    """Gives only the logits of each call's last token, as the decoder that it is compared with does."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._decoder = decoder

    def input_specs(self) -> list[InputSpec]:
        return self._decoder.input_specs()

    @contextlib.contextmanager
    def start(self, context: Mapping[str, Any], length: int) -> Iterator[Feed]:
        with self._decoder.start(context, length) as feed:
            yield lambda tokens: feed(tokens)[:, -1:]

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        return self._cut(self._decoder.trace(feeds, keep_all))

    def trace_with(self, feeds: Mapping[str, Any], keep_all: bool, replaced: Mapping[int, Array]) -> Trace:
        if not isinstance(self._decoder, Replacing):
            raise LayerglassError(f"{self.label}: it cannot run with tensors replaced")
        return self._cut(self._decoder.trace_with(feeds, keep_all, replaced))

    def _cut(self, trace: Trace) -> Trace:
        first = f"{LOGITS}.0"
        trace.add_output(first, _moved(trace, Op.SLICE, lambda x: x[:, -1:], [trace.graph.outputs[first]]))
        return trace


def _rows_of(logits: Array, start: int, end: int) -> Array:
    if logits.ndim == 2:
        return logits[:1, None]
    return logits[:1] if logits.shape[1] == 1 else logits[:1, start:end]


def _moved(trace: Trace, op: Op, move: Callable[..., Array], values: Sequence[int]) -> int:
    def kernel(inputs: Sequence[Any], exact: bool = False) -> list[Array]:
        return [move(*inputs)]

    results = kernel([trace.store.get(value) for value in values])
    name = f"{op.value} for decoding {len(trace.kinds)}"
    return trace.record(name, op.value, values, results, kernel=kernel, kind=Kind.MOVE, canonical=op)[0]
