"""Takes the user's inputs apart into prompts: one for each row of tokens, without its padding."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, is_numeric
from layerglass.base.errors import LayerglassError
from layerglass.runtimes.decoding import Decoder
from layerglass.runtimes.inputs.fitting import given_inputs
from layerglass.runtimes.inputs.nesting import leaves
from layerglass.runtimes.model import Model

_IDS, _DECODER_IDS, _MASK = "input_ids", "decoder_input_ids", "attention_mask"
_CACHE = re.compile(r"past|cache(?!_position)", re.IGNORECASE)
_OF_ONE_PASS = re.compile(r"position|_pos$|token_type|labels|decoder_attention_mask|^(use|output|return|logits)_")
"""Inputs that describe one pass over the prompt, and do not hold for later calls."""


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: tuple[int, ...]
    context: Mapping[str, Any]


def has_filled_cache(inputs: Mapping[str, Any]) -> bool:
    tensors = (x for name, thing in inputs.items() if _CACHE.search(name) for _, x in leaves(name, thing))
    return any(x.ndim >= 3 and x.size for x in tensors)


def prompts_in(inputs: Any, models: Sequence[Model], decoders: Sequence[Decoder], notes: list[str]) -> list[Prompt]:
    given = _by_name(given_inputs(models, inputs, notes), models)
    if has_filled_cache(given):
        raise LayerglassError("decoding starts from an empty cache; leave the cache out of the inputs")
    starts = [decoder.first_tokens for decoder in decoders if decoder.first_tokens is not None]
    name = _DECODER_IDS if starts else _IDS if _IDS in given else next(filter(lambda x: _is_ids(given[x]), given), "")
    if not starts and not _is_ids(given.get(name)):
        raise LayerglassError("there is no prompt among the inputs; give --text, or tokens as input_ids")
    taken = {spec.name for decoder in decoders for spec in decoder.input_specs()}
    rest = {key: x for key, x in given.items() if key != name and not (_OF_ONE_PASS.search(key) or _CACHE.search(key))}
    tokens = np.atleast_2d(given[name]) if name in given else None
    count = len(tokens) if tokens is not None else next((len(x) for x in rest.values() if np.ndim(x) > 1), 1)
    prompts = []
    for row in range(count):
        context = {key: x[row : row + 1] if np.shape(x)[:1] == (count,) else x for key, x in rest.items()}
        if starts:
            own = next(filter(None, starts), (0,)) if tokens is None else tokens[row]
            own = _unpadded(np.asarray(own), given.get("decoder_attention_mask"), row)
            if _IDS in context and _MASK in context and not _declares_length(decoders):
                context[_IDS] = _unpadded(context[_IDS][0], context[_MASK], 0)[None]
                context[_MASK] = np.ones_like(context[_IDS])
        else:
            own = _unpadded(tokens[row], given.get(_MASK), row)  # type: ignore[index]
            context = {key: x for key, x in context.items() if key in taken and key != _MASK}
        if not own.size:
            raise LayerglassError("a prompt has no tokens; write some text")
        prompts.append(Prompt(tuple(own.tolist()), context))
    return prompts


def _by_name(given: Mapping[str, Any], models: Sequence[Model]) -> dict[str, Any]:
    """Inputs that were given by position take the golden's names for them."""
    names = dict(enumerate(spec.name for spec in models[0].input_specs()))
    places = {key: key.removeprefix("arr_") for key in given}
    return {names.get(int(places[key]), key) if places[key].isdigit() else key: x for key, x in given.items()}


def _is_ids(thing: Any) -> bool:
    return is_numeric(thing) and thing.dtype.kind in "iu" and thing.ndim in (1, 2)


def _declares_length(decoders: Sequence[Decoder]) -> bool:
    shapes = (spec.shape for decoder in decoders for spec in decoder.input_specs() if spec.name == _IDS)
    return any(shape and isinstance(shape[-1], int) for shape in shapes)


def _unpadded(tokens: Array, mask: Any, row: int) -> Array:
    rows = np.atleast_2d(mask) if is_numeric(mask) else None
    return tokens if rows is None or rows.shape[1:] != tokens.shape else tokens[rows[min(row, len(rows) - 1)] != 0]
