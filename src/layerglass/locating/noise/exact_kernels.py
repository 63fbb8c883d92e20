"""Kernels for a trace with its rounding taken out. They take and give real numbers where the trace has integers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import is_numeric, numpy_dtype
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.noise.ranges import cuts, limits
from layerglass.locating.noise.stored import is_narrow
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import Adjustable, Grid, Kind, RealForms, StepError

Run = Callable[[Sequence[Any]], Sequence[Any]]


def wide(tensor: Any) -> Any:
    return tensor.astype(np.float32) if is_narrow(tensor) else tensor


def unchanged(inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
    return inputs[:1]


class Exact:
    """One step in float32. A quantizer's range cuts values off only where that is more than calibration does."""

    def __init__(self, run: Run, bounds: tuple[Any, Any] | None = None, spacing: Any = 0.0) -> None:
        self.unlimited = run
        self._bounds, self._spacing = bounds, spacing
        self._cuts: list[Any] | None = None
        self.saturates = False

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        results = [wide(tensor) for tensor in self.unlimited(inputs)]
        if self._bounds:
            if self._cuts is None:
                found = cuts(results[0], *self._bounds, self._spacing)
                self._cuts = [cut and cut.bound for cut in found]
                self.saturates = any(cut and cut.saturates for cut in found)
            if any(bound is not None for bound in self._cuts):
                results[0] = np.asarray(results[0].clip(*self._cuts))
        return results


class _AdjustableExact(Exact):
    def __init__(self, kernel: Any, bounds: tuple[Any, Any] | None = None, spacing: Any = 0.0) -> None:
        super().__init__(lambda inputs: kernel(inputs, True), bounds, spacing)
        self._kernel = kernel

    def settings(self) -> dict[str, Any]:
        return self._kernel.settings()

    def changed(self, settings: Mapping[str, Any]) -> Exact:
        return _AdjustableExact(self._kernel.changed(settings))


def exact_kernel(
    flow: Dataflow, step: int, forms: RealForms, grids: Mapping[int, Grid], inputs: Sequence[Any]
) -> Exact:
    """`inputs` show which of the step's integers have become real numbers. Raises StepError if there is none."""
    node, op, kernel = flow.steps[step], flow.canonical[step], flow.trace.kernels[step]
    assert kernel is not None
    if step in forms.kernels:
        kind = _AdjustableExact if isinstance(forms.kernels[step], Adjustable) else Exact
        if (grid := flow.trace.grids.get(node.outputs[0])) is None:
            return kind(forms.kernels[step])
        levels = np.zeros((), numpy_dtype(flow.values[node.outputs[0]].dtype or "int8"))
        return kind(forms.kernels[step], limits(grid, levels), np.abs(grid.scale))
    if step in flow.trace.quantization:
        raise StepError("its runtime cannot run it on real numbers")
    if step in flow.by_hand and op is Op.ROUND:
        return Exact(unchanged)
    if op is Op.CLIP and _bounds_levels(flow, step):
        ends = [kernel([np.full_like(inputs[0], end), *inputs[1:]], True)[0] for end in (-np.inf, np.inf)]
        return Exact(unchanged, (ends[0].max(), ends[1].min()), 1.0)
    was_integer = [value != ABSENT and "int" in (flow.values[value].dtype or "") for value in node.inputs]
    if any(was and is_numeric(x) and x.dtype.kind == "f" for was, x in zip(was_integer, inputs, strict=True)):
        if any(value in grids for value in node.inputs) and not _keeps_grid(flow, step, grids):
            raise StepError("it computes on levels, not on the numbers that they stand for")
        if op is Op.CAST:
            return Exact(lambda given: [given[0].astype(np.float32)])
        if flow.is_product(step):
            return Exact(
                lambda given: kernel(
                    [x.astype(np.float32) if was else x for was, x in zip(was_integer, given, strict=True)], True
                )
            )
    if op is Op.CAST and "int" in (flow.values[node.outputs[0]].dtype or "") and _holds_levels(flow, node.inputs[0]):
        return Exact(unchanged)
    return _AdjustableExact(kernel) if isinstance(kernel, Adjustable) else Exact(lambda given: kernel(given, True))


def _keeps_grid(flow: Dataflow, step: int, grids: Mapping[int, Grid]) -> bool:
    moves = flow.trace.kinds[step] is Kind.MOVE or flow.canonical[step] in (Op.MAX_POOL, Op.RESIZE)
    return moves and flow.canonical[step] is not Op.PAD and flow.steps[step].outputs[0] in grids


def _holds_levels(flow: Dataflow, value: int) -> bool:
    """It comes from a quantizer's rounding, perhaps by way of its zero point and its range."""
    step = flow.producer[value]
    if step == ABSENT or flow.canonical[step] is Op.ROUND:
        return step in flow.by_hand
    carries = flow.canonical[step] in (Op.CLIP, Op.ADD) or not flow.works[step]
    return carries and any(_holds_levels(flow, read) for read in flow.reads[step][:1])


def _bounds_levels(flow: Dataflow, step: int) -> bool:
    node = flow.steps[step]
    later = flow.consumers[node.outputs[0]]
    before_rounding = bool(later) and all(
        flow.canonical[reader] is Op.ROUND and reader in flow.by_hand for reader in later
    )
    return bool(flow.by_hand) and (before_rounding or _holds_levels(flow, node.inputs[0]))


class AsRecorded:
    """A step that keeps its rounding: its inputs go back into their recorded types."""

    def __init__(self, flow: Dataflow, step: int, grids: Mapping[int, Grid]) -> None:
        self._flow, self._step, self._grids = flow, step, grids

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        node = self._flow.steps[self._step]
        narrowed = [self._narrowed(value, tensor) for value, tensor in zip(node.inputs, inputs, strict=True)]
        try:
            made = self._flow.take(self._step, narrowed, exact)
        except StepError:  # It may have kept its rounding because it cannot run without.
            made = self._flow.take(self._step, narrowed, False)
        results = zip(node.outputs, made, strict=False)
        return [self._grids[value].real(tensor) if value in self._grids else tensor for value, tensor in results]

    def _narrowed(self, value: int, tensor: Any) -> Any:
        if not is_numeric(tensor):
            return tensor
        if not self._flow.signal[value]:
            return self._flow.tensor(value)
        dtype = numpy_dtype(self._flow.values[value].dtype or "float32")
        if grid := self._grids.get(value):
            tensor = tensor / grid.scale + grid.zero_point
        if dtype.kind in "iu" and tensor.dtype.kind == "f":
            tensor = np.rint(tensor).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(tensor, dtype)
