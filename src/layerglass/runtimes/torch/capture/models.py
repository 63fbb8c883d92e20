"""The models that a capture watches: their modules, their parameters, and which parts of them are compiled."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from layerglass.runtimes.inputs.nesting import enclosing_paths
from layerglass.runtimes.torch.compiled import is_compiled
from layerglass.runtimes.torch.private import COMPILED_CALL, own_modules, own_parameters, wrapped_by_compiler

REPLICATORS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class Models:
    """The first model's paths are its own. Those of any other begin with the name of its class."""

    def __init__(self, patterns: Sequence[str], eager: bool = False) -> None:
        self.patterns, self.eager = patterns, eager
        self.roots: dict[str, nn.Module] = {}
        self.paths: dict[int, str] = {}
        """By the module's id."""
        self.modules: list[tuple[str, nn.Module]] = []
        self.compiled: set[str] = set()
        """The paths of the modules that run as compiled code. Hooks inside them would change that code."""
        self.wrappers: dict[str, nn.Module] = {}
        """What `torch.compile` gave for a module, if the model does not hold that itself."""
        self.in_compiled_function = False
        """The models are called by compiled code, so that no call of a module can be seen."""

    @property
    def is_compiled(self) -> bool:
        return bool(self.compiled) or self.in_compiled_function

    def add(self, model: nn.Module) -> None:
        inside = set(map(id, model.modules()))
        self.roots = {name: root for name, root in self.roots.items() if id(root) not in inside}
        name = class_name(model) if self.roots else ""
        while name in self.roots:
            name += "'"
        self.roots[name] = model
        self.refresh()

    def refresh(self) -> None:
        """A model may have been changed or compiled since."""
        self.paths, self.modules, self.compiled = {}, [], set(self.wrappers)
        self.paths.update({id(wrapper): path for path, wrapper in self.wrappers.items()})
        for prefix, root in self.roots.items():
            for name, module in root.named_modules(prefix=prefix):
                if id(module) in self.paths:
                    continue
                path = name if self.eager else ".".join(part for part in name.split(".") if part != "_orig_mod")
                self.paths[id(module)] = path
                self.modules.append((path, module))
                if not self.eager and (is_compiled(module) or wrapped_by_compiler(module) is not None):
                    self.compiled.add(path)

    def visible(self) -> Iterator[tuple[str, nn.Module]]:
        """The modules whose calls can be recorded."""
        seen: set[str] = set()
        for path, module in () if self.in_compiled_function else self.modules:
            hidden = self.compiled and any(above in self.compiled for above in enclosing_paths(path) if above != path)
            if not hidden and path not in seen:  # `torch.compile` puts a wrapper of the same path before a module.
                yield path, self.wrappers.get(path, module)
            seen.add(path)

    def matches(self, pattern: str) -> set[str]:
        pattern = pattern if self.eager else pattern.replace("_orig_mod.", "")
        return {path for path, _ in self.modules if fnmatch.fnmatchcase(path, pattern)}

    def chosen(self) -> set[str]:
        paths = {path for path, _ in self.modules}
        named = set().union(*map(self.matches, self.patterns))
        return {path for path in paths if not named.isdisjoint(enclosing_paths(path))} if self.patterns else paths

    def parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        seen: set[int] = set()
        for path, module in self.modules:
            for key, parameter in own_parameters(module).items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield f"{path}.{key}".lstrip("."), parameter

    def parameter_names(self) -> dict[str, str]:
        """For each name of a parameter, its first. Tied weights have several."""
        first: dict[int, str] = {}
        return {
            (name := f"{path}.{key}".lstrip(".")): first.setdefault(id(parameter), name)
            for path, module in self.modules
            for key, parameter in own_parameters(module).items()
        }


def unwrapped_module(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, REPLICATORS) else wrapped_by_compiler(module)
    return module if inner is None else unwrapped_module(inner)


def class_name(module: nn.Module) -> str:
    """The user's class, which FSDP2 replaces by a subclass."""
    inner = wrapped_by_compiler(module)
    kind = type(module if inner is None else inner)
    return kind.__bases__[-1].__name__ if kind.__bases__[0].__name__ == "FSDPModule" else kind.__name__


def hook_compiled_call(
    path: str, module: nn.Module, enter: Callable[..., Any], leave: Callable[..., Any], stack: contextlib.ExitStack
) -> bool:
    """After `module.compile()`, hooks would be compiled too, so the call is wrapped. False for any other module."""
    compiled = vars(module).get(COMPILED_CALL)
    if compiled is None:
        return False

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        enter(path, module, args, kwargs)
        result = None
        try:
            return (result := compiled(*args, **kwargs))
        finally:
            leave(module, args, result)

    def restore() -> None:
        if vars(module).get(COMPILED_CALL) is call:
            vars(module)[COMPILED_CALL] = compiled

    vars(module)[COMPILED_CALL] = call
    stack.callback(restore)
    return True


def calling_module(module: nn.Module) -> nn.Module:
    """The outermost module that holds this one and has a method running, such as `training_step`. Else this one."""
    found = module
    for frame, _ in traceback.walk_stack(None):
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, nn.Module) and any(part is found for part in owner.modules()):
            found = owner
    return found


def outermost_modules(holding: nn.Module | None = None) -> list[nn.Module]:
    """The modules of this process that are in no other: all, or those that hold the given one.

    A framework such as Lightning calls a model's parts and never the model, and modules do not know their parents.
    """
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module) and "_modules" in vars(thing)]
    inner = {id(child) for module in modules for child in own_modules(module).values()}
    roots = [module for module in modules if id(module) not in inner]
    return [root for root in roots if holding is None or any(part is holding for part in root.modules())]
