"""Stages a function whose Python code looks at the values of arrays, as in `if x.max() > 1` or `x[x > 0]`.

Such a function cannot be jitted. Here each array is staged and computed at once, so Python gets its answer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import set_current_trace, take_current_trace

from layerglass.base.arrays import Array
from layerglass.runtimes.jax.arrays import to_array

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def following_values(
    function: Callable[..., list[Any]], inputs: Sequence[Array], decisions: list[Array]
) -> Callable[..., list[Any]]:
    """The function to stage. Its last results are the arrays that Python read. `decisions` gets their values."""

    def followed(*staged: Any) -> list[Any]:
        with take_current_trace() as staging:
            trace = _BothWays(staging)
            with set_current_trace(trace):
                results = function(*(_Known(trace, *pair) for pair in zip(staged, inputs, strict=True)))
        decisions[:] = [to_array(one.value) for one in trace.read]
        return [trace.sides(one)[0] for one in (*results, *trace.read)]

    return followed


class _Known(jax.core.Tracer):  # type: ignore[misc,unused-ignore]
    __slots__ = ("staged", "value")

    def __init__(self, trace: _BothWays, staged: Any, value: Any) -> None:
        super().__init__(trace, jax.typeof(staged))
        self.staged, self.value = staged, value

    def to_concrete_value(self) -> Any:
        if all(self is not other for other in self._trace.read):
            self._trace.read.append(self)
        return self.value if not isinstance(self.value, jax.Array) or self.dtype.kind == "V" else np.asarray(self.value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self.to_concrete_value(), dtype)

    def __bool__(self) -> bool:
        return bool(self.to_concrete_value())

    def __int__(self) -> int:
        return int(self.to_concrete_value())

    def __index__(self) -> int:
        return self.to_concrete_value().__index__()

    def __float__(self) -> float:
        return float(self.to_concrete_value())

    def tolist(self) -> Any:
        return self.to_concrete_value().tolist()


class _BothWays(jax.core.Trace):  # type: ignore[misc,unused-ignore]
    def __init__(self, staging: Any) -> None:
        super().__init__()
        self._staging = staging
        self.read: list[_Known] = []

    def sides(self, operand: Any) -> tuple[Any, Any]:
        return (operand.staged, operand.value) if isinstance(operand, _Known) else (operand, operand)

    def _twice(self, function: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> list[_Known]:
        sides = list(map(self.sides, operands))
        with set_current_trace(self._staging):
            staged = function(*(pair[0] for pair in sides))
        with jax.core.eval_context():
            values = function(*(pair[1] for pair in sides))
        return [_Known(self, *pair) for pair in zip(staged, values, strict=True)]

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, _Known) else self._twice(lambda x: [jax.numpy.array(x)], [value])[0]

    def process_primitive(self, primitive: Any, operands: Sequence[Any], params: dict[str, Any], /) -> Any:
        def bound(*sides: Any) -> Sequence[Any]:
            results = primitive.bind(*sides, **params)
            return results if primitive.multiple_results else [results]

        results = self._twice(bound, operands)
        return results if primitive.multiple_results else results[0]

    def _with_functions(self, primitive: Any, functions: Sequence[Any], operands: Sequence[Any], params: Any) -> Any:
        """These functions can be called only once, so they are staged on their own first."""
        closed = jax.make_jaxpr(lambda *args: primitive.bind(*args, subfuns=functions, **params))(*operands)
        count = len(closed.consts)
        return self._twice(
            lambda *sides: jax.core.eval_jaxpr(closed.jaxpr, sides[:count], *sides[count:]), [*closed.consts, *operands]
        )

    def process_call(self, primitive: Any, function: Any, operands: Any, params: Any, /) -> Any:
        return self._with_functions(primitive, (function,), operands, params)

    def process_custom_jvp_call(self, primitive: Any, function: Any, jvp: Any, operands: Any, /, **params: Any) -> Any:
        return self._with_functions(primitive, (function, jvp), operands, params)

    def process_custom_vjp_call(
        self, primitive: Any, function: Any, forward: Any, backward: Any, operands: Any, /, **params: Any
    ) -> Any:
        return self._with_functions(primitive, (function, forward, backward), operands, params)
