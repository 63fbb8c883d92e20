"""One call of an operator, as a step that can run again."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.ops.auto_generate import gen_ops_prim
from mindspore.ops.primitive import _run_op

from layerglass.base.arrays import Array, dtype_name
from layerglass.base.errors import one_line
from layerglass.runtimes.mindspore.interception import pynative_mode
from layerglass.runtimes.mindspore.tensors import mapped, named_tensors, to_array, to_tensor
from layerglass.runtimes.trace import StepError

_WRITES = re.compile("Inplace.*|setitem|Assign.*|Scatter(Nd)?(Add|Sub|Update|Max|Min|Mul|Div)|BatchNorm.*")
_UNCHECKED = re.compile("Attention|LSTM|GRU|RNN|Norm")
"""These kernels may trust their shapes, and wrong ones could kill the process."""
_NARROW = ("float16", "bfloat16")
_WINDOWS = ("Conv2D", "MaxPool", "AvgPool")
_OWN_NAMES = {
    "Concat": ("tensors", "axis"),
    "DropoutGenMask": ("keep_prob",),
    "StackExt": ("tensors", "dim"),
    "BatchNorm": ("x", "scale", "bias", "mean", "variance", "is_training", "epsilon", "momentum"),
}


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor among a call's arguments."""

    index: int
    shape: tuple[int, ...]
    is_parameter: bool


@dataclass(frozen=True)
class Call:
    op: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    """With a `Slot` for each tensor."""
    primitive: Any = None
    """Some operators are called with their primitive object and name, and then a list of their arguments."""
    weights: Sequence[Any] = ()
    """For a cell that is one step: the parameters that it reads by itself. They come last among the step's inputs."""

    @classmethod
    def of(cls, op: str, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Call, list[Any]]:
        """The call, and its tensors."""
        tensors: list[Any] = []

        def slot(tensor: Any) -> Slot:
            tensors.append(tensor)
            return Slot(len(tensors) - 1, tuple(tensor.shape), isinstance(tensor, ms.Parameter))

        has_primitive = len(args) == 3 and isinstance(args[0], ms.ops.Primitive) and isinstance(args[1], str)
        primitive, own = (args[0], args[2]) if has_primitive else (None, args)
        return cls(op, function, tuple(mapped(list(own), ms.Tensor, slot)), primitive), tensors

    def results(self, returned: Any) -> list[Any]:
        """The last results of batch norm and of LSTM are scratch memory."""
        count = 1 if self.op.startswith("BatchNorm") else 3 if self.op == "LSTM" else None
        return list(named_tensors(returned).values())[:count]

    def apply(self, tensors: Sequence[Any], exact: bool = False) -> list[Any]:
        def filled(slot: Slot) -> Any:
            tensor = tensors[slot.index]
            if tuple(tensor.shape) != slot.shape and _UNCHECKED.search(self.op):
                raise StepError(f"{self.op} was recorded with other shapes")
            return ms.Parameter(tensor) if slot.is_parameter and self.op.startswith(("Assign", "Scatter")) else tensor

        args = mapped(list(self.args), Slot, filled)
        if exact and self.op == "Cast" and args[1] in _narrow_ids():
            return [args[0].astype(ms.float32)]
        return self.results(self.function(self.primitive, self.op, args) if self.primitive else self.function(*args))

    def differentiable(self) -> Call:
        """The functions that the dispatch mode hands out run below autograd."""
        if type(self.function).__name__ != "OpFunc":
            return self
        primitive = self.primitive or ms.ops.Primitive(self.op)
        return dataclasses.replace(self, function=_run_op, primitive=primitive)

    @property
    def is_dropout(self) -> bool:
        return self.op in ("Dropout", "DropoutExt")

    def as_mask_and_product(self, x: Array, result: Array) -> tuple[Array, Call, Call]:
        """A dropout's mask, its draw and its use. As two steps, it can be followed through and run again."""
        kept = self.args[1] if self.op == "Dropout" else 1 - self.args[1]
        mask = ((result != 0) | (x == 0)).astype(x.dtype)
        slots = tuple(Slot(index, x.shape, False) for index in range(2))
        product = Call("DropoutDoMask", lambda x, mask: x * mask / (kept or 1), slots)
        return mask, Call("DropoutGenMask", lambda _: to_tensor(mask), (kept,)), product

    @property
    def writes(self) -> bool:
        return bool(_WRITES.fullmatch(self.op))

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        return guarded(lambda: self.apply(as_tensors(inputs, exact and not self.weights), exact))

    def settings(self) -> dict[str, Any]:
        named = dict(zip(_names_of(self.op), self.args, strict=False))
        found = {name: list(x) if isinstance(x, tuple) else x for name, x in named.items() if _is_setting(x)}
        return found | self._window()

    def attributes(self) -> dict[str, Any]:
        window = self._window()
        return self.settings() | ({"same_padding": self._pad_mode() == "same"} if window else {})

    def changed(self, settings: Mapping[str, Any]) -> Call:
        if self._window() and settings:
            return self._with_padding(settings)
        if settings.keys() - self.settings().keys() or None in settings.values():
            raise StepError(f"{self.op} has no such setting")
        given = dict(zip(range(len(self.args)), _names_of(self.op), strict=False))
        args = [settings.get(given.get(place, ""), argument) for place, argument in enumerate(self.args)]
        return dataclasses.replace(self, args=tuple(args))

    def _pad_mode(self) -> str:
        return str(self.primitive.pad_mode).lower()

    def _window(self) -> dict[str, Any]:
        """These older operators keep their settings in their primitive."""
        attributes = self.primitive.attrs if self.primitive and self.op in _WINDOWS else {}
        if attributes.get("data_format") != "NCHW":
            return {}
        kernel, dilation = attributes["kernel_size"][-2:], attributes.get("dilation", (1, 1))[-2:]
        stride = (attributes.get("stride") or attributes["strides"])[-2:]
        top, bottom, left, right = attributes.get("pad", (0, 0, 0, 0))
        padding = [top, left, bottom, right]
        if self._pad_mode() == "same":
            axes = zip(self.args[0].shape[2:], kernel, stride, dilation, strict=True)
            totals = [max((k - 1) * d + 1 - (n % s or s), 0) for n, k, s, d in axes]
            padding = [total // 2 for total in totals] + [total - total // 2 for total in totals]
        return {"kernel_size": list(kernel), "stride": list(stride), "padding": padding}

    def _with_padding(self, settings: Mapping[str, Any]) -> Call:
        if settings.keys() != {"padding"} or (self.op != "Conv2D" and any(settings["padding"])):
            raise StepError(f"{self.op} cannot run with these settings")
        own, (top, left, bottom, right) = self.primitive.attrs, settings["padding"]
        if self.op == "Conv2D":
            kept = {name: own[name] for name in ("out_channel", "kernel_size", "stride", "dilation", "group")}
            primitive = type(self.primitive)(**kept, pad_mode="pad", pad=(top, bottom, left, right))
        else:
            primitive = type(self.primitive)(own["kernel_size"][-2:], own["strides"][-2:], "valid")
        return dataclasses.replace(self, primitive=primitive)


def as_tensors(arrays: Sequence[Array], exact: bool) -> list[Any]:
    return [to_tensor(x.astype(np.float32) if exact and dtype_name(x.dtype) in _NARROW else x) for x in arrays]


def guarded(compute: Callable[[], Sequence[Any]]) -> list[Array]:
    try:
        with pynative_mode():
            return [to_array(tensor).copy() for tensor in compute()]
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise StepError(reason(error)) from error


def reason(error: BaseException) -> str:
    """Without the C++ call stack that MindSpore appends."""
    return one_line(str(error).partition("\n---")[0] or error)


@functools.cache
def _narrow_ids() -> list[Any]:
    from mindspore._c_expression import typing

    return [x for dtype in (ms.float16, ms.bfloat16) for x in (dtype, typing.type_to_type_id(dtype))]


@functools.cache
def _names_of(op: str) -> Sequence[str]:
    """An operator takes the arguments of its primitive's call, then those of its constructor."""
    kind = getattr(gen_ops_prim, op, None)
    if op in _OWN_NAMES or not isinstance(kind, type):
        return _OWN_NAMES.get(op, ())
    methods = kind.__call__, kind.__init__  # type: ignore[misc]
    return [name for method in methods for name in list(inspect.signature(method).parameters)[1:]]


def _is_setting(argument: Any) -> bool:
    items = argument if isinstance(argument, list | tuple) else [argument]
    return all(type(item) in (bool, int, float, str) for item in items)
