"""ONNX Runtime's trace as runs of the model, each with its kernels."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Annotated

import msgspec

from layerglass.base.errors import LayerglassError, one_line

_SUFFIX = "_kernel_time"
_Whole = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Arguments(msgspec.Struct):
    op_name: str = ""
    output_size: _Whole = 0
    mem_bytes_in_use: _Whole | None = None
    mem_in_use_delta: _Whole = 0


class Event(msgspec.Struct):
    """Times are in microseconds."""

    name: str = ""
    cat: str = ""
    ts: _Whole = 0
    dur: _Whole = 0
    args: Arguments = msgspec.field(default_factory=Arguments)

    @property
    def kernel(self) -> str:
        return self.name.removesuffix(_SUFFIX)


def runs_in(trace: bytes, label: str) -> Iterator[tuple[Event, list[Event]]]:
    """An event is written when it ends, so those of a loop's body come before the loop's."""
    try:
        # Only this parser takes the control characters that the profiler leaves unescaped.
        events = msgspec.convert(json.loads(trace.decode(errors="replace"), strict=False), list[Event], strict=False)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise LayerglassError(
            f"{label}: ONNX Runtime's trace cannot be read ({one_line(error)}); is the temporary folder full?"
        ) from error
    kernels: list[Event] = []
    for event in events:
        if event.name == "model_run":
            yield event, kernels
            kernels = []
        elif event.cat == "Node" and event.name.endswith(_SUFFIX):
            while event.args.op_name in ("If", "Loop", "Scan") and kernels and kernels[-1].ts >= event.ts:
                kernels.pop()
            kernels.append(event)
