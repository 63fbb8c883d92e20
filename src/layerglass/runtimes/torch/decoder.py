"""A PyTorch language model that is fed its tokens a few at a time: a Hugging Face model, or a port with a cache."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from layerglass.base.arrays import Array
from layerglass.base.errors import described
from layerglass.base.limits import lack_of_memory
from layerglass.formats.pytorch.tensors import copied_array
from layerglass.runtimes.decoding import LOGITS, TOKENS, Decoder, Feed, UnknownCacheError, split_feeds
from layerglass.runtimes.model import InputSpec
from layerglass.runtimes.torch.compiled import uncompiled
from layerglass.runtimes.torch.modules import named_tensors
from layerglass.runtimes.torch.sharding import unwrapped
from layerglass.runtimes.torch.state import Backup, preserved
from layerglass.runtimes.trace import RealForms, StepError, Trace

if TYPE_CHECKING:
    from layerglass.runtimes.cut import Cut
    from layerglass.runtimes.dataflow import Dataflow
    from layerglass.runtimes.torch.calls import CallRecorder
    from layerglass.runtimes.torch.model import TorchModel

_CACHES = ("cache", "past_key_values", "cache_params", "kv_cache", "kv_caches", "caches", "past", "past_kv")
_STARTS = ("start_pos", "input_pos", "cache_position")
"""A model that takes one of these and no cache keeps its cache inside."""
_MASK, _POSITIONS = "attention_mask", "position_ids"


def decoder_of(model: TorchModel, signature: Sequence[inspect.Parameter]) -> TorchDecoder | None:
    names = [parameter.name for parameter in signature]
    if not any(name in names for name in (*_CACHES, *_STARTS)):
        return None
    if _is_hugging_face(model.module):
        speaks = "input_ids" in names or "decoder_input_ids" in names
        return TorchDecoder(model) if speaks and model.module.can_generate() else None  # type: ignore[operator]
    return TorchDecoder(model) if any(isinstance(part, nn.Embedding) for part in model.module.modules()) else None


def _is_hugging_face(module: nn.Module) -> bool:
    return hasattr(module, "can_generate") and hasattr(module, "config")


class TorchDecoder(Decoder):
    def __init__(self, model: TorchModel) -> None:
        super().__init__(model)
        self.model = model
        self.specs = {spec.name: spec for spec in model.input_specs()}
        self.is_hugging_face = _is_hugging_face(model.module)
        self.cache_name = next((name for name in _CACHES if name in self.specs), None)
        self.has_encoder = "decoder_input_ids" in self.specs
        self.token_name = next(name for name in ("decoder_input_ids", "input_ids", *self.specs) if name in self.specs)
        self.lends_cache = False
        """The module fills a cache that its caller makes, and returns none."""
        self.weights = sum(parameter.numel() for parameter in model.module.parameters())
        self.compiled_modules = model.compiled_modules
        config = getattr(model.module, "config", None)
        # Learned positions end with their table. Rotary ones do not end.
        sizes = (getattr(config, name, None) for name in ("n_positions", "max_target_positions"))
        self.max_length = next(filter(None, sizes), None)
        if self.has_encoder:
            settings = (getattr(model.module, "generation_config", None), config)
            starts = (getattr(one, key, None) for key in ("decoder_start_token_id", "bos_token_id") for one in settings)
            self.first_tokens = (next((start for start in starts if isinstance(start, int)), 0),)

    def input_specs(self) -> list[InputSpec]:
        own = (self.token_name, *_CACHES, *_STARTS, _POSITIONS, "use_cache", *([] if self.has_encoder else [_MASK]))
        return [InputSpec(TOKENS), *(spec for name, spec in self.specs.items() if name not in own)]

    @contextlib.contextmanager
    def start(self, context: Mapping[str, Any], length: int, fused: bool = True) -> Iterator[Feed]:
        model = self.model
        with preserved(model.module, fused), Backup(_held_state(model.module)), torch.no_grad():
            text = _Text(self, model.as_arguments(context), functools.partial(model.forward, as_deployed=True))

            def feed(tokens: Array) -> Array:
                try:
                    return copied_array(unwrapped(text.feed(model.as_arguments({TOKENS: tokens})[TOKENS])))
                except UnknownCacheError:
                    raise
                except Exception as error:
                    if cause := lack_of_memory(error):
                        raise MemoryError(cause) from error
                    # A port that stops at once may only want to be called in another way.
                    is_guess = not self.is_hugging_face and text.calls < 2
                    raise (UnknownCacheError if is_guess else StepError)(described(error)) from error

            yield feed

    def run_uncompiled(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        calls, context = split_feeds(feeds)
        with uncompiled(), self.start(context, 0, fused=False) as feed:
            return {f"{LOGITS}.{call}": feed(tokens) for call, tokens in enumerate(calls)}

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        return self.trace_with(feeds, keep_all, {})

    def trace_with(self, feeds: Mapping[str, Any], keep_all: bool, replaced: Mapping[int, Array]) -> Trace:
        def all_calls(recorder: CallRecorder, arguments: dict[str, Any]) -> Any:
            calls, context = split_feeds(arguments)
            text, logits = _Text(self, context, functools.partial(self.model.recorded_call, recorder)), []
            for tokens in calls:
                recorder.begin_call()
                logits.append(text.feed(tokens))  # type: ignore[arg-type]
            return {LOGITS: logits}

        return self.model.trace_with(feeds, keep_all, replaced, all_calls)

    def real_forms(self, flow: Dataflow) -> RealForms:
        return self.model.real_forms(flow)

    def write_reproducer(self, cut: Cut, folder: Path, name: str, side: str, optimized: bool) -> str:
        return self.model.write_reproducer(cut, folder, name, side, optimized)

    def locate_error(self, error: BaseException) -> tuple[str | None, str | None]:
        return self.model.locate_error(error)


class _Text:
    """The calls of a module on one cache."""

    def __init__(self, decoder: TorchDecoder, context: dict[str, Any], call: Callable[[dict[str, Any]], Any]) -> None:
        self._decoder, self._context, self._call = decoder, context, call
        self._cache: Any = None
        self._length = self.calls = 0

    def feed(self, tokens: torch.Tensor) -> torch.Tensor:
        decoder, is_first = self._decoder, not self.calls
        if is_first and decoder.lends_cache:
            self._cache = sys.modules["transformers"].DynamicCache()
        result = self._call(self._arguments(tokens))
        returned = _cache_in(result)
        self._cache = self._cache if returned is None else returned
        if decoder.cache_name and not named_tensors(self._cache) and (self._cache is None or decoder.lends_cache):
            if decoder.lends_cache or decoder.is_hugging_face or "transformers" not in sys.modules:
                raise UnknownCacheError(f"it takes {decoder.cache_name}, but returns no cache")
            decoder.lends_cache = True
            return self.feed(tokens)
        if is_first and not decoder.has_encoder:  # A picture is read with the prompt, and is in the cache from then on.
            self._context = {name: x for name, x in self._context.items() if not decoder.is_hugging_face}
        elif is_first and (encoded := getattr(result, "encoder_last_hidden_state", None)) is not None:
            self._context = {name: x for name, x in self._context.items() if name == _MASK}
            self._context["encoder_outputs"] = (encoded,)
        self._length, self.calls = self._length + tokens.shape[1], self.calls + 1
        tensors = named_tensors(result)
        logits = tensors.get(LOGITS, next(iter(tensors.values()), None))
        if logits is None or not logits.is_floating_point() or logits.ndim not in (2, 3) or len(logits) != 1:
            raise UnknownCacheError("it returns no logits")
        return logits if logits.ndim == 3 else logits[:, None]

    def _arguments(self, tokens: torch.Tensor) -> dict[str, Any]:
        decoder, start, end = self._decoder, self._length, self._length + tokens.shape[1]
        positions = functools.partial(torch.arange, start, end, device=tokens.device)
        known: dict[str, Callable[[], Any]] = {
            "use_cache": lambda: True,
            "start_pos": lambda: start,
            "input_pos": positions,
            "cache_position": positions,
        }
        if decoder.cache_name:
            known[decoder.cache_name] = lambda: self._cache
        # A Hugging Face model counts from its cache, and not always from 0. A port may rely on being told.
        for name, make in (
            (_POSITIONS, lambda: positions()[None]),
            (_MASK, lambda: torch.ones(1, end, dtype=torch.int64, device=tokens.device)),
        ):
            is_wanted = name in decoder.specs and (decoder.specs[name].required or not decoder.is_hugging_face)
            if is_wanted and not decoder.has_encoder:
                known[name] = make
        arguments = {name: make() for name, make in known.items() if name in decoder.specs}
        if decoder.is_hugging_face:
            arguments["return_dict"] = True
        return {decoder.token_name: tokens, **self._context, **arguments}


def _cache_in(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return result[1] if len(result) == 2 else result[1:] or None
    fields = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
    return next((fields[name] for name in _CACHES if name in fields), None)


def _held_state(module: nn.Module) -> list[torch.Tensor]:
    """The tensors that a module may keep its cache in. Packed weights are large, and are never written to."""
    held = [*module.buffers(), *(x for part in module.modules() for x in vars(part).values())]
    return [
        x
        for x in held
        if type(x) is torch.Tensor
        and x.layout is torch.strided
        and not (x.is_meta or x.is_quantized or x.is_inference())
        and (x.ndim != 2 or x.numel() < 1 << 20)
    ]
