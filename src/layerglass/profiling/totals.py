"""Adds up what was measured: by phase, by module, by operator and by node."""

from __future__ import annotations

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from layerglass.graph import Graph
from layerglass.profiling.advice import advise
from layerglass.profiling.measured import BACKWARD, FORWARD, OTHER, PHASES, PYTHON, Cost, Layer, Measured, Place
from layerglass.profiling.result import ModuleRow, OperatorRow, Profile
from layerglass.profiling.timing import overhead_notes
from layerglass.runtimes.inputs.nesting import enclosing_paths

Costs = Mapping[Place, Cost]


def to_profile(measured: Measured) -> Profile:
    costs = _typical(measured)
    phases = dict.fromkeys(PHASES, 0.0)
    for place, cost in costs.items():
        phases[place.phase] += cost.seconds
    profile = Profile(
        model=measured.model,
        framework=measured.framework,
        device=measured.device,
        steps=len(measured.steps),
        seconds=sum(phases.values()),
        step_seconds=[step.seconds for step in measured.steps],
        peak_bytes=max((step.peak_bytes for step in measured.steps if step.peak_bytes is not None), default=None),
        phases={phase: seconds for phase, seconds in phases.items() if seconds > 0},
        modules=_modules(costs, measured.layers, knows_frees=measured.framework == "pytorch"),
        operators=_operators(costs),
        advice=[],
        notes=measured.notes + overhead_notes(measured.plain_seconds, sum(phases.values())),
        graph=_with_overlays(measured.graph, costs),
        samples={path: (layer.takes, layer.gives) for path, layer in measured.layers.items()},
        trace=measured.trace,
    )
    return dataclasses.replace(profile, advice=advise(profile, costs, measured.plain_seconds))


def _typical(measured: Measured) -> Costs:
    """The costs of one step. Equal steps give their median, so that no layer is blamed for a pause of the machine.
    Training steps give their mean, since a loader that stalls now and then is what the user is looking for."""
    middle: Callable[[Sequence[float]], float] = statistics.median if measured.repeated else statistics.fmean
    for step in measured.steps:
        left = step.seconds - sum(cost.seconds for cost in step.costs.values())
        step.costs[Place(OTHER, None, PYTHON)].seconds += max(left, 0.0)
    typical = {}
    for place in dict.fromkeys(place for step in measured.steps for place in step.costs):
        rows = [(c.calls, c.seconds, c.bytes, c.freed) for c in (step.costs[place] for step in measured.steps)]
        typical[place] = Cost(*map(middle, zip(*rows, strict=True)))
    return typical


def _modules(costs: Costs, layers: Mapping[str, Layer], knows_frees: bool) -> list[ModuleRow]:
    sums: dict[str, defaultdict[str, float]] = {}
    started = {place.module for place in costs}
    # A container such as a ModuleList is never called, and starts with its first member.
    for path in ("", *(path for path in layers if path in started), *filter(None, started)):
        for above in reversed(list(enclosing_paths(path))):
            sums.setdefault(above, defaultdict(float))
    for place, cost in costs.items():
        if place.module is not None:
            sums[place.module]["self"] += cost.seconds
            for above in enclosing_paths(place.module):
                sums[above][place.phase] += cost.seconds
                sums[above]["bytes"] += cost.bytes
                sums[above]["kept"] += (cost.bytes - cost.freed) * (place.phase == FORWARD)
    for path, layer in layers.items():
        for above in filter(sums.__contains__, enclosing_paths(path)):
            sums[above]["weights"] += layer.weight_bytes
    position = {path: at for at, path in enumerate(sums)}
    return [
        ModuleRow(
            module=path,
            type=layer.type,
            calls=layer.calls,
            seconds=total[FORWARD] + total[BACKWARD],
            self_seconds=total["self"],
            forward_seconds=total[FORWARD],
            backward_seconds=total[BACKWARD],
            bytes=round(total["bytes"]),
            kept_bytes=max(round(total["kept"]), 0) if knows_frees else None,
            weight_bytes=round(total["weights"]),
        )
        for path in sorted(sums, key=lambda path: [position[above] for above in enclosing_paths(path)][::-1])
        for total, layer in [(sums[path], layers.get(path, Layer("")))]
    ]


def _operators(costs: Costs) -> list[OperatorRow]:
    sums: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for place, cost in costs.items():
        if place.phase in (FORWARD, BACKWARD):
            total = sums[place.operator]
            total[place.phase] += cost.seconds
            total[f"{place.phase} calls"] += cost.calls
            total["bytes"] += cost.bytes
    rows = [
        OperatorRow(
            operator=operator,
            calls=total[f"{FORWARD} calls"] or total[f"{BACKWARD} calls"],
            seconds=total[FORWARD] + total[BACKWARD],
            backward_seconds=total[BACKWARD],
            bytes=round(total["bytes"]),
        )
        for operator, total in sums.items()
    ]
    return sorted(rows, key=lambda row: -row.seconds)


def _with_overlays(graph: Graph, costs: Costs) -> Graph:
    """A module's cost outside any one node is shared among its nodes, so that they add up to the module."""
    own = defaultdict(list)
    for index, node in enumerate(graph.nodes):
        own[".".join(node.scope)].append(index)
    time, memory = defaultdict[int, float](float), defaultdict[int, float](float)
    for place, cost in costs.items():
        nodes = [place.node] if place.node is not None else [] if place.module is None else own[place.module]
        for index in nodes:
            time[index] += cost.seconds / len(nodes)
            memory[index] += cost.bytes / len(nodes)
    return dataclasses.replace(graph, overlays={"time": dict(time), "memory": dict(memory)} if time else {})
