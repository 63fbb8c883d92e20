"""An ONNX language model that takes its cache as inputs and gives it back as outputs, in one file or in several."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, is_float, numpy_dtype
from layerglass.graph.core import Shape, Value, elements
from layerglass.graph.operators import Op
from layerglass.runtimes.decoding import LOGITS, TOKENS, Decoder, Feed, UnknownCacheError, split_feeds
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.onnx.cache_shapes import with_head_size
from layerglass.runtimes.onnx.export_settings import settings_beside
from layerglass.runtimes.onnx.model import OnnxModel
from layerglass.runtimes.onnx.parts import InParts, Runner, Tensor

_CACHE = re.compile(r"past|cache|(^|[\W_])kv($|[\W_\d])", re.IGNORECASE)
_CACHE_WORDS = re.compile(
    r"past_key_values|present_key_values|past|presents?|updated|new|next|(?<![a-z])(in|out)(put)?"
)
_OF_ENCODER = re.compile(r"encoder|cross")
_BRANCH = "use_cache_branch"
_MASKS = ("attention_mask", "decoder_attention_mask")
_POSITIONS = ("position_ids", "decoder_position_ids", "cache_position", "input_pos")
_LENGTHS = ("past_sequence_length", "past_seq_len", "start_pos")


def decoder_of(model: Model, parts: dict[str, OnnxModel]) -> OnnxDecoder | None:
    """`parts` may hold an "encoder" and, for the calls after the first, a "decoder with past"."""
    later = parts.get("decoder with past", parts["decoder"])
    return OnnxDecoder(model, parts) if _cache_inputs(later) and token_input(later) else None


def token_input(part: OnnxModel) -> str | None:
    inputs = _inputs(part)
    others = (*_MASKS, *_POSITIONS, *_LENGTHS)
    ids = [name for name, x in inputs.items() if x.dtype in ("int64", "int32") and len(x.shape or ()) == 2]
    named = (name for name in ("decoder_input_ids", "input_ids") if name in inputs)
    return next(named, next((name for name in ids if name not in others and "mask" not in name), None))


def _inputs(part: OnnxModel) -> dict[str, Value]:
    return {name: part.graph.values[value] for name, value in part.graph.inputs.items()}


def _cache_inputs(part: OnnxModel) -> list[str]:
    return [name for name, x in _inputs(part).items() if _CACHE.search(name) and len(x.shape or ()) >= 3]


def _slot(name: str) -> str:
    """What an input of the cache and the output that replaces it have in common, such as "0key"."""
    return re.sub(r"[\W_]", "", _CACHE_WORDS.sub("", name.lower()))


class OnnxDecoder(InParts, Decoder):
    def __init__(self, model: Model, parts: dict[str, OnnxModel]) -> None:
        super().__init__(model)
        self.parts, first = parts, parts["decoder"]
        settings = settings_beside(first.path)
        self._runner = Runner()
        self.weights = sum(elements(x.shape) or 0 for x in first.graph.values if x.constant)
        self.has_own_steps = "decoder with past" in parts or any(node.op == "If" for node in first.graph.nodes)
        inputs = _inputs(first)
        widths = [(inputs[name].shape or (None,))[-1] for name in _MASKS if name in inputs and "encoder" not in parts]
        widths += [inputs[name].shape[-2] for name in _cache_inputs(first) if _is_fixed(first, name)]  # type: ignore[index]
        self.max_length = next((n for n in (*widths, settings.max_length) if isinstance(n, int)), None)
        if "encoder" in parts or "decoder_input_ids" in inputs:
            self.first_tokens = (settings.first_token,)

    def input_specs(self) -> list[InputSpec]:
        if "encoder" in self.parts:
            return [InputSpec(TOKENS), *self.parts["encoder"].input_specs()]
        first = self.parts["decoder"]
        masks = _MASKS[1:] if self.first_tokens else _MASKS
        own = (token_input(first), _BRANCH, *masks, *_POSITIONS, *_LENGTHS, *_cache_inputs(first))
        return [InputSpec(TOKENS), *(spec for spec in first.input_specs() if spec.name not in own)]

    @contextlib.contextmanager
    def start(self, context: Mapping[str, Any], length: int) -> Iterator[Feed]:
        text = Text(self.parts, self._runner, {name: Tensor(x) for name, x in context.items()})
        yield lambda tokens: text.feed(Tensor(tokens)).array

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return Decoder.run(self, feeds)

    def outputs(self, runner: Runner, feeds: Mapping[str, Any]) -> dict[str, Tensor]:
        calls, context = split_feeds(feeds)
        given = [runner.input(f"{TOKENS}.{call}", tokens) for call, tokens in enumerate(calls)]
        text = Text(self.parts, runner, {name: runner.input(name, x) for name, x in context.items()})
        logits = {}
        for call, tokens in enumerate(given):
            runner.begin_call()
            logits[f"{LOGITS}.{call}"] = text.feed(tokens)
        return logits

    def with_parts(self, parts: dict[str, OnnxModel]) -> OnnxDecoder:
        other = copy.copy(self)
        other.parts, other._runner = parts, Runner()
        return other


def _is_fixed(part: OnnxModel, name: str) -> bool:
    """The cache has one size from the start. A recurrent state does too, but has no room to run out of."""
    shape = _inputs(part)[name].shape or ()
    is_attention = len(shape) >= 4 and not _OF_ENCODER.search(name) and not re.search("state|conv|ssm", name)
    return is_attention and all(isinstance(size, int) for size in shape[2:])


class Text:
    """The runs of the files on one cache."""

    def __init__(self, parts: Mapping[str, OnnxModel], runner: Runner, context: dict[str, Tensor]) -> None:
        self._parts, self._runner, self._context = parts, runner, context
        self._cache: dict[str, Tensor] = {}
        self._length = 0
        self.encoded: dict[str, Tensor] = {}
        self.results: dict[str, Tensor] = {}
        """Those of the decoder's latest run."""

    def feed(self, tokens: Tensor) -> Tensor:
        runner, count = self._runner, tokens.array.shape[1]
        if not self._length and (encoder := self._parts.get("encoder")):
            self.encoded = runner.call(encoder, {k: x for k, x in self._context.items() if k in encoder.graph.inputs})
            self._cache = {_slot(name): x for name, x in self.encoded.items()}
        first = self._parts["decoder"]
        rows, width = (None, None, *(_inputs(first)[token_input(first) or ""].shape or ()))[-2:]
        if isinstance(rows, int) and rows != len(tokens.array):
            raise UnknownCacheError(f"it takes exactly {rows} texts at a time")
        if count == 1 or not isinstance(width, int) or not _cache_inputs(first):
            return self._step(tokens)
        if width != 1:
            raise UnknownCacheError(f"it takes exactly {width} tokens at a time")
        pieces = [self._step(runner.moved(Op.SLICE, lambda x, at=at: x[:, at : at + 1], tokens)) for at in range(count)]
        return runner.moved(Op.CONCAT, lambda *logits: np.concatenate(logits, 1), *pieces)

    def _step(self, tokens: Tensor) -> Tensor:
        part = self._parts.get("decoder with past" if self._length else "decoder", self._parts["decoder"])
        caches, token_name = _cache_inputs(part), token_input(part)
        inputs = {
            name: tokens if name == token_name else self._input(part, name, name in caches, tokens.array)
            for name in part.graph.inputs
        }
        branch = f"{self._length > 0}" if any(node.op == "If" for node in part.graph.nodes) else ""
        self.results = results = self._runner.call(part, inputs, branch)
        floats = [name for name, x in results.items() if is_float(x.array.dtype.name)]
        name = next((name for name in floats if LOGITS in name.lower()), floats[0] if floats else "")
        if not name or results[name].array.ndim not in (2, 3):
            raise UnknownCacheError("it returns no logits")
        self._remember(part, {other: x for other, x in results.items() if other != name}, inputs)
        self._length += tokens.array.shape[1]
        logits = results[name]
        return logits if logits.array.ndim == 3 else self._runner.moved(Op.SLICE, lambda x: x[:, None], logits)

    def _remember(self, part: OnnxModel, results: dict[str, Tensor], inputs: dict[str, Tensor]) -> None:
        reader = self._parts.get("decoder with past", part)
        # A merged decoder gives empty stand-ins for the encoder's keys and values, once it has them.
        wanted = {
            _slot(name): name for name in _cache_inputs(reader) if not _OF_ENCODER.search(name) or not self._length
        }
        found = {_slot(name): x for name, x in results.items() if _slot(name) in wanted}
        if not found and len(results) == len(wanted):
            found = dict(zip(wanted, results.values(), strict=True))
        self._cache.update(found)
        for slot, name in wanted.items():
            if slot not in self._cache:
                raise UnknownCacheError(f"no output belongs to its input {name}")
            if reader is part and _is_fixed(part, name) and self._cache[slot].array.shape != inputs[name].array.shape:
                raise UnknownCacheError(f"its input {name} has another size than the output that belongs to it")

    def _input(self, part: OnnxModel, name: str, is_cache: bool, tokens: Array) -> Tensor:
        declared, (rows, count) = _inputs(part)[name], tokens.shape
        shape, start = declared.shape or (), self._length
        if is_cache:
            return self._cache.get(_slot(name)) or Tensor(
                _empty(with_head_size(part.graph, part.graph.inputs[name]) or (), declared.dtype, rows)
            )
        if name == _BRANCH:
            return Tensor(np.full([1] * len(shape), start > 0))
        has_encoder = "encoder" in self._parts or token_input(part) == "decoder_input_ids"
        if name in ("encoder_hidden_states", "encoder_outputs") and self.encoded:
            return next(iter(self.encoded.values()))
        if name == "encoder_attention_mask" and self.encoded:
            ones = Tensor(np.ones(next(iter(self.encoded.values())).array.shape[:2], np.int64))
            return self._context.get("attention_mask", ones)
        if name in self._context and (has_encoder or name not in _MASKS):
            return self._context[name]
        if name in _MASKS and len(shape) == 2:
            width = shape[1] if isinstance(shape[1], int) else start + count
            return Tensor(np.tile(np.arange(width) < start + count, (rows, 1)))
        if name in _POSITIONS and shape:
            leading = [size if isinstance(size, int) else rows for size in shape[:-1]]
            return Tensor(np.tile(np.arange(start, start + count), (*leading, 1)))
        if name in _LENGTHS:
            return Tensor(np.full([1] * len(shape), start))
        raise UnknownCacheError(f"it is not known what to give {part.path.name} as {name}")


def _empty(shape: Shape, dtype: str | None, rows: int) -> Array:
    """The last free axis is the length, and one before it the batch."""
    free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    length = free[-1] if len(free) > 1 or (free and free[0] > 1) else None
    sizes = [size if isinstance(size, int) else 0 if axis == length else rows for axis, size in enumerate(shape)]
    return np.zeros(sizes, numpy_dtype(dtype or "float32"))
