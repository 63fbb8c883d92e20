"""Hands each model the inputs that it takes, under its own names and in its own dtypes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float, numpy_dtype
from layerglass.base.errors import LayerglassError, require
from layerglass.base.printing import first_few
from layerglass.formats.builtin import is_instance
from layerglass.graph import Shape
from layerglass.runtimes.inputs import generated
from layerglass.runtimes.inputs.nesting import is_tensor, leaves, rebuilt
from layerglass.runtimes.model import InputSpec, Model

_CACHE_PART = re.compile(r"past_key_values_\d+_(key|value)")


@dataclass(slots=True)
class Feeds:
    arguments: dict[str, Any] = field(default_factory=dict)
    """By the model's own names."""
    origins: dict[str, str] = field(default_factory=dict)
    """For each tensor in them, the name of the shared input that it came from."""


def fit_inputs(
    models: Sequence[Model], inputs: Any, aliases: Mapping[str, str] | None = None
) -> tuple[list[Feeds], list[str]]:
    """Each model's feeds, and notes on whatever was made up or left out. `aliases` pairs two names of one input."""
    notes: list[str] = []
    specs = [model.input_specs() for model in models]
    given = given_inputs(models, inputs, notes)
    other_names = {a: b for pair in (aliases or {}).items() for a, b in (pair, pair[::-1])}
    derived: dict[str, list[str]] = {}
    # What one side needs derived is offered to the other too, so that both compute the same thing.
    for _ in range(2):
        fitted = [_fit(model, own, given, other_names, derived) for model, own in zip(models, specs, strict=True)]
    notes += [f"Derived {_listed(names)} {how}." for how, names in derived.items()]
    made_up = {name for names in derived.values() for name in names}
    offered = [leaf for name, thing in given.items() for leaf, _ in leaves(name, thing) if leaf not in made_up]
    for model, feeds in zip(models, fitted, strict=True):
        if unused := [name for name in offered if name not in feeds.origins.values()]:
            notes.append(f"{model.label} does not take {_listed(unused)}.")
    return fitted, notes


def given_inputs(models: Sequence[Model], inputs: Any, notes: list[str]) -> dict[str, Any]:
    """The inputs by name, as arrays. For None, those that came with a model, or else seeded ones."""
    if inputs is None:
        inputs = next((model.example for model in models if model.example is not None), None)
    return _seeded(models, [model.input_specs() for model in models], notes) if inputs is None else _named(inputs)


def _named(inputs: Any) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        inputs = dict(enumerate(inputs if isinstance(inputs, list | tuple) else [inputs]))
    return {str(name): rebuilt("", _from_lists(thing), _as_array) for name, thing in inputs.items()}


def _from_lists(thing: Any) -> Any:
    if isinstance(thing, np.generic):
        return np.asarray(thing)
    if isinstance(thing, list) and thing and not any(leaves("", thing)):
        try:
            array = np.array(thing)
        except ValueError as error:
            raise LayerglassError("the rows of an input differ in length; pad them") from error
        return array if array.dtype.kind in "biuf" else thing
    return thing


def _as_array(_: str, tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray):
        return tensor if tensor.dtype.isnative else tensor.astype(tensor.dtype.newbyteorder("="))
    if is_instance(tensor, "torch", "Tensor"):
        from layerglass.formats.pytorch.tensors import to_array

        return to_array(tensor)
    try:
        return np.array(tensor.asnumpy() if hasattr(tensor, "asnumpy") else tensor)
    except TypeError as error:
        raise LayerglassError(f"an input is of the type {tensor.dtype}, which NumPy lacks; convert it") from error


def _seeded(models: Sequence[Model], specs: Sequence[list[InputSpec]], notes: list[str]) -> dict[str, Any]:
    """Random inputs, made for the model that declares the most about its own."""

    def certainty(own: list[InputSpec]) -> tuple[int, int]:
        return sum(s.shape is not None for s in own), sum(isinstance(n, int) for s in own for n in s.shape or ())

    model, own = max(zip(models, specs, strict=True), key=lambda pair: certainty(pair[1]))
    generator = np.random.default_rng(generated.SEED)
    required = [spec for spec in own if spec.required]
    sizes: dict[str, int] = {}
    given = {}
    for spec in [spec for spec in required if not generated.is_derivable(spec)] or required:
        given[spec.name] = generated.seeded(spec, sizes, generator)
        if given[spec.name] is None:
            raise LayerglassError(f"{model.label}: cannot tell what its input {spec.name!r} looks like; give --input")
    shown = [f"{name} {list(np.shape(tensor))}" for name, tensor in given.items()]  # type: ignore[arg-type]
    notes.append(f"No inputs were given, so random ones were used: {_listed(shown)}. Real inputs may show more.")
    return given


def _fit(
    model: Model,
    specs: list[InputSpec],
    given: dict[str, Any],
    other_names: Mapping[str, str],
    derived: dict[str, list[str]],
) -> Feeds:
    """One model's feeds. The inputs that it has to derive are added to `given`."""
    flat = {leaf: tensor for name, thing in given.items() for leaf, tensor in leaves(name, thing)}
    offered = {**given, **flat}
    sources = _pair(specs, given, flat, other_names)
    feeds = Feeds()
    sizes: dict[str, int] = {}
    for spec in sorted(specs, key=lambda spec: spec.name not in sources):
        if spec.name not in sources:
            if _plain(spec.name) == "past_key_values" and spec.shape is None and _add_cache(feeds, spec.name, flat):
                continue
            if not spec.required:
                continue
            made = generated.derived(spec, flat, sizes)
            if made is None:
                wanted = f"{spec.name!r} {_shown(spec.shape)}".strip()
                raise LayerglassError(
                    f"{model.label}: it needs the input {wanted}, and got {_listed(list(given)) or 'none'}; add it"
                )
            given[spec.name] = offered[spec.name] = made[0]
            sources[spec.name] = spec.name
            derived.setdefault(made[1], []).append(spec.name)
        source = sources[spec.name]
        feeds.arguments[spec.name] = _conformed(model, spec, offered[source], sizes)
        feeds.origins.update({leaf: source + leaf[len(spec.name) :] for leaf, _ in leaves(spec.name, offered[source])})
        feeds.origins.setdefault(spec.name, source)
    if model.takes_other_settings:
        made_up = {name for names in derived.values() for name in names}
        placed = {*sources.values(), *feeds.origins.values(), *made_up}
        for name in [name for name in given if name not in placed]:
            tensors = [leaf for leaf, _ in leaves(name, given[name])]
            if not tensors or model.takes_other_tensors:
                feeds.arguments[name] = given[name]
                feeds.origins.update({leaf: leaf for leaf in tensors})
    return feeds


def _pair(
    specs: list[InputSpec], given: Mapping[str, Any], flat: Mapping[str, Array], other_names: Mapping[str, str]
) -> dict[str, str]:
    """For each of the model's inputs that is on offer, the name that it is offered under."""
    by_name = {_plain(name): name for name in (*flat, *given)}
    sources = {spec.name: by_name[_plain(spec.name)] for spec in specs if _plain(spec.name) in by_name}
    sources.update({spec.name: spec.name for spec in specs if spec.name in given})
    sources.update({spec.name: other_names[spec.name] for spec in specs if other_names.get(spec.name) in given})
    declares = any(spec.shape is not None for spec in specs)
    taken = set(sources.values())
    spare = [
        name
        for name in (flat if declares else given)
        if not any(name == used or name.startswith(f"{used}.") for used in taken)
    ]
    if declares and len(spare) < sum(spec.name not in sources for spec in specs):
        # An exporter either bakes a Python number in or makes it an input, so numbers count only if tensors run short.
        numbers = {name: np.asarray(x) for name, x in given.items() if name.isdigit() and isinstance(x, int | float)}
        flat, places = {**flat, **numbers}, list(given)
        spare = sorted(
            [*spare, *numbers], key=lambda name: places.index(top) if (top := name.split(".")[0]) in given else 0
        )
    for spec in specs:
        for name in spare if spec.name not in sources else ():
            by_position = name.split(".")[0].isdigit() or name.startswith("arr_")
            if not by_position and (not spec.required or _would_be_a_guess(spec, name)):
                continue
            if not declares or len(specs) == len(flat) == 1 or _suits(spec, flat[name]):
                sources[spec.name] = name
                spare.remove(name)
                break
    return sources


def _would_be_a_guess(spec: InputSpec, name: str) -> bool:
    """Two names with known and different meanings, such as a mask and positions, never stand for each other."""
    if "past" in spec.name and "past" in name:
        return False
    return generated.is_derivable(spec) and not ("mask" in spec.name and "mask" in name)


def _suits(spec: InputSpec, tensor: Array) -> bool:
    same_kind = spec.dtype is None or is_float(spec.dtype) == is_float(dtype_name(tensor.dtype))
    return same_kind and _arranged(spec.shape, tensor) is not None


def _arranged(shape: Shape | None, tensor: Array) -> Array | None:
    """The tensor, with its channels moved first or last if that is what the model declares."""
    options = [tensor, np.moveaxis(tensor, 1, -1), np.moveaxis(tensor, -1, 1)] if tensor.ndim >= 4 else [tensor]
    for option in options:
        if shape is None or (
            len(shape) == option.ndim
            and all(size == actual for size, actual in zip(shape, option.shape, strict=True) if isinstance(size, int))
        ):
            return option
    return None


def _conformed(model: Model, spec: InputSpec, thing: Any, sizes: dict[str, int]) -> Any:
    if spec.shape is None and (spec.dtype is None or spec.hint is not None):
        return thing  # A PyTorch model casts its own.
    if not is_tensor(thing) and not isinstance(thing, int | float | str):
        raise LayerglassError(f"{model.label}: its input {spec.name!r} is one tensor, not a {type(thing).__name__}")
    tensor = _arranged(spec.shape, np.asarray(thing))
    if tensor is None:
        raise LayerglassError(
            f"{model.label}: its input {spec.name!r} has the shape {_shown(spec.shape)}, "
            f"and got {list(np.shape(thing))}; give inputs of that shape"
        )
    sizes.update({size: n for size, n in zip(spec.shape or (), tensor.shape, strict=False) if isinstance(size, str)})
    if (tensor.dtype.kind in "US") != (spec.dtype == "string"):
        got = "numbers" if spec.dtype == "string" else "text"
        raise LayerglassError(f"{model.label}: its input {spec.name!r} is {spec.dtype}, and got {got}; convert it")
    if dtype_name(tensor.dtype) == spec.levels:
        return tensor
    with np.errstate(invalid="ignore"):
        cast = tensor.astype(numpy_dtype(spec.dtype or dtype_name(tensor.dtype)), order="C")
    if not is_float(spec.dtype) and not np.array_equal(cast, tensor):
        raise LayerglassError(f"{model.label}: its input {spec.name!r} is {spec.dtype}, which cannot hold those values")
    return cast


def _add_cache(feeds: Feeds, argument: str, flat: Mapping[str, Array]) -> bool:
    """A cache given as an export takes it, one tensor per name, becomes the object that transformers takes."""
    parts = {_plain(name): name for name, tensor in flat.items() if _CACHE_PART.fullmatch(_plain(name)) and tensor.size}
    if not parts:
        return False
    from layerglass.formats.pytorch.tensors import to_tensor

    cache = require("transformers", "transformers", "a cache among the inputs").DynamicCache()
    for layer in range((len(parts) + 1) // 2):
        names = {part: parts.get(f"past_key_values_{layer}_{part}", "") for part in ("key", "value")}
        if not all(names.values()):
            raise LayerglassError(f"the cache among the inputs lacks the key or the value of layer {layer}; add it")
        cache.update(to_tensor(flat[names["key"]]), to_tensor(flat[names["value"]]), layer)
        feeds.origins.update({f"{argument}.{layer}.{part}": name for part, name in names.items()})
    feeds.arguments[argument] = rebuilt("", cache, _as_array)
    return True


def _plain(name: str) -> str:
    """Newer transformers say `cache` where older ones, and exporters, say `past_key_values`."""
    plain = re.sub(r"[\W_]+", "_", name.removesuffix(":0")).casefold()
    return re.sub(r"^cache(?=$|_\d)", "past_key_values", plain)


def _shown(shape: Shape | None) -> str:
    return "" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _listed(names: Sequence[str]) -> str:
    return first_few(names, 4 if len(names) == 4 else 3)
