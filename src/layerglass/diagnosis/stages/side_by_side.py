"""Pairs the steps of the two models after the replay, so that the viewer can show them side by side."""

from __future__ import annotations

import contextlib
from collections.abc import Container
from dataclasses import replace
from typing import Any

from layerglass.base.distance import relative_error
from layerglass.base.errors import LayerglassError
from layerglass.graph import ABSENT
from layerglass.graph.formatting import settings_of
from layerglass.graph.operators import Op
from layerglass.graph.stored import bare
from layerglass.locating.replay.log import ReplayLog
from layerglass.locating.replay.step_results import StepResults
from layerglass.report.previews import preview_of
from layerglass.report.result import Report
from layerglass.report.side_by_side import SideBySide
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError

_MOST_PREVIEWS = 12


def with_side_by_side(report: Report, log: ReplayLog, results: StepResults, accumulates: bool) -> Report:
    if accumulates and not log.random_differs:
        report.graph.overlays["accumulated"] = _accumulated(log)
    side_by_side = _side_by_side_of(log, results)
    flows = log.replay.suspect, log.replay.golden
    for flow, graph in zip(flows, (report.graph, side_by_side.golden), strict=True):
        settings = {step: found for step, node in enumerate(flow.steps) if (found := settings_of(node))}
        graph.overlays = {**graph.overlays, "attributes": settings}
    if accumulates:
        suspect, golden = ({n: v.load for n, v in enumerate(flow.values) if v.constant and v.load} for flow in flows)
        side_by_side = replace(side_by_side, weights=(suspect, golden))
    return replace(report, side_by_side=side_by_side)


def _side_by_side_of(log: ReplayLog, results: StepResults) -> SideBySide:
    replay = log.replay
    golden, suspect = replay.golden, replay.suspect
    golden_of: dict[int, int] = {}
    suspect_of: dict[int, int] = {}
    ends = [(value, anchor.counterpart) for value, anchor in replay.anchors.items()]
    outputs = [flow.trace.graph.outputs for flow in (golden, suspect)]
    ends += [(outputs[0].get(pair.golden, ABSENT), outputs[1].get(pair.suspect, ABSENT)) for pair in log.pairs]
    for value, counterpart in sorted(end for end in ends if ABSENT not in end):
        own, theirs = _unpaired(golden, value, suspect_of), _unpaired(suspect, counterpart, golden_of)
        suspect_of |= _paired(golden, own, suspect, theirs, suspect.producer[counterpart])
        golden_of |= _paired(suspect, theirs, golden, own, golden.producer[value])
    named = {node.name: step for step, node in enumerate(golden.steps)} if results.faults else {}
    for fault in reversed(results.faults):  # The first is the one that the report names.
        if fault.golden_node and (step := named.get(fault.golden_node)) is not None:
            golden_of[fault.step], suspect_of[step] = step, fault.step
    return SideBySide(bare(golden.trace.graph), golden_of, suspect_of, _previews(log, results))


def _accumulated(log: ReplayLog) -> dict[int, float]:
    """How far each matched step is from the golden left to itself. It costs another run of the golden."""
    replay, errors = log.replay, {}
    golden, suspect = replay.golden, replay.suspect
    steps = {value: suspect.producer[one.counterpart] for value, one in replay.anchors.items() if golden.signal[value]}
    with contextlib.suppress(StepError):
        for value, tensor in golden.tensors([value for value, step in steps.items() if step != ABSENT]):
            own, anchor = (
                grid.real(tensor) if (grid := golden.trace.grids.get(value)) else tensor,
                replay.anchors[value],
            )
            errors[value] = relative_error(own, anchor.layout.arrange(suspect.numbers(anchor.counterpart), own.shape))
    return {steps[value]: errors[value] for value in sorted(errors)}


def _unpaired(flow: Dataflow, value: int, paired: Container[int]) -> list[int]:
    """The steps behind a value that have no partner yet, the last first."""
    steps: set[int] = set()
    stack = [value]
    while stack:
        step = flow.producer[stack.pop()]
        if step != ABSENT and step not in paired and step not in steps:
            steps.add(step)
            stack += [read for read in flow.reads[step] if flow.signal[read]]
    return sorted(steps, reverse=True)


def _paired(flow: Dataflow, steps: list[int], other: Dataflow, candidates: list[int], last: int) -> dict[int, int]:
    """Like operators pair up in order, and so do products and reshapes. The rest go with the other's main step."""

    def kind(side: Dataflow, step: int) -> str:
        if side.canonical[step] is Op.OTHER:
            return side.steps[step].op.lower() if side.works[step] else "a reshape"
        return "a product" if side.is_product(step) else side.canonical[step]

    alike: dict[str, list[int]] = {}
    for step in reversed(candidates):
        alike.setdefault(kind(other, step), []).append(step)
    working = [step for step in candidates if other.works[step]]
    rest = next((step for step in working if other.is_product(step)), working[0] if working else last)
    pairs = {step: (alike.get(kind(flow, step)) or [rest]).pop() for step in steps}
    return {step: partner for step, partner in pairs.items() if partner != ABSENT}


def _previews(log: ReplayLog, results: StepResults) -> dict[int, dict[str, Any]]:
    replay, previews = log.replay, {}
    for fault in results.faults[:_MOST_PREVIEWS]:
        if fault.origin and fault.step not in previews:
            value, counterpart, layout = fault.origin.pair
            replay = fault.replay or log.replay
            with contextlib.suppress(StepError, LayerglassError):
                own = replay.tensor_if(value, {}, [])
                previews[fault.step] = preview_of(layout.arrange(replay.suspect.numbers(counterpart), own.shape), own)
    return previews
