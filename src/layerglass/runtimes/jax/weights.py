"""Names the constants of a jaxpr, by finding them among the arrays that the user's function or model holds."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from layerglass.base.arrays import Array
from layerglass.formats.builtin import is_instance
from layerglass.runtimes.jax import is_keras
from layerglass.runtimes.jax.arrays import is_array, is_key, is_real, to_array

_DEEPEST = 12
_COLLECTION = re.compile(r"^(params|batch_stats)\.")


class Held(NamedTuple):
    """An array or a model that was found, with its dotted path."""

    path: str
    thing: Any
    learns: bool = True


@dataclass(eq=False)
class Weight:
    name: str
    array: Any
    learns: bool
    is_named: bool = True

    def load(self) -> Array:
        return to_array(self.array)


class View(NamedTuple):
    """How NumPy reshaped, transposed or sliced a weight before JAX saw it. Strides and offset count elements."""

    order: tuple[int, ...]
    """The weight's axes as they lie in memory."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def between(cls, weight: Array, part: Array) -> View | None:
        order = tuple(sorted(range(weight.ndim), key=lambda axis: -weight.strides[axis]))
        offset = part.__array_interface__["data"][0] - weight.__array_interface__["data"][0]
        if (
            part.dtype != weight.dtype
            or not 0 <= offset < weight.nbytes
            or not weight.transpose(order).flags.c_contiguous
        ):
            return None
        strides = tuple(stride // part.itemsize for stride in part.strides)
        reaches = [(size - 1) * stride for size, stride in zip(part.shape, strides, strict=True)]
        first = offset // part.itemsize
        is_inside = (
            first + sum(min(x, 0) for x in reaches) >= 0 and first + sum(max(x, 0) for x in reaches) < weight.size
        )
        return cls(order, first, part.shape, strides) if is_inside and part.size else None

    def of(self, weight: Array) -> Array:
        flat = np.ascontiguousarray(weight.transpose(self.order)).reshape(-1)
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat.view(np.uint8), self.offset * flat.itemsize, strides)

    def staged(self, weight: Any) -> Any:
        """The same in JAX, so that the weight gets its gradient."""
        for view in (lambda x: x.reshape(self.shape), lambda x: x.T):
            with contextlib.suppress(ValueError):
                if np.array_equal(view(places := np.arange(weight.size).reshape(weight.shape)), self.of(places)):
                    return view(weight)
        return weight.reshape(-1)[self.of(places)]


class Weights:
    def __init__(self, model: Any) -> None:
        found = list(_held("", model, set(), 0))
        self.modules = [one for one in found if not is_array(one.thing)]
        self.named: list[Weight] = []
        self._by_memory: dict[Any, tuple[Weight, View | None]] = {}
        self._names: set[str] = set()
        self._constants: list[Any] = []  # Kept, so that no other array gets their addresses.
        self._found: set[Weight] = set()
        for path, array, learns in found:
            if is_array(array) and _memory_of(array) not in self._by_memory:
                learns = learns and is_real(array.dtype) and "batch_stats." not in path
                self.named.append(weight := Weight(self._unique(_COLLECTION.sub("", path)), array, learns))
                self._by_memory[_memory_of(array)] = weight, None

    def find(self, constant: Any) -> tuple[Weight, View | None]:
        """The weight, and how the constant shows it if the two are not the same."""
        if (memory := _memory_of(constant)) not in self._by_memory:
            self._constants.append(constant)
            self._by_memory[memory] = self._in_numpy(constant) or (self._unnamed(constant), None)
        self._found.add(self._by_memory[memory][0])
        return self._by_memory[memory]

    def _in_numpy(self, constant: Any) -> tuple[Weight, View | None] | None:
        weights = [weight for weight in self.named if isinstance(weight.array, np.ndarray)]
        if not weights or is_key(constant.dtype):
            return None
        array = np.asarray(constant)
        for weight in weights:
            if view := View.between(weight.array, array):
                return weight, view
        for weight in sorted(weights, key=lambda weight: weight in self._found):  # JAX copies to narrow a dtype.
            if weight.array.size == array.size and _narrowed(weight.array) == array.dtype:
                own = weight.array.astype(array.dtype, order="C")
                for shown in (own.reshape(array.shape), own.T):
                    if np.array_equal(shown, array):
                        return weight, None if _memory_of(shown) == _memory_of(own) else View.between(own, shown)
        return None

    def _unnamed(self, constant: Any) -> Weight:
        """Where no weight has a name, as behind an object that cannot be searched, the constants are the weights."""
        learns = is_real(constant.dtype) and constant.size > 1 and not any(weight.learns for weight in self.named)
        return Weight(self._unique("constant"), constant, learns, is_named=False)

    def _unique(self, name: str) -> str:
        numbered = (f"{name}_{number}" for number in range(1, len(self._names) + 2))
        name = name if name not in self._names else next(other for other in numbered if other not in self._names)
        self._names.add(name)
        return name


def as_jax_sees(weight: Weight) -> Array:
    array = weight.load()
    return array.astype(_narrowed(array), copy=False)


def _narrowed(array: Array) -> Any:
    return jax.dtypes.canonicalize_dtype(array.dtype)


def _memory_of(array: Any) -> Any:
    if isinstance(array, jax.Array):
        return id(array)
    array = np.asarray(array)
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def _held(path: str, thing: Any, seen: set[int], depth: int) -> Iterator[Held]:
    if id(thing) in seen or depth > _DEEPEST:
        return
    if is_array(thing):
        if isinstance(thing, jax.Array) or thing.dtype.kind not in "OUSMm":
            yield Held(path or "constant", thing)
        return
    if is_instance(thing, "flax.nnx", "Module"):
        yield from _in_nnx(path, thing, seen)
    elif is_keras(thing):
        yield from _in_keras(path, thing, seen)
    elif parts := _parts(thing):
        seen.add(id(thing))
        for key, part in parts:
            yield from _held(".".join(filter(None, (path, key))), part, seen, depth + 1)


def _parts(thing: Any) -> list[tuple[str, Any]]:
    if isinstance(thing, Mapping):
        return [(str(key), part) for key, part in thing.items()]
    if isinstance(thing, list | tuple):
        return list(zip(getattr(thing, "_fields", map(str, range(len(thing)))), thing, strict=True))
    if is_instance(thing, "flax.linen", "Module"):
        return [("", thing.variables)] if thing.scope else []
    if isinstance(thing, functools.partial):
        return _as_variables([("", thing.func), *(("", x) for x in thing.args), *thing.keywords.items()])
    if inspect.ismethod(thing):
        return [("", thing.__self__), ("", thing.__func__)]
    if inspect.isfunction(thing):
        return _as_variables(list(_variables_of(thing)))
    if isinstance(thing, type) or inspect.ismodule(thing) or is_instance(thing, "torch.nn", "Module"):
        return []
    attributes = getattr(thing, "__dict__", {})
    if "__wrapped__" in attributes:
        return [("", attributes["__wrapped__"])]
    is_model = callable(thing) or not jax.tree_util.all_leaves([thing])
    return list(attributes.items()) if is_model else []


def _as_variables(variables: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A model's or a dictionary's own names are clear without that of the variable."""
    return [(name if is_array(x) or isinstance(x, list | tuple) else "", x) for name, x in variables]


def _variables_of(function: Any) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            yield name, cell.cell_contents
    names = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    if function.__globals__.get("__name__", "").partition(".")[0] not in ("jax", "flax", "keras", "numpy", "torch"):
        yield from ((name, function.__globals__[name]) for name in _names_in(code) if name in function.__globals__)


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _in_nnx(path: str, model: Any, seen: set[int]) -> Iterator[Held]:
    from flax import nnx

    for keys, node in nnx.iter_graph(model):
        name = ".".join(map(str, filter(lambda key: key != "", (path, *keys))))
        if isinstance(node, nnx.Variable) and is_array(array := node.get_raw_value()):
            yield Held(name, array, isinstance(node, nnx.Param))
        elif is_array(node):
            yield Held(name, node, learns=False)
        elif isinstance(node, nnx.Module) and id(node) not in seen:
            seen.add(id(node))
            yield Held(name, node)


def _in_keras(path: str, layer: Any, seen: set[int]) -> Iterator[Held]:
    if id(layer) not in seen:
        seen.add(id(layer))
        yield Held(path, layer)
        prefix = f"{path}." if path else ""
        for inner in layer._flatten_layers(include_self=False, recursive=False):
            yield from _in_keras(prefix + inner.name, inner, seen)
        for variable in layer.weights:  # Those of the layers inside have their names by now.
            yield Held(prefix + variable.name, variable.value, variable.trainable)
