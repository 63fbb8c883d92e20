"""Turns a program and its inputs into a jaxpr, with its backward pass if that is asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from layerglass.base.arrays import Array
from layerglass.runtimes.inputs.nesting import leaves, non_tensors, rebuilt
from layerglass.runtimes.jax.arrays import is_real
from layerglass.runtimes.jax.branches import NEEDS_VALUES, following_values
from layerglass.runtimes.jax.kernels import bind, body_of, opened
from layerglass.runtimes.jax.programs import Program, named_scopes
from layerglass.runtimes.jax.weights import Weight, Weights
from layerglass.runtimes.trace import GRADIENT


@dataclass(frozen=True)
class Staged:
    closed: Any
    """The jaxpr takes `weights`, then the inputs. It gives `outputs`, then a result for each of `decisions`."""
    inputs: list[str]
    outputs: list[str]
    others: list[str]
    """The outputs that are no arrays."""
    decisions: list[Array]
    """What Python read from arrays while it ran. The jaxpr holds for these values alone."""
    weights: Sequence[Weight] = ()

    def run_jitted(self, weights: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        return self._jitted(self.closed.consts, [*weights, *inputs])

    def __post_init__(self) -> None:
        jaxpr = self.closed.jaxpr  # Constants are passed in, or the compiler would fold them slowly.
        object.__setattr__(
            self, "_jitted", jax.jit(lambda constants, args: jax.core.eval_jaxpr(jaxpr, constants, *args))
        )

    _jitted: Any = dataclasses.field(init=False, repr=False)


def arrays_in(arguments: Mapping[str, Any]) -> dict[str, Array]:
    return {leaf: array for name, thing in arguments.items() for leaf, array in leaves(name, thing)}


def with_arrays(arguments: Mapping[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: rebuilt(name, thing, lambda leaf, _: arrays[leaf]) for name, thing in arguments.items()}


def named_results(result: Any) -> dict[str, Any]:
    """Named as other runtimes name theirs: by their keys, and "output" where they have none."""
    found = {}
    for keys, leaf in jax.tree_util.tree_flatten_with_path(result)[0]:
        if isinstance(leaf, jax.Array | np.ndarray | jax.core.Tracer):
            name = jax.tree_util.keystr(keys, simple=True, separator=".")
            found[name if name and not name[0].isdigit() else f"output.{name}".rstrip(".")] = leaf
    return found


def stage(program: Program, arguments: Mapping[str, Any], weights: Weights) -> Staged:
    inputs = arrays_in(arguments)
    outputs: list[str] = []
    others: list[str] = []
    decisions: list[Array] = []

    def staged(*arrays: Any) -> list[Any]:
        result = program.call(with_arrays(arguments, dict(zip(inputs, arrays, strict=True))))
        found = named_results(result)
        outputs[:], others[:] = found, [name for name, _ in non_tensors("", result)]
        return list(found.values())

    with named_scopes(weights.modules):
        try:
            closed = jax.make_jaxpr(staged)(*inputs.values())
        except NEEDS_VALUES:
            closed = jax.make_jaxpr(following_values(staged, list(inputs.values()), decisions))(*inputs.values())
    return Staged(closed, list(inputs), outputs, others, decisions)


def stage_backward(
    forward: Staged, arrays: Mapping[str, Array], seeds: Mapping[str, Array], weights: Weights
) -> Staged:
    """`arrays` holds the forward inputs and, after them, the seeds."""
    reached = dict.fromkeys(weights.find(constant)[0] for constant in _constants(forward.closed))
    nested = {weights.find(constant)[0] for constant in _constants_in_loops(forward.closed.jaxpr)}
    learning = [weight for weight in reached if weight.learns and weight not in nested]
    floats = [name for name in forward.inputs if is_real(arrays[name].dtype)]

    def both_passes(stored: list[Any], given: list[Any]) -> list[Any]:
        inputs = dict(zip(arrays, given, strict=True))

        def forward_pass(stored: list[Any], varied: list[Any]) -> tuple[list[Any], list[Any]]:
            known = dict(zip(learning, stored, strict=True))

            def substitute(constant: Any) -> Any:
                weight, view = weights.find(constant)
                return constant if weight not in known else view.staged(known[weight]) if view else known[weight]

            current = inputs | dict(zip(floats, varied, strict=True))
            results = _inlined(*opened(forward.closed), [current[name] for name in forward.inputs], substitute)
            return [results[forward.outputs.index(name)] for name in seeds], results

        _, pull, results = jax.vjp(forward_pass, stored, [inputs[name] for name in floats], has_aux=True)
        of_weights, of_inputs = pull([inputs[GRADIENT + name] for name in seeds])
        count = len(forward.outputs)
        return [*results[:count], *of_weights, *of_inputs, *results[count:]]

    closed = jax.make_jaxpr(both_passes)([weight.array for weight in learning], list(arrays.values()))
    gradients = [GRADIENT + name for name in (*(weight.name for weight in learning), *floats)]
    return Staged(closed, list(arrays), forward.outputs + gradients, forward.others, forward.decisions, learning)


def _is_jit(equation: Any) -> bool:
    return equation.primitive.name in ("jit", "pjit")


def _constants(closed: Any) -> Iterator[Any]:
    jaxpr, constants = opened(closed)
    yield from constants
    for equation in filter(_is_jit, jaxpr.eqns):
        yield from _constants(equation.params["jaxpr"])


def _constants_in_loops(jaxpr: Any, hidden: bool = False) -> Iterator[Any]:
    """Those that a jitted function holds inside a loop or a branch. They cannot be replaced, so get no gradient."""
    for equation in jaxpr.eqns:
        for param in equation.params.values():
            for body in param if isinstance(param, tuple) else (param,):
                if hasattr(body, "eqns"):
                    inner, constants = opened(body)
                    is_hidden = hidden or not _is_jit(equation)
                    yield from constants if is_hidden else ()
                    yield from _constants_in_loops(inner, is_hidden)


def _inlined(jaxpr: Any, constants: Sequence[Any], args: Sequence[Any], substitute: Callable[[Any], Any]) -> list[Any]:
    """Evaluates a jaxpr with other constants, also inside the jitted functions that hold some."""
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(substitute, constants), *args), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        scopes = source_info_util.current_name_stack() + equation.source_info.name_stack
        with source_info_util.user_context(equation.source_info.traceback, name_stack=scopes):
            body = (
                body_of(equation)
                if _is_jit(equation) and any(True for _ in _constants(equation.params["jaxpr"]))
                else None
            )
            results = _inlined(*body, operands, substitute) if body else bind(equation, operands)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
