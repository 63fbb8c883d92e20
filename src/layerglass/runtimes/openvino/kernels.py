"""One layer of an IR as a step that can run again, and what kind of step it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float, numpy_dtype
from layerglass.base.errors import one_line
from layerglass.graph import Node
from layerglass.runtimes.openvino.excerpts import as_constant, run_layer
from layerglass.runtimes.openvino.plain_kernels import PLAIN_KERNELS
from layerglass.runtimes.trace import Kind, StepError

_MOVES = """BatchToSpace Broadcast Concat Convert ConvertLike DepthToSpace Gather GatherElements GatherND Identity Pad
Reshape Reverse Roll ShuffleChannels Slice SpaceToBatch SpaceToDepth Split Squeeze StridedSlice Tile Transpose
Unsqueeze VariadicSplit"""
KINDS = {
    **dict.fromkeys(_MOVES.split(), Kind.MOVE),
    **dict.fromkeys(("RandomUniform", "Multinomial"), Kind.RANDOM),
    "ShapeOf": Kind.SHAPE,
}
_NARROW = ("float16", "bfloat16")
_SMALL = 8
"""A stored tensor of this size is a setting, such as axes, which many layers take only as a constant."""


@dataclass(frozen=True, slots=True)
class LayerKernel:
    """Computes in float32, and rounds each result to the type that the file gives it."""

    node: Node
    dtypes: Sequence[str | None]
    static: Sequence[bool]
    """Which inputs do not depend on what the model's inputs hold."""
    weights: Array | None
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def settings(self) -> dict[str, Any]:
        """A window's two lists of padding are one setting, `pads`, as causes take it."""
        found = {**self.node.attributes, **self.changes}
        if "kernel" in found or ("dilations" in found and "pads_begin" in found):
            if str(found.get("auto_pad", "explicit")).lower() in ("explicit", "notset"):
                found["pads"] = (*found["pads_begin"], *found["pads_end"])
            del found["pads_begin"], found["pads_end"]
        return found

    def changed(self, settings: Mapping[str, Any]) -> LayerKernel:
        changes = {name: x for name, x in settings.items() if x is not None}
        if (pads := changes.pop("pads", None)) is not None:
            changes |= {"pads_begin": pads[: len(pads) // 2], "pads_end": pads[len(pads) // 2 :]}
        return dataclasses.replace(self, changes={**self.changes, **changes})

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        node = self.node
        only_moves = node.op in PLAIN_KERNELS and node.op in KINDS
        if not node.subgraphs and not only_moves:
            inputs = [x.astype(np.float32) if dtype_name(x.dtype) in _NARROW else x for x in inputs]
        try:
            with np.errstate(all="ignore"):
                plain = PLAIN_KERNELS.get(node.op)
                result = plain({**node.attributes, **self.changes}, *inputs) if plain else None
                results = self._in_openvino(inputs) if result is None else [result]
                return [_typed(x, dtype, exact) for x, dtype in zip(results, self.dtypes, strict=True)]
        except (ValueError, IndexError, TypeError, KeyError) as error:
            raise StepError(one_line(error)) from error

    def _in_openvino(self, inputs: Sequence[Array]) -> list[Array]:
        """Weights are fed if the layer allows it, so that one compiled layer serves every block of the model."""

        def run(largest: float) -> list[Array]:
            given = [
                as_constant(x) if fixed and x.size <= largest else x
                for x, fixed in zip(inputs, self.static, strict=True)
            ]
            return run_layer(self.node.attributes.layer, given, self.changes, self.weights)  # type: ignore[attr-defined]

        try:
            return run(_SMALL)
        except StepError:
            if not any(fixed and x.size > _SMALL for x, fixed in zip(inputs, self.static, strict=True)):
                raise
        return run(np.inf)


def _typed(result: Any, dtype: str | None, exact: bool) -> Array:
    if dtype in (None, "string"):
        return np.asarray(result)
    is_narrow = is_float(dtype) and dtype not in ("float32", "float64")
    try:
        return np.asarray(result, numpy_dtype("float32" if exact and is_narrow else dtype or ""), order="C")
    except AttributeError as error:
        raise StepError(f"its result has the type {dtype}, which only OpenVINO can hold") from error
