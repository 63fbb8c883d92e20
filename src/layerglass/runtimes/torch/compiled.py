"""What `torch.compile` does to a module: how to see it, switch it off for a while, and keep it in a copy."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
from torch import nn

from layerglass.runtimes.torch.private import force_eager

_ENTRIES = ("_compiled_call_impl", "forward")
"""Where `module.compile()` and `module.forward = torch.compile(module.forward)` put the compiled function."""


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Inside it, compiled code runs eagerly and is not compiled again for our hooks."""
    return force_eager()


def compiled(module: nn.Module) -> Any:
    """It gets a cache of its own if it can: past a few entries for one function, Dynamo silently runs eagerly."""
    isolated: dict[str, Any] = {
        key: True for key in ("isolate_recompiles",) if key in inspect.signature(torch.compile).parameters
    }
    return module if hasattr(module, "_orig_mod") else torch.compile(module, **isolated)


def is_compiled(module: nn.Module) -> bool:
    return any(hasattr(vars(module).get(entry), "get_compiler_config") for entry in _ENTRIES)


def compilers(model: nn.Module) -> list[Any]:
    """What `torch.compile(module)` keeps its back end in. A copy of the model has to share these."""
    return [vars(module)["dynamo_ctx"] for module in model.modules() if "dynamo_ctx" in vars(module)]


def compile_like(original: nn.Module, copy: nn.Module) -> None:
    """A deep copy loses `module.compile()`, and a compiled `forward` in it would still run the original."""
    for source, target in zip(original.modules(), copy.modules(), strict=True):
        for entry in _ENTRIES if "dynamo_ctx" not in vars(source) else ():
            if hasattr(function := vars(source).get(entry), "get_compiler_config"):
                compiler = inspect.getclosurevars(function).nonlocals["self"]  # type: ignore[arg-type]
                method = inspect.unwrap(function, stop=inspect.ismethod)  # type: ignore[arg-type]
                setattr(target, entry, compiler(method.__func__.__get__(target)))
