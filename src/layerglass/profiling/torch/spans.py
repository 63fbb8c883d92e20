"""A Chrome trace from `torch.profiler` as trees of spans, one for each thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

import msgspec

from layerglass.base.errors import LayerglassError, one_line

_ON_HOST = ("cpu_op", "user_annotation")
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")


class Arguments(msgspec.Struct):
    sequence: int | None = msgspec.field(default=None, name="Sequence number")
    external: int | None = msgspec.field(default=None, name="External id")
    bytes: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = msgspec.field(default=0, name="Bytes")
    device_type: int = msgspec.field(default=0, name="Device Type")


class Span(msgspec.Struct, eq=False):
    """Times are in microseconds."""

    name: str = ""
    cat: str = ""
    tid: int | str | None = None
    ts: float = 0.0
    dur: float = 0.0
    args: Arguments = msgspec.field(default_factory=Arguments)
    children: list[Span] = []
    on_device: float = 0.0
    """The kernels that it launched itself."""
    allocated: int = 0
    freed: int = 0

    @property
    def is_operator(self) -> bool:
        return self.cat == "cpu_op"

    def holds(self, other: Span) -> bool:
        """By the other's middle, since both ends were rounded."""
        return self.ts <= other.ts + other.dur / 2 <= self.ts + self.dur

    def walk(self) -> Iterator[Span]:
        yield self
        for child in self.children:
            yield from child.walk()


class _File(msgspec.Struct):
    events: list[Span] = msgspec.field(name="traceEvents")


class Spans:
    def __init__(self, trace: bytes, on_host: bool) -> None:
        try:
            events = msgspec.json.decode(trace.decode(errors="replace"), type=_File, strict=False).events
        except (msgspec.DecodeError, RecursionError) as error:
            raise LayerglassError(
                f"PyTorch's trace cannot be read ({one_line(error)}); is the temporary folder full?"
            ) from error
        self.kernels = [event for event in events if event.cat in _ON_DEVICE]
        changes = (event for event in events if event.name == "[memory]" and event.cat not in _ON_HOST)
        here = (event for event in changes if (event.args.device_type == 0) == on_host)
        self.memory = sorted(here, key=lambda event: event.ts)
        spans = [event for event in events if event.cat in _ON_HOST]
        for span in spans:
            if span.name == "aten::is_same_size":  # Older releases check the seeds with it. It makes no node.
                span.args.sequence = None
        by_id = {span.args.external: span for span in spans}
        for kernel in self.kernels:
            if kernel.args.external is not None and (launcher := by_id.get(kernel.args.external)):
                launcher.on_device += kernel.dur
        self.roots: list[Span] = []
        stacks: defaultdict[int | str | None, list[Span]] = defaultdict(list)
        for event in sorted(spans + self.memory, key=lambda event: (event.ts, -event.dur)):
            stack = stacks[event.tid]
            while stack and not stack[-1].holds(event):
                stack.pop()
            if event.cat in _ON_HOST:
                (stack[-1].children if stack else self.roots).append(event)
                stack.append(event)
            elif stack:
                stack[-1].allocated += max(event.args.bytes, 0)
                stack[-1].freed += max(-event.args.bytes, 0)
