"""Measures what MindSpore's approximate CPU kernels change. Its tanh and exp have only four or five digits in float32.

A later step can make far more of that error: GELU's `1 + tanh(x)` cancels for negative x. So the steps that follow
run once more, on exact results, up to the next matrix product.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np

from layerglass.base.arrays import PLAIN_FLOAT32, Array, finite
from layerglass.base.distance import MASKED_BELOW, norm, ratio, relative_error
from layerglass.formats.calls import Approximation
from layerglass.graph.operators import PRODUCTS, Op, plain_name
from layerglass.runtimes.mindspore.calls import Call
from layerglass.runtimes.mindspore.operators import MINDSPORE_OPERATORS, kind_of
from layerglass.runtimes.mindspore.tensors import contents_key, to_array, to_tensor
from layerglass.runtimes.trace import Kernel, Kind, StepError

_Function = Callable[[Array], Array]
_FUNCTIONS: dict[str, _Function] = {"tanh": np.tanh, "exp": np.exp}
_WORST = 1.5e-4
"""Its tanh is 1e-4 off where it turns into 1. A kernel that is further off is wrong."""
_WORST_SLOPE = 2e-3
_KEPT = 16
_NEGLIGIBLE = PLAIN_FLOAT32 / 4
_PLAIN_FUNCTIONS = re.compile("neg|abs|log.{0,2}|expm1|reciprocal|m(ax|in)imum|sin|cos|cumsum.*")


def _mish_slope(x: Array, tanh: _Function) -> Array:
    softplus = np.logaddexp(0, x)
    return np.asarray((gate := tanh(softplus)) + x * np.exp(x - softplus) * (1 - gate**2))


_SLOPES: dict[str, Callable[[Array, _Function], Array]] = {
    "tanh": lambda x, tanh: 1 - tanh(x) ** 2,
    "exp": lambda x, tanh: np.exp(x),
    "mish": _mish_slope,
}
"""The derivatives that are built on those kernels."""


class _Exact(NamedTuple):
    array: Array
    effect: Approximation


class Approximations:
    def __init__(self, keeps_all: bool = False) -> None:
        """A backward pass needs all the exact results. Otherwise only the latest are held."""
        self._keeps_all = keeps_all
        self._exact: dict[Hashable, _Exact] = {}
        self._shapes: set[tuple[int, ...]] = set()
        self.in_gradients = 0.0
        """About what they do to the gradients. It counts the derivatives that `note_slope` was told of."""

    def of(self, array: Array) -> Approximation | None:
        exact = self._find(array)
        return exact.effect if exact and max(exact.effect) > _NEGLIGIBLE else None

    def error_of(self, arrays: Iterable[Array]) -> float:
        return max((effect.error for effect in map(self.of, arrays) if effect), default=0.0)

    def concerns(self, op: str) -> bool:
        """False if the operator can be left alone."""
        return bool(self._exact) or plain_name(op) in _SLOPES

    def may_be_off(self, tensors: Sequence[Any]) -> list[Array]:
        return [to_array(tensor) for tensor in tensors if tuple(tensor.shape) in self._shapes]

    def before(self, call: Call, tensors: Sequence[Any]) -> Callable[[Any], None] | None:
        """Call it before an operator runs, which may write to its tensors. Then give the result to the function."""
        function = _FUNCTIONS.get(plain_name(call.op))
        if function and len(tensors) == 1 and (x := to_array(tensors[0])).dtype == np.float32:
            wanted, moved = _wide(function, x), [_wide(function, exact) for exact in self._exactly([x]) or ()]
            return lambda returned: self._after_kernel(wanted, moved, to_array(returned), _WORST)
        if self._exact and _can_run_twice(call.op) and self._exactly(self.may_be_off(tensors)):
            with contextlib.suppress(StepError):
                results = call(self._exactly(list(map(to_array, tensors))) or ())
                return lambda returned: self._note(results, list(map(to_array, call.results(returned))))
        return None

    def after_derivative(self, op: str, kernel: Kernel, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        """`op` is the forward operator. The inputs start with the gradient of its result."""
        exact = self._exactly(inputs)
        if (slope := _SLOPES.get(plain_name(op))) and len(inputs) == 2 and results[0].dtype == np.float32:
            wanted, *moved = (seed * _wide(slope, x, np.tanh) for seed, x in filter(None, (inputs, exact)))
            self._after_kernel(wanted, moved, results[0], _WORST_SLOPE, inputs[0])
        elif exact and _can_run_twice(op):
            self._note(kernel(exact), results)

    def note_slope(self, op: str, tensors: Sequence[Any]) -> None:
        """For a backward pass whose steps are not seen."""
        slope = _SLOPES.get(name) if (name := plain_name(op)) != "exp" else None  # That one's slope is its result.
        if slope and tensors and (x := to_array(tensors[0])).dtype == np.float32:
            found = _wide(slope, x, lambda x: to_array(ms.ops.tanh(to_tensor(x.astype(np.float32)))))
            self.in_gradients = max(self.in_gradients, min(relative_error(_wide(slope, x, np.tanh), found), 1.0))

    def _find(self, array: Array) -> _Exact | None:
        return self._exact.get(contents_key(array)) if array.shape in self._shapes else None

    def _exactly(self, arrays: Sequence[Array]) -> list[Array] | None:
        """None if no approximate kernel has changed any of them."""
        known = list(map(self._find, arrays))
        return [exact.array if exact else x for exact, x in zip(known, arrays, strict=True)] if any(known) else None

    def _after_kernel(self, wanted: Array, moved: list[Array], found: Array, worst: float, *scales: Array) -> None:
        """`wanted` is the exact result for the real inputs. `moved` holds that for the exact inputs, if they differ."""
        size = max(float(np.abs(finite(x)).max(initial=0)) for x in (wanted, *scales))
        with np.errstate(all="ignore"):
            is_right = np.abs(finite(found - wanted)).max(initial=0) <= worst * size
        if is_right and (moved or relative_error(wanted, found) > _NEGLIGIBLE):
            self._note(moved or [wanted], [found])

    def _note(self, wanted: Sequence[Array], found: Sequence[Array]) -> None:
        for exact, result in zip(wanted, found, strict=False):
            is_alike = result.dtype == np.float32 and exact.shape == result.shape
            if is_alike and 0 < (error := relative_error(exact, result)) < 1:
                self._exact[contents_key(result)] = _Exact(exact, Approximation(error, _in_statistics(exact, result)))
                self._shapes.add(result.shape)
                self.in_gradients = max(self.in_gradients, error)
                if not self._keeps_all and len(self._exact) > _KEPT:
                    del self._exact[next(iter(self._exact))]


def _in_statistics(exact: Array, found: Array) -> float:
    """How far the extremes, the mean or the norm have moved, each against the tensor's size."""
    own, theirs = (np.where(exact > MASKED_BELOW, finite(x), 0).astype(np.float64) for x in (exact, found))
    ends = max(abs(theirs.max() - own.max()), abs(theirs.min() - own.min()))
    sums = max(abs(norm(theirs) - norm(own)), abs(theirs.mean() - own.mean()) * math.sqrt(own.size))
    return max(ratio(float(ends), float(np.abs(own).max())), ratio(float(sums), norm(own)))


def _can_run_twice(op: str) -> bool:
    """An unknown operator may draw random numbers or wait for another rank."""
    canonical, kind = MINDSPORE_OPERATORS.canonical(op), kind_of(op)
    is_known = canonical is not Op.OTHER or kind is Kind.MOVE or _PLAIN_FUNCTIONS.fullmatch(plain_name(op))
    return bool(is_known) and canonical not in PRODUCTS and kind in (Kind.MOVE, Kind.ARITHMETIC)


def _wide(function: Callable[..., Array], x: Array, *others: Any) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(function(x.astype(np.float64), *others), np.float32)


def runs_on_cpu() -> bool:
    return bool(ms.get_context("device_target") == "CPU")
