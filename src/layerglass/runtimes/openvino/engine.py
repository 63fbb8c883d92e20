"""OpenVINO itself. Only the child process imports this."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype

# `import openvino` imports its converter if it can, and that sends a telemetry event. Older releases of the
# telemetry package do not know the variable, so neither may be imported at all.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
sys.modules.update(dict.fromkeys(("openvino.tools.ovc", "openvino_telemetry")))  # type: ignore[arg-type]

import openvino as ov  # noqa: E402

_CORE = ov.Core()
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "ENABLE_CPU_PINNING": "NO"}
_PROPERTIES = ("INFERENCE_PRECISION_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE", "KV_CACHE_PRECISION")
_KEPT_LAYERS = 192


class Library:
    """What needs no model."""

    def convert(self, source: str, target: str) -> None:
        ov.serialize(_CORE.read_model(source), target)

    def run_layer(self, xml: str, weights: bytes, arrays: Sequence[Array]) -> list[Array]:
        """A model of one layer, in float32 on the CPU."""
        request = _layer(xml, weights).create_infer_request()
        return _infer(request, arrays)


@functools.lru_cache(_KEPT_LAYERS)
def _layer(xml: str, weights: bytes) -> Any:
    model = _CORE.read_model(xml, ov.Tensor(np.frombuffer(weights or b"\0", np.uint8).copy()))
    return _CORE.compile_model(model, "CPU", _EXACT)


class Compiled:
    """A whole model, as users compile it. `exposed` names more outputs, each by its layer and its place there."""

    def __init__(self, path: str, device: str, config: Mapping[str, str], exposed: Sequence[tuple[str, int]]) -> None:
        model = _CORE.read_model(path)
        layers = {layer.get_friendly_name(): layer for layer in model.get_ops()} if exposed else {}
        model.add_results([ov.op.Result(layers[name].output(place)) for name, place in exposed])
        self._compiled = _CORE.compile_model(model, device, dict(config))
        self._request = self._compiled.create_infer_request()
        self._calls = 0

    def properties(self) -> dict[str, str]:
        """The precisions that the device chose."""
        compiled, found = self._compiled, {}
        known = compiled.get_property("SUPPORTED_PROPERTIES")
        for name in _PROPERTIES:
            try:
                # A device such as AUTO passes the work on to another one.
                device = None if name in known else compiled.get_property("EXECUTION_DEVICES")[0].strip("()")
                setting = _CORE.get_property(device, name) if device else compiled.get_property(name)
            except RuntimeError:
                continue
            found[name] = setting.get_type_name() if isinstance(setting, ov.Type) else str(setting)
        return found

    def run(self, arrays: Sequence[Array], call: int) -> list[Array]:
        """Call number 0 starts with an empty state."""
        if call not in (0, self._calls):
            raise RuntimeError("the state of the earlier calls is lost")
        if not call:
            self._request.reset_state()
        self._calls = call + 1
        return _infer(self._request, arrays)


def _infer(request: Any, arrays: Sequence[Array]) -> list[Array]:
    for place, array in enumerate(arrays):
        request.set_input_tensor(place, _tensor(array))
    request.infer()
    return [_array(tensor) for tensor in request.output_tensors]


def _tensor(array: Array) -> Any:
    """A copy, since a request keeps its inputs for longer than Python keeps the arrays."""
    if array.dtype.name != "bfloat16":
        return ov.Tensor(array.astype(str) if array.dtype.kind == "O" else np.asarray(array, order="C"))
    tensor = ov.Tensor(ov.Type.bf16, array.shape)
    tensor.data.view(np.uint16)[...] = array.view(np.uint16)
    return tensor


def _array(tensor: Any) -> Array:
    if tensor.element_type == ov.Type.string:
        return np.asarray(tensor.str_data, object)
    array = np.array(tensor.data)
    return array.view(numpy_dtype("bfloat16")) if tensor.element_type == ov.Type.bf16 else array
