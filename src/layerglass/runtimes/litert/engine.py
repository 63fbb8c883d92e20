"""LiteRT itself. Only the child process imports this."""

from __future__ import annotations

import mmap
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.processes import kernel_threads

# On Windows LiteRT imports OpenVINO, if that is installed, and importing its converter sends telemetry.
sys.modules.update(dict.fromkeys(("openvino.tools.ovc", "openvino_telemetry")))  # type: ignore[arg-type]

from ai_edge_litert import schema_py_generated as schema  # noqa: E402
from ai_edge_litert.interpreter import Interpreter, OpResolverType  # noqa: E402

from layerglass.runtimes.litert.excerpts import Excerpt, excerpt  # noqa: E402
from layerglass.runtimes.litert.operands import Operand  # noqa: E402

_RESOLVERS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
_BYTES_PER_REPLY = 4 << 20
_BYTES_OF_STEPS = 128 << 20


class Engine:
    """One file. Tensors and operators are known by their numbers in its main graph."""

    def __init__(self, path: str, kernels: str) -> None:
        self._path, self._resolver = path, _RESOLVERS[kernels]
        # XNNPACK shares out whole sums, so its results are the same with any number. Other kernels' need not be.
        self._threads = kernel_threads() if kernels == "xnnpack" else None
        with Path(path).open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._model = schema.Model.GetRootAs(self._data)
        self._whole: Any = None
        self._recording: Iterator[tuple[int, Array]] = iter(())
        self._steps: OrderedDict[Any, tuple[Any, Excerpt, int]] = OrderedDict()

    def load(self) -> tuple[dict[str, int], dict[str, int]]:
        """The names that the main graph's signature gives to its inputs and its outputs."""
        self._whole = self._interpreter(model_path=self._path, num_threads=self._threads)
        self._whole.allocate_tensors()
        for index in range(self._model.SignatureDefsLength()):
            signature = schema.SignatureDefT.InitFromObj(self._model.SignatureDefs(index))
            if not signature.subgraphIndex:
                inputs, outputs = (
                    {(end.name or b"").decode(errors="replace"): end.tensorIndex for end in ends or ()}
                    for ends in (signature.inputs, signature.outputs)
                )
                return inputs, outputs
        return {}, {}

    def run(self, feeds: Mapping[int, Array], outputs: Sequence[int], has_state: bool) -> list[Array]:
        whole, self._whole = self._whole or self._interpreter(model_path=self._path, num_threads=self._threads), None
        _invoke(whole, feeds)
        self._whole = None if has_state else whole  # Each run starts from the state that the file has.
        return [whole.get_tensor(index) for index in outputs]

    def record(self, feeds: Mapping[int, Array], wanted: Sequence[int], reshaped: Sequence[int]) -> list[Any]:
        """Runs with the same kernels, and reuses no memory. `recorded` then gives the `wanted` tensors.

        It returns the shapes of the `reshaped` ones.
        """
        watched = self._interpreter(
            model_path=self._path, num_threads=self._threads, experimental_preserve_all_tensors=True
        )
        _invoke(watched, feeds)
        self._recording = ((index, _tensor(watched, index)) for index in wanted)
        return [_tensor(watched, index).shape for index in reshaped]

    def recorded(self) -> list[tuple[int, Array]]:
        """The next few. None are left if it gives none."""
        found, size = [], 0
        while size < _BYTES_PER_REPLY and (entry := next(self._recording, None)):
            found.append(entry)
            size += entry[1].nbytes
        return found

    def step(self, index: int, operands: Sequence[Operand], options: Mapping[str, Any], is_real: bool) -> list[Array]:
        """Runs one operator. With `is_real`, in float32 where the file has quantized or 16-bit tensors."""
        key = (index, is_real, repr(options), *(operand.key() for operand in operands))
        if key not in self._steps:
            content, ends = excerpt(self._model, self._data, index, operands, options, is_real)
            size = len(content) + sum(operand.array.nbytes for operand in operands if operand.array is not None)
            self._steps[key] = self._interpreter(model_content=content), ends, 2 * size + (1 << 17)
            while len(self._steps) > 1 and sum(size for *_, size in self._steps.values()) > _BYTES_OF_STEPS:
                self._steps.popitem(last=False)
        interpreter, ends, size = self._steps.pop(key)  # It stays out if it fails.
        _invoke(interpreter, {tensor: operands[place].array for place, tensor in ends.inputs.items()})
        self._steps[key] = interpreter, ends, size
        return [_tensor(interpreter, tensor) for tensor in ends.outputs]

    def _interpreter(self, **keywords: Any) -> Any:
        return Interpreter(experimental_op_resolver_type=self._resolver, **keywords)


def _invoke(interpreter: Any, feeds: Mapping[int, Any]) -> None:
    for details in interpreter.get_input_details():
        if tuple(details["shape"]) != (shape := feeds[details["index"]].shape):
            interpreter.resize_tensor_input(details["index"], shape)
    interpreter.allocate_tensors()
    interpreter.reset_all_variables()
    for index, array in feeds.items():
        if array.size:
            interpreter.set_tensor(index, np.asarray(array, order="C"))
    interpreter.invoke()


def _tensor(interpreter: Any, index: int) -> Array:
    try:
        return np.asarray(interpreter.get_tensor(index))
    except ValueError:  # An empty tensor has no memory.
        details = next(one for one in interpreter.get_tensor_details() if one["index"] == index)
        if details["shape"].all():
            raise
        return np.zeros(details["shape"], details["dtype"])
