"""Hooks a model's modules, and names their tensors and arguments."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from layerglass.runtimes.inputs.nesting import leaves

Tensors = dict[str, torch.Tensor]


def hook_modules(
    modules: Iterable[tuple[str, nn.Module]], enter: Callable[..., Any], leave: Callable[..., Any], **options: bool
) -> contextlib.ExitStack:
    """Until the result is closed, calls `enter(path, module, args)` before each call and `leave` after it.

    `leave` is called if the module raises, too. `options` are those of `register_forward_pre_hook`.
    """
    hooks, handles = contextlib.ExitStack(), list[Any]()
    hooks.callback(lambda: [handle.remove() for handle in handles])  # Faster than a context for each.
    for path, module in modules:
        if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
            handles.append(module.register_forward_pre_hook(functools.partial(enter, path), **options))
            handles.append(module.register_forward_hook(leave, always_call=True))
    return hooks


def stored_tensors(module: nn.Module) -> Tensors:
    return dict((*module.named_parameters(), *module.named_buffers()))


def device_of(module: nn.Module) -> torch.device:
    """Accelerate keeps offloaded weights on "meta", and its hooks know where they run."""
    stored = (x.device for x in itertools.chain(module.parameters(), module.buffers()))
    if (device := next(stored, torch.device("cpu"))).type != "meta":
        return device
    hooks = (getattr(part, "_hf_hook", None) for part in module.modules())
    wanted = (getattr(one, "execution_device", None) for hook in hooks for one in getattr(hook, "hooks", [hook]))
    return next((torch.device(one) for one in wanted if one is not None), device)


def named_tensors(thing: Any, name: str = "") -> Tensors:
    if isinstance(thing, torch.Tensor):  # The usual case, which a capture meets at every call.
        return {name or "output": thing}
    return {key: leaf for key, leaf in leaves(name, thing) if isinstance(leaf, torch.Tensor)}


def signature_of(module: nn.Module) -> list[inspect.Parameter]:
    """PEFT's wrappers hand their arguments on to the model inside."""
    try:
        own = list(inspect.signature(module.forward).parameters.values())
        takes_anything = all(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in own)
        inner = getattr(module, "get_base_model", None) if takes_anything else None
        return signature_of(inner()) if inner and inner() is not module else own
    except ValueError:  # TorchScript's methods have no signature.
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]


def named_arguments(signature: Iterable[inspect.Parameter], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An argument that the signature does not name gets its position as its name."""
    names = [parameter.name for parameter in signature if parameter.kind < parameter.VAR_POSITIONAL]
    return {names[at] if at < len(names) else str(at): item for at, item in enumerate(args)} | kwargs
