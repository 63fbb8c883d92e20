"""JAX functions, and Flax and Keras models. This file and `defaults` import no JAX."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from layerglass.base.errors import LayerglassError, require
from layerglass.formats.builtin import is_instance
from layerglass.runtimes.jax.defaults import DEFAULTS
from layerglass.runtimes.model import Model, Placement, Runtime


def is_keras(thing: Any) -> bool:
    """On PyTorch's backend a Keras layer is an nn.Module, and runs as one."""
    return is_instance(thing, "keras", "Layer") and not is_instance(thing, "torch.nn", "Module")


def _recognizes(thing: Any) -> bool:
    if is_keras(thing) or is_instance(thing, "flax.nnx", "Module") or is_instance(thing, "flax.linen", "Module"):
        return True
    if "jax" not in sys.modules or not callable(thing) or isinstance(thing, type):
        return False
    return _takes_inputs(thing) and (_is_function(thing) or _holds_arrays(thing))


def _is_function(thing: Any) -> bool:
    is_wrapped = type(thing).__module__.partition(".")[0] in ("jax", "jaxlib", "flax", "equinox")
    return inspect.isfunction(thing) or inspect.ismethod(thing) or isinstance(thing, functools.partial) or is_wrapped


def _holds_arrays(thing: Any) -> bool:
    jax = sys.modules["jax"]
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((thing, getattr(thing, "__dict__", None))))


def _takes_inputs(function: Any) -> bool:
    """A function that needs no argument is one that builds a model."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    return any(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)


def _open(thing: Any, placement: Placement) -> Model:
    name = type(thing).__name__
    if is_keras(thing) and (backend := sys.modules["keras"].backend.backend()) != "jax":
        raise LayerglassError(f"{name}: Keras runs on {backend} here; set KERAS_BACKEND=jax before importing it")
    require("jax", "jax", f"{name}: running it")
    from layerglass.runtimes.jax.model import JaxModel
    from layerglass.runtimes.jax.programs import program_of

    return JaxModel(program_of(thing))


RUNTIME = Runtime(
    "JAX",
    _recognizes,
    _open,
    takes="A function of its inputs, jitted or not; a Flax Linen or NNX model; a Keras 3 model",
    extra="jax",
    defaults=DEFAULTS,
)
