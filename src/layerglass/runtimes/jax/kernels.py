"""One equation, or one call of a well-known function, as a step that can run again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from layerglass.base.arrays import Array
from layerglass.base.errors import one_line
from layerglass.runtimes.jax.arrays import is_key, to_array, to_operand, widest
from layerglass.runtimes.trace import StepError

_BODIES = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_DTYPES = ("new_dtype", "preferred_element_type", "out_dtype", "dtype")
_SETTINGS = ("axes", "axis", "dimension", "reverse", "permutation", "y", "k")
_FUNCTIONS: dict[str, Any] = {
    "gelu": jax.jit(jax.nn.gelu, static_argnames="approximate"),
    "softmax": jax.jit(jax.nn.softmax, static_argnames="axis"),
    "log_softmax": jax.jit(jax.nn.log_softmax, static_argnames="axis"),
}


def body_of(equation: Any) -> tuple[Any, Sequence[Any]] | None:
    """For an equation that only calls other equations: their jaxpr and its constants."""
    body = equation.params.get(_BODIES.get(equation.primitive.name, ""))
    return None if body is None else opened(body)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bind(equation: Any, operands: Sequence[Any], params: Mapping[str, Any] | None = None) -> list[Any]:
    primitive = equation.primitive
    bound = primitive.get_bind_params(dict(equation.params if params is None else params))
    functions, bound = bound if isinstance(bound, tuple) else ((), bound)  # Older releases give the two apart.
    with equation.ctx.manager:
        results = primitive.bind(*functions, *operands, **bound)
    return list(results) if primitive.multiple_results else [results]


def _guarded(compute: Callable[[], Sequence[Any]]) -> list[Array]:
    try:
        with jax.debug_nans(False), jax.debug_infs(False):
            return [to_array(result) for result in compute()]
    except Exception as error:  # JAX reports shapes that do not fit with many kinds of error, assertions among them.
        raise StepError(one_line(error)) from error


class EquationKernel:
    def __init__(self, equation: Any, params: Mapping[str, Any] | None = None) -> None:
        self._equation = equation
        self._params = equation.params if params is None else params

    def settings(self) -> dict[str, Any]:
        return {name: _listed(self._params[name]) for name in _SETTINGS if name in self._params}

    def attributes(self) -> dict[str, Any]:
        return self.settings()

    def changed(self, settings: Mapping[str, Any]) -> EquationKernel:
        if settings.keys() - self.settings().keys() or None in settings.values():
            raise StepError(f"{self._equation.primitive.name} has no such setting")
        return type(self)(self._equation, {**self._params, **self._as_params(settings)})

    def _as_params(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {name: tuple(x) if isinstance(x, list) else x for name, x in settings.items()}

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        return _guarded(lambda: self._run(inputs, exact))

    def _run(self, inputs: Sequence[Any], exact: bool) -> Sequence[Any]:
        equation = self._equation
        dtypes = [variable.aval.dtype for variable in equation.invars]
        if (move := _IN_NUMPY.get(equation.primitive.name)) and not is_key(dtypes[0]):
            return [move(inputs[0], self._params)]
        operands = [to_operand(x, dtype, exact) for x, dtype in zip(inputs, dtypes, strict=True)]
        if body_of(equation) and [x.shape for x in operands] != [variable.aval.shape for variable in equation.invars]:
            raise StepError("it was compiled for other shapes")
        return _in_float32(equation, operands, self._params) if exact else bind(equation, operands, self._params)


class WindowKernel(EquationKernel):
    """A convolution or a pooling. Its settings are given for the spatial axes alone, as other frameworks give them."""

    @functools.cached_property
    def _layout(self) -> tuple[slice, bool] | None:
        """Which entries of its parameters are spatial, and whether channels come last. None for other layouts."""
        rank = self._equation.invars[0].aval.ndim
        if (numbers := self._params.get("dimension_numbers")) is not None:
            first, last = tuple(range(rank)), (0, rank - 1, *range(1, rank - 1))
            is_usual = numbers.lhs_spec == numbers.out_spec and numbers.lhs_spec in (first, last)
            return (slice(None), numbers.lhs_spec != first) if is_usual else None
        window = self._params["window_dimensions"]
        if rank < 3 or window[0] != 1 or 1 not in (window[1], window[-1]):
            return None
        return (slice(1, -1), True) if window[1] != 1 else (slice(2, None), False)

    def settings(self) -> dict[str, Any]:
        if self._layout is None:
            return {}
        spatial, channels_last = self._layout
        pads = self._params["padding"][spatial]
        sizes = {name: self._params.get(name) for name in ("window_dimensions", "window_strides")}
        return {
            "padding": [int(pad[side]) for side in (0, 1) for pad in pads],
            **{name: _listed(x[spatial]) for name, x in sizes.items() if x},
            "transposed": any(step > 1 for step in self._params.get("lhs_dilation", ())),
            "channels_last": channels_last,
        }

    def attributes(self) -> dict[str, Any]:
        params = self._params
        if (numbers := params.get("dimension_numbers")) is None:
            return self.settings()
        data, kernel = (variable.aval.shape for variable in self._equation.invars)
        reach = [(kernel[a] - 1) * d + 1 for a, d in zip(numbers.rhs_spec[2:], params["rhs_dilation"], strict=True)]
        same = jax.lax.padtype_to_pads([data[a] for a in numbers.lhs_spec[2:]], reach, params["window_strides"], "SAME")
        is_same = list(map(tuple, params["padding"])) == list(map(tuple, same))
        return self.settings() | {"filter_axis": numbers.rhs_spec[0], "same_padding": is_same}

    def _as_params(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        params = {}
        for name, setting in settings.items():
            if self._layout is None or not isinstance(setting, list):
                raise StepError(f"{name} cannot be changed")
            half, whole = len(setting) // 2, list(self._params[name])
            whole[self._layout[0]] = zip(setting[:half], setting[half:], strict=False) if name == "padding" else setting
            params[name] = tuple(whole)
        return params


class ProductKernel(EquationKernel):
    def attributes(self) -> dict[str, Any]:
        return {"contracted_axes": _listed(self._params["dimension_numbers"][0][0])}


def kernel_of(equation: Any) -> EquationKernel:
    name = equation.primitive.name
    if name in ("conv_general_dilated", "reduce_window_max", "reduce_window_sum"):
        return WindowKernel(equation)
    return ProductKernel(equation) if name == "dot_general" else EquationKernel(equation)


class FunctionKernel:
    """A function of `jax.nn` that its jaxpr spells out in several equations."""

    def __init__(self, name: str, dtype: Any, settings: Mapping[str, Any]) -> None:
        self._name, self._dtype, self._settings = name, dtype, settings

    def settings(self) -> dict[str, Any]:
        return dict(self._settings)

    attributes = settings

    def changed(self, settings: Mapping[str, Any]) -> FunctionKernel:
        return FunctionKernel(self._name, self._dtype, {**self._settings, **settings})

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        return _guarded(lambda: [_FUNCTIONS[self._name](to_operand(inputs[0], self._dtype, exact), **self._settings)])


class ArrayKernel:
    """A move that is ours, such as taking one turn's row out of what a loop scans over."""

    def __init__(self, function: Callable[..., Array], **attributes: Any) -> None:
        self._function, self._attributes = function, attributes

    def attributes(self) -> dict[str, Any]:
        return self._attributes

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        return _guarded(lambda: [self._function(*inputs)])


def _in_float32(equation: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    if (body := body_of(equation)) and any(widest(x.aval.dtype) != x.aval.dtype for x in equation.outvars):
        jaxpr, constants = body
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

        def read(atom: Any) -> Any:
            return to_operand(to_array(atom.val if isinstance(atom, Literal) else known[atom]), atom.aval.dtype, True)

        for inner in jaxpr.eqns:
            results = _in_float32(inner, list(map(read, inner.invars)), inner.params)
            known.update(zip(inner.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))
    if body or any(hasattr(x, "eqns") or name == "branches" for name, x in params.items()):
        # Equations that we do not run one by one take only the dtypes that they were made for.
        recorded = [variable.aval.dtype for variable in equation.invars]
        return bind(
            equation, [x if is_key(d) else x.astype(d) for x, d in zip(operands, recorded, strict=True)], params
        )
    if equation.primitive.name == "reduce_precision":
        return list(operands)
    wide = {name: widest(params[name]) for name in _DTYPES if name in params}
    if "precision" in params and (params["precision"] is not None or jax.default_backend() != "cpu"):
        wide["precision"] = (jax.lax.Precision.HIGHEST,) * 2
    return bind(equation, operands, {**params, **wide})


def inner_dtype(equation: Any) -> str | None:
    """What a product of float32 tensors really computes in, if that is narrower."""
    if "precision" not in equation.params or equation.invars[0].aval.dtype != np.float32:
        return None
    precision = equation.params["precision"]
    name = getattr(precision[0] if isinstance(precision, tuple) else precision, "name", "DEFAULT")
    by_name = {"BF16_BF16_F32": "bfloat16", "BF16_BF16_BF16": "bfloat16", "TF32_TF32_F32": "tfloat32"}
    by_name |= dict.fromkeys(("F16_F16_F32", "F16_F16_F16"), "float16")
    by_device = {"gpu": {"DEFAULT": "tfloat32", "HIGH": "tfloat32"}, "tpu": {"DEFAULT": "bfloat16", "HIGH": "tfloat32"}}
    return by_name.get(name) or by_device.get(jax.default_backend(), {}).get(name)


def _listed(setting: Any) -> Any:
    return [int(x) for x in setting] if isinstance(setting, tuple | list) else setting


def _reshaped(x: Array, params: Mapping[str, Any]) -> Array:
    return (x if params["dimensions"] is None else x.transpose(params["dimensions"])).reshape(params["new_sizes"])


def _broadcast(x: Array, params: Mapping[str, Any]) -> Array:
    sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    x = x.reshape([sizes.get(axis, 1) for axis in range(len(params["shape"]))])
    return x if x.shape == params["shape"] else np.broadcast_to(x, params["shape"])


def _sliced(x: Array, params: Mapping[str, Any]) -> Array:
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim))]


_IN_NUMPY: dict[str, Callable[[Array, Mapping[str, Any]], Array]] = {
    "reshape": _reshaped,
    "transpose": lambda x, params: x.transpose(params["permutation"]),
    "squeeze": lambda x, params: x.squeeze(tuple(params["dimensions"])),
    "broadcast_in_dim": _broadcast,
    "slice": _sliced,
}
"""These give the same bits as views, with nothing to compile."""
