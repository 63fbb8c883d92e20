"""The tensors inside tuples, dictionaries, dataclasses and caches, each with a dotted name."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

_TENSORS = (("torch", "Tensor"), ("jax", "Array"), ("mindspore", "Tensor"))
_CACHE_PARTS = {"keys": "key", "values": "value"}
_CACHE_HALVES = {"self_attention_cache": "decoder", "cross_attention_cache": "encoder"}


def is_tensor(thing: Any) -> bool:
    kinds = (getattr(sys.modules.get(module), name, np.ndarray) for module, name in _TENSORS)
    return isinstance(thing, (np.ndarray, *kinds))


def leaves(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """A lone tensor with no name is "output". A cache's tensors are named as exporters do: "NAME.0.key"."""
    if is_tensor(thing):
        yield name or "output", thing
    for key, part in _parts(thing):
        yield from leaves(_joined(name or ("output" if key.isdigit() else ""), key), part)


def non_tensors(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """The numbers and texts among the tensors, named alike. Of a list of them, only the list."""
    plain = int | float | complex | str | np.generic
    is_list = isinstance(thing, list | tuple) and thing and all(isinstance(part, plain) for part in thing)
    if is_list or isinstance(thing, plain):
        yield name or "output", thing
    else:
        for key, part in _parts(thing):
            yield from non_tensors(_joined(name or ("output" if key.isdigit() else ""), key), part)


def rebuilt(name: str, thing: Any, change: Callable[[str, Any], Any]) -> Any:
    """A copy of `thing` with each tensor changed, so that a run cannot alter the original."""
    if is_tensor(thing):
        return change(name, thing)
    parts = {key: rebuilt(_joined(name, key), part, change) for key, part in _parts(thing)}
    if isinstance(thing, Mapping):
        return dict(zip(thing, parts.values(), strict=True))
    if isinstance(thing, list | tuple):
        return type(thing)(*parts.values()) if hasattr(thing, "_fields") else type(thing)(parts.values())
    if not parts:
        return copy.deepcopy(thing) if _is_cache(thing) else thing
    copied = copy.copy(thing)
    if isinstance(getattr(thing, "layers", None), list):
        copied.layers = list(parts.values())
    elif _has_two_lists(thing):
        copied.key_cache, copied.value_cache = ([layer[part] for layer in parts.values()] for part in ("key", "value"))
    else:
        attributes = {short: long for long, short in (_CACHE_PARTS | _CACHE_HALVES).items() if hasattr(thing, long)}
        for key, part in parts.items():
            object.__setattr__(copied, attributes.get(key, key), part)
    return copied


def enclosing_paths(path: str) -> Iterator[str]:
    """A dotted path and those above it, innermost first. The last is "", the whole."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def _parts(thing: Any) -> list[tuple[str, Any]]:
    if isinstance(thing, Mapping):
        return [(str(key), part) for key, part in thing.items()]
    if isinstance(thing, list | tuple):
        return list(zip(getattr(thing, "_fields", map(str, range(len(thing)))), thing, strict=True))
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        return [(field.name, getattr(thing, field.name)) for field in dataclasses.fields(thing)]
    if not _is_cache(thing):
        return []
    if isinstance(getattr(thing, "layers", None), list):
        return _parts(thing.layers)
    if _has_two_lists(thing):
        return _parts([{"key": k, "value": v} for k, v in zip(thing.key_cache, thing.value_cache, strict=True)])
    return [
        (short, getattr(thing, long)) for long, short in (_CACHE_PARTS | _CACHE_HALVES).items() if hasattr(thing, long)
    ]


def _is_cache(thing: Any) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(thing).__mro__)


def _has_two_lists(cache: Any) -> bool:
    """As in the releases of transformers that run on older PyTorch."""
    return _is_cache(cache) and isinstance(vars(cache).get("key_cache"), list)


def _joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key
