"""A function, a Flax model or a Keras model, as one kind of thing: a pure function of its named inputs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from layerglass.base.errors import LayerglassError
from layerglass.formats.builtin import is_instance
from layerglass.runtimes.jax import is_keras
from layerglass.runtimes.jax.arrays import is_array, to_array
from layerglass.runtimes.jax.places import PATH_MARK
from layerglass.runtimes.jax.weights import Held
from layerglass.runtimes.model import InputSpec

_MARK = "_layerglass_path"
_ONE_INPUT = inspect.Parameter("inputs", inspect.Parameter.POSITIONAL_ONLY)


class Program:
    """A function. It is deployed as it is given."""

    is_jitted = False

    def __init__(self, thing: Any) -> None:
        self.thing = thing
        self._plain = getattr(thing, "__wrapped__", thing) if isinstance(thing, jax.stages.Wrapped) else thing
        inner = self._plain.func if isinstance(self._plain, functools.partial) else self._plain
        inner = getattr(inner, "__self__", inner)
        name = getattr(inner, "__name__", type(inner).__name__)
        self.label = "function" if name == "<lambda>" else name
        self.parameters = self._parameters()
        self.takes_others = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self.parameters)

    def _parameters(self) -> list[inspect.Parameter]:
        thing = self._plain
        if isinstance(thing, functools.partial) and thing.args and "method" not in thing.keywords:
            module = getattr(thing.func, "__self__", None)
            if is_instance(module, "flax.linen", "Module") and thing.func.__name__ == "apply":
                return [p for p in _parameters_of(module) if p.name not in thing.keywords]
        return _parameters_of(thing)

    def input_specs(self) -> list[InputSpec]:
        spreads = any(p.kind is p.VAR_POSITIONAL for p in self.parameters)
        named = [p for p in self.parameters if p.kind < p.VAR_POSITIONAL or (p.kind is p.KEYWORD_ONLY and not spreads)]
        return [InputSpec(p.name, required=p.default is p.empty) for p in named]

    def call(self, arguments: Mapping[str, Any]) -> Any:
        args, kwargs = self._arranged(arguments)
        return self.thing(*args, **kwargs)

    @contextlib.contextmanager
    def watching(self, on_call: Callable[[Mapping[str, Any]], None]) -> Iterator[None]:
        """Only an object's calls can be seen, and only outside `jit`, where its inputs have values."""
        kind = type(self.thing)
        call, was_own = kind.__call__, "__call__" in vars(kind)
        if not inspect.isfunction(call):
            yield
            return

        @functools.wraps(call)
        def watched(model: Any, *args: Any, **kwargs: Any) -> Any:
            if model is self.thing and not isinstance(jax.numpy.zeros(()), jax.core.Tracer):
                on_call(jax.tree.map(lambda x: to_array(x) if is_array(x) else x, self._by_name(args, kwargs)))
            return call(model, *args, **kwargs)

        kind.__call__ = watched
        try:
            yield
        finally:
            setattr(kind, "__call__", call) if was_own else delattr(kind, "__call__")

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = [p.name for p in self.parameters if p.kind < p.VAR_POSITIONAL]
        return {names[place] if place < len(names) else str(place): x for place, x in enumerate(args)} | dict(kwargs)

    def _arranged(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """By position where possible, since `vmap` and `static_argnums` count positions."""
        keywords, args = dict(arguments), []
        for parameter in self.parameters:
            if parameter.kind is parameter.VAR_POSITIONAL:
                has_keywords = self.parameters[-1].kind is parameter.VAR_KEYWORD
                others = [name for name in keywords if all(name != p.name for p in self.parameters)]
                args += [keywords.pop(name) for name in others if name.isdigit() or not has_keywords]
            elif parameter.kind > parameter.VAR_POSITIONAL or parameter.name not in keywords:
                break
            else:
                args.append(keywords.pop(parameter.name))
        return args, keywords


class NnxProgram(Program):
    """Each call gets a copy, since dropout counts its draws and batch norm updates its statistics."""

    is_jitted = True

    def call(self, arguments: Mapping[str, Any]) -> Any:
        try:
            return self._call_copy(arguments, marked=True)
        except ValueError:  # Modules with different marks cannot be stacked.
            return self._call_copy(arguments, marked=False)

    def _call_copy(self, arguments: Mapping[str, Any], marked: bool) -> Any:
        """`nnx.jit` and `nnx.scan` copy the modules again, and only a mark tells those copies their paths."""
        from flax import nnx

        model = getattr(self.thing, "__self__", self.thing)
        copy = nnx.merge(*nnx.split(model), copy=True)
        args, kwargs = self._arranged(arguments)
        modules = [Held(".".join(map(str, keys)), x) for keys, x in nnx.iter_graph(copy) if isinstance(x, nnx.Module)]
        for path, module, _ in modules if marked else ():
            if callable(module):
                setattr(module, _MARK, path)
        with named_scopes(modules):
            return (copy if model is self.thing else getattr(copy, self.thing.__name__))(*args, **kwargs)


class KerasProgram(Program):
    is_jitted = True

    def __init__(self, model: Any) -> None:
        if not model.built:
            raise LayerglassError(f"{model.name}: it has no weights yet; call it once, or build it")
        self._declared = getattr(model, "_functional", None) or model
        self._inputs: Sequence[Any] = getattr(self._declared, "_inputs", None) or ()
        super().__init__(model)
        self.label = model.name

    def _parameters(self) -> list[inspect.Parameter]:
        return [_ONE_INPUT] if self._inputs else _parameters_of(self.thing.call)

    def input_specs(self) -> list[InputSpec]:
        declared = [
            InputSpec(name, x.dtype, tuple(x.shape)) for name, x in zip(self._names(), self._inputs, strict=True)
        ]
        return [*declared, InputSpec("training", required=False)] if declared else super().input_specs()

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = super()._by_name(args, kwargs)
        if self._inputs:
            named |= zip(self._names(), jax.tree.leaves(named.pop(_ONE_INPUT.name)), strict=True)
        return named

    def _names(self) -> list[str]:
        return [x.name if not x.name.startswith("keras_tensor") else f"input_{i}" for i, x in enumerate(self._inputs)]

    def call(self, arguments: Mapping[str, Any]) -> Any:
        import keras

        if self._inputs:
            arrays = [arguments[name] for name in self._names()]
            settings = {"training": arguments["training"]} if "training" in arguments else {}
            arguments = {
                _ONE_INPUT.name: keras.tree.pack_sequence_as(self._declared._inputs_struct, arrays),
                **settings,
            }
        args, kwargs = self._arranged(arguments)
        with keras.StatelessScope():
            return self.thing(*args, **kwargs)


def program_of(thing: Any) -> Program:
    name = type(thing).__name__
    if is_keras(thing):
        return KerasProgram(thing)
    if not callable(thing):
        raise LayerglassError(f"{name}: it has no __call__; pass the method that runs it")
    if is_instance(getattr(thing, "__self__", thing), "flax.nnx", "Module"):
        return NnxProgram(thing)
    if is_instance(thing, "flax.linen", "Module") and thing.scope is None:
        raise LayerglassError(f"{name}: a Linen module holds no weights; pass model.bind(variables)")
    return Program(thing)


def _parameters_of(function: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


@contextlib.contextmanager
def named_scopes(modules: Sequence[Held]) -> Iterator[None]:
    """Inside the block, each of these modules runs in a scope with its path. NNX opens no scopes itself."""
    paths = {id(one.thing): one.path for one in modules}
    kinds = {kind for one in modules for kind in type(one.thing).__mro__[:-1] if "__call__" in vars(kind)}
    before = {kind: vars(kind)["__call__"] for kind in kinds}

    def scoped(call: Any) -> Any:
        @functools.wraps(call)
        def in_scope(module: Any, *args: Any, **kwargs: Any) -> Any:
            path = paths.get(id(module), vars(module).get(_MARK))
            with contextlib.nullcontext() if path is None else jax.named_scope(PATH_MARK + path):
                return call.__get__(module, type(module))(*args, **kwargs)

        return in_scope

    try:
        for kind, call in before.items():
            kind.__call__ = scoped(call)  # type: ignore[method-assign]
        yield
    finally:
        for kind, call in before.items():
            kind.__call__ = call  # type: ignore[method-assign]
