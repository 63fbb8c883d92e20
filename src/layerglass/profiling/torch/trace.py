"""Assigns each span of the profiler's trace to a phase, a module, an operator and a node of the graph."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from layerglass.base.errors import LayerglassError
from layerglass.graph import Graph
from layerglass.profiling.measured import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, PYTHON, Place, Step
from layerglass.profiling.torch.spans import Span, Spans

STEP, MODULE, EVALUATION = "layerglass step", "module: ", "evaluation"
_AUTOGRAD = "autograd::engine::evaluate_function: "
_PHASES = {"enumerate(DataLoader)": DATA, "Optimizer.": OPTIMIZER}
_WRAPPERS = re.compile("Torch-Compiled Region.*|TorchDynamo.*|CheckpointFunction|forward")  # The last is TorchScript's.
_OUTSIDE = Place(OTHER, None, PYTHON)


class TraceReader:
    """A span's cost is its duration on a CPU, and that of the kernels that it launched on an accelerator."""

    def __init__(self, trace: bytes, graph: Graph, on_host: bool, wanted: Sequence[bool]) -> None:
        spans = Spans(trace, on_host)
        self.by_kernels = not on_host and bool(spans.kernels)
        self.calls = Counter[str]()
        """Of each module over all steps, in the order in which they start."""
        self.steps: list[Step] = []
        self._nodes = defaultdict(list)
        for index, node in enumerate(graph.nodes):
            self._nodes[".".join(node.scope), node.op].append(index)
        marks = [span for root in spans.roots for span in root.walk() if span.name == STEP]
        if len(marks) != len(wanted):
            raise LayerglassError(f"PyTorch's trace has {len(marks)} steps, not {len(wanted)}; profile again")
        for mark in (mark for mark, is_wanted in zip(marks, wanted, strict=True) if is_wanted):
            # An accelerator's backward pass runs on a thread of its own.
            elsewhere = [
                root
                for root in spans.roots
                if root.tid != mark.tid and mark.holds(root) and root.name.startswith((_AUTOGRAD, MODULE))
            ]
            self.steps.append(self._read(mark, sorted(mark.children + elsewhere, key=lambda span: span.ts)))
            self._step.peak_bytes = _peak([event.args.bytes for event in spans.memory if mark.holds(event)])

    def _read(self, mark: Span, spans: list[Span]) -> Step:
        self._step = Step(mark.dur / 1e6)
        self._seen = Counter[tuple[str, str]]()
        self._makers: dict[int, Place] = {}
        self._latest = Place(BACKWARD, "", PYTHON)
        self._differentiated = _differentiated(spans)
        for span in spans:
            self._visit(span, _OUTSIDE)
        return self._step

    def _visit(self, span: Span, around: Place) -> None:
        if span.name == EVALUATION:  # In the middle of training, it counts as other work.
            return
        phase = next((phase for start, phase in _PHASES.items() if span.name.startswith(start)), None)
        if span.name.startswith(MODULE):
            module = span.name.removeprefix(MODULE)
            # Checkpointing calls modules again in the backward pass, and an optimizer's closure calls them too.
            place = Place(BACKWARD if around.phase == BACKWARD else FORWARD, module, PYTHON)
            self.calls[module] += place.phase == FORWARD
        elif span.name.startswith(_AUTOGRAD):
            place = self._backward_place(span)
            self._step.costs[place].calls += 1
        elif phase is not None:
            place = Place(phase, None, PYTHON)
        elif span.is_operator and around.operator == PYTHON and not _WRAPPERS.fullmatch(span.name):
            place = self._forward_place(span, around)
            self._step.costs[place].calls += place.phase != BACKWARD
        elif "c10d" in span.name:  # As in DDP's hooks.
            place = Place(around.phase, None, span.name)
        else:
            place = around
        if span.args.sequence is not None and not span.name.startswith(_AUTOGRAD) and place is not self._latest:
            self._makers[span.args.sequence] = place  # Of the operators with one number, the last made the node.
        cost = self._step.costs[place]
        on_host = max(span.dur - sum(child.dur for child in span.children), 0.0)
        cost.seconds += (span.on_device if self.by_kernels else on_host) / 1e6
        cost.bytes += span.allocated
        cost.freed += span.freed
        for child in span.children:
            self._visit(child, place)

    def _forward_place(self, span: Span, around: Place) -> Place:
        is_loss = around.phase == OTHER and any(inner in self._differentiated for inner in span.walk())
        matches = [] if around.module is None else list(self._nodes_in(span, around.module))
        return Place(
            FORWARD if is_loss else around.phase, around.module, _short(span.name), max(matches, default=(0, None))[1]
        )

    def _backward_place(self, span: Span) -> Place:
        maker = self._makers.get(span.args.sequence) if span.args.sequence is not None else None
        if maker is None or maker.operator == PYTHON:
            # A weight's gradient is stored right after the node that gave it.
            name = span.name.removeprefix(_AUTOGRAD).rpartition("::")[2]
            maker = (maker or self._latest)._replace(operator=name)
        self._latest = maker._replace(phase=BACKWARD)
        return self._latest

    def _nodes_in(self, span: Span, module: str) -> Iterator[tuple[float, int]]:
        """The graph has the operators that `linear` and the like come down to. Each comes with its duration."""
        key = module, _short(span.name)
        if nodes := self._nodes.get(key):
            yield span.dur, nodes[self._seen[key] % len(nodes)]
            self._seen[key] += 1
        else:
            for child in span.children:
                yield from self._nodes_in(child, module)


def _differentiated(spans: Sequence[Span]) -> set[Span]:
    """The operators that the backward pass goes through. Those of them outside the model compute the loss."""
    last: dict[int | None, Span] = {}
    found = set()
    for span in (inner for top in spans for inner in top.walk() if inner.args.sequence is not None):
        if span.name.startswith(_AUTOGRAD) and span.args.sequence in last:
            found.add(last[span.args.sequence])
        last[span.args.sequence] = span
    return found


def _short(name: str) -> str:
    return name.removeprefix("aten::")


def _peak(changes: Sequence[int]) -> int | None:
    """The largest rise. A step may begin by freeing what the one before it left."""
    held = peak = 0
    for change in changes:
        held = max(held + change, 0)
        peak = max(peak, held)
    return peak if changes else None
