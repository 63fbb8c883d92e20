"""Finds the runs of equations that spell out one call of GELU or softmax, so that each can be one step."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from layerglass.runtimes.jax.kernels import FunctionKernel, body_of
from layerglass.runtimes.jax.places import frames_of

_NAMES = {inspect.unwrap(getattr(jax.nn, name)).__code__: name for name in ("gelu", "softmax")}


class FunctionCall(NamedTuple):
    name: str
    kernel: FunctionKernel
    invars: list[Any]
    outvars: list[Any]
    source_info: Any


def grouped(jaxpr: Any) -> Iterator[Any]:
    """The jaxpr's equations, with a `FunctionCall` in the place of each such run."""
    last_reader = {atom: place for place, equation in enumerate(jaxpr.eqns) for atom in _variables(equation.invars)}
    last_reader |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))
    end = 0
    for call, group in itertools.groupby(jaxpr.eqns, _call_behind):
        equations = list(group)
        end += len(equations)
        made = [variable for equation in equations for variable in equation.outvars]
        reads = {atom for equation in equations for atom in _variables(equation.invars)} - set(made)
        results = [variable for variable in made if last_reader.get(variable, 0) >= end]
        if call and len(reads) == len(results) == 1 and (found := _as_call(call[0], equations, *reads, *results)):
            yield found
        else:
            yield from equations


def log_softmax(equation: Any) -> FunctionCall | None:
    """JAX jits this one, so it is one equation already. As a call, it can be tried on other axes."""
    body = body_of(equation)
    is_plain = body and len(equation.invars) == len(equation.outvars) == 1
    if not body or not is_plain or equation.params.get("name") != "log_softmax":
        return None
    found = _as_call("log_softmax", body[0].eqns, *equation.invars, *equation.outvars)
    return found and found._replace(source_info=equation.source_info)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _call_behind(equation: Any) -> tuple[str, list[Any]] | None:
    """The function's name, and the frames that called it."""
    if any(type(entry).__name__ == "Transform" for entry in equation.source_info.name_stack.stack):
        return None
    frames = list(frames_of(equation.source_info.traceback))
    return next(((_NAMES[code], frames[i + 1 :]) for i, (code, _) in enumerate(frames) if code in _NAMES), None)


def _as_call(name: str, equations: Sequence[Any], operand: Any, result: Any) -> FunctionCall | None:
    names = [equation.primitive.name for equation in equations]
    if (operand.aval.shape, operand.aval.dtype) != (result.aval.shape, result.aval.dtype):
        return None
    if name == "gelu" and sum(map(names.count, ("tanh", "erf", "erfc"))) == 1:
        settings: dict[str, Any] = {"approximate": "tanh" in names}
    elif name != "gelu" and names.count("reduce_sum") == 1 and not any(map(body_of, equations)):
        axes = equations[names.index("reduce_sum")].params["axes"]
        settings = {"axis": int(axes[0]) if len(axes) == 1 else tuple(axes)}
    else:
        return None
    kernel = FunctionKernel(name, operand.aval.dtype, settings)
    return FunctionCall(name, kernel, [operand], [result], equations[0].source_info)
