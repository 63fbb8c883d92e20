"""A whole model as OpenVINO compiles it for users, and the rounding that the device adds without being asked."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from layerglass.base.arrays import FLOAT32_OUTPUT, Array
from layerglass.formats.openvino.layers import dtype_of
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.openvino.child import HOST, call
from layerglass.runtimes.openvino.quantization import Dequantize, Unpack
from layerglass.runtimes.trace import StepError

_HINT, _GROUP, _CACHE = "INFERENCE_PRECISION_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE", "KV_CACHE_PRECISION"
_EXACT = {_HINT: "f32", _GROUP: "0", _CACHE: "f32"}
_NO_INTEGER_KERNELS = {"LP_TRANSFORMS_MODE": "NO"}
"""The CPU then computes FakeQuantize as it is written. Other devices do not know this setting."""


class Deployment:
    def __init__(
        self, path: str, device: str, config: Mapping[str, str], exposed: Sequence[tuple[str, int]] = ()
    ) -> None:
        self.path, self.device, self.config = path, device, config
        self._compiled = HOST.make("layerglass.runtimes.openvino.engine:Compiled", path, device, config, exposed)

    @functools.cached_property
    def properties(self) -> dict[str, str]:
        """It compiles the model. Raises StepError."""
        return call(self._compiled, "properties")

    def run(self, arrays: Sequence[Array], number: int = 0) -> list[Array]:
        """Call `number` reads the variables that the calls before it left. Raises StepError."""
        return call(self._compiled, "run", arrays, number)

    @property
    def precision(self) -> str:
        return dtype_of(self.properties.get(_HINT, "")) or "float32"

    def rounding(self, flow: Dataflow, has_state: bool) -> dict[int, str]:
        """See `RoundsAsDeployed`."""
        steps = [step for step, node in enumerate(flow.steps) if node.outputs and flow.signal[node.outputs[0]]]
        found = {step: self.precision for step in steps if flow.works[step] and self.precision != "float32"}
        cache = dtype_of(self.properties.get(_CACHE, "")) or "float32"
        for step in steps:
            if flow.canonical[step] is Op.MATMUL and self.properties.get(_GROUP, "0") != "0" and _unpacks(flow, step):
                found[step] = "int8"
            elif isinstance(flow.trace.kernels[step], Dequantize):
                found[step] = "int8"  # Integer kernels scale in another order, so some values take the next level.
            elif (
                has_state and flow.canonical[step] is Op.CONCAT and cache != "float32" and _feeds_attention(flow, step)
            ):
                found[step] = cache.lstrip("u")
        return found

    def note(self) -> str | None:
        if self.precision == "float32" or _HINT in self.config:
            return None
        return (
            f"OpenVINO computes in {self.precision} on this {self.device} unless {_HINT} is f32. The suspect's steps "
            f"were compared in float32, and its outputs in {self.precision}. --suspect-dtype float32 sets that hint."
        )

    def fix(self, error_with: Callable[[Deployment], float]) -> dict[str, Any] | None:
        """The fewest settings to change, for a model that is wrong as deployed."""
        settings = _EXACT | (_NO_INTEGER_KERNELS if self.device == "CPU" else {})

        def config_with(changed: Sequence[str]) -> dict[str, str]:
            return {**self.config, **{name: settings[name] for name in changed}}

        @functools.cache
        def error(*changed: str) -> float:
            try:
                return error_with(Deployment(self.path, self.device, config_with(changed)) if changed else self)
            except StepError:
                return math.inf

        before, best = error(), min(error(*_EXACT), error(*settings))
        if not best < before / 2:
            return None
        allowed = max(FLOAT32_OUTPUT, 1.5 * best, min(before, 1.0) / 10)
        choices = [*((name,) for name in settings), tuple(_EXACT), tuple(settings)]
        changed = next(choice for choice in choices if error(*choice) <= allowed)
        return {
            "remedy": f"Set {' and '.join(changed)} in OpenVINO",
            "passes": [],
            "error_before": before,
            "error_after": error(*changed),
            "code": f"compiled = core.compile_model(model, {self.device!r}, {config_with(changed)})",
        }


def _unpacks(flow: Dataflow, step: int) -> bool:
    """Its weights are stored as integers, so OpenVINO rounds its activations to integers too."""
    steps = flow.cone([read for read in flow.reads[step] if not flow.signal[read]], (), static=True)
    return any(isinstance(flow.trace.kernels[inner], Unpack) for inner in steps)


def _feeds_attention(flow: Dataflow, step: int) -> bool:
    """Its result is the keys or the values of all tokens so far."""
    values = flow.outputs_of(step)
    while values:
        for reader in flow.consumers[values.pop()]:
            if flow.canonical[reader] is Op.ATTENTION:
                return True
            if not flow.works[reader] and flow.canonical[reader] is not Op.CONCAT:
                values += flow.outputs_of(reader)
    return False
