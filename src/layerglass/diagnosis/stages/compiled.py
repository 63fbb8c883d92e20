"""Finds the fault in a compiled model whose own steps are right: in a graph that a pass rewrote, or in a kernel.

In float32 this runs only if the outputs differ, and in 16 bits always. The suspect is compiled a second time with the
same settings, but without CUDA graphs, and must agree with the user's own build.

The last graph is compared with the uncompiled model, and then run as it was after each pass. The passes on the joint
forward and backward graph are one stage. Each buffer that the generated code stores is compared with what the graph
gives from the buffers before it. Then each operator in that part of the kernel is compiled alone. The whole graph of a
back end that does not run PyTorch's operators counts as one kernel.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, FLOAT32_OUTPUT, Array, widened
from layerglass.base.distance import norm
from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.stages.optimized import rewritten_culprits
from layerglass.graph import Node
from layerglass.graph.scopes import common_scope
from layerglass.locating.noise.deployed import deviation, errors_between
from layerglass.locating.noise.generated import Miss, judge, outputs_without_rounding, wrong_results
from layerglass.locating.outputs import Outputs
from layerglass.locating.overrides import Ignored
from layerglass.locating.pieces.joining import as_recorded
from layerglass.locating.replay.lockstep import Setup
from layerglass.report.result import Culprit
from layerglass.runtimes.abilities import CompiledBuild, Generator, Recompiling
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import GRADIENT, StepError

_NEGLIGIBLE = 0.01
_MOST_ALONE = 300
"""Compiling more operators one by one takes minutes."""


def compiler_culprits(
    model: Recompiling, written: Dataflow, deployed: Mapping[str, Any], setup: Setup, options: Options
) -> list[Culprit]:
    """The uncompiled model is the golden here. Raises StepError if the `deployed` code cannot be seen into."""
    written = as_recorded(written)
    options.progress("Compiling the suspect again, to see inside", 0, 0)
    with model.recompiled(written.feeds) as build:
        real = Dataflow(written.model, written.feeds, False, build.trace)
        if deviation(real, deployed, setup.padding):
            raise StepError("its outputs are not those of a second build whose inside was seen")
        try:
            culprits = _in_graphs(build, written, real, setup, options) + _in_kernels(build, written, real, options)
        except LayerglassError as error:
            raise StepError(str(error)) from error
    order = {node.name: step for step, node in enumerate(written.steps)}
    return sorted(culprits, key=lambda culprit: order.get(culprit.node, len(order)))


def _in_graphs(
    build: CompiledBuild, written: Dataflow, real: Dataflow, setup: Setup, options: Options
) -> list[Culprit]:
    right = outputs_without_rounding(written)
    last = outputs_without_rounding(real)
    if not (whole := _distance(right, last, setup.padding)) > (FLOAT32_FLOOR if written.is_float32 else FLOAT32_OUTPUT):
        return []
    names, forms = zip(*build.stages(), strict=True)

    @functools.cache
    def outputs(index: int) -> Mapping[str, Any]:
        return outputs_without_rounding(Dataflow(forms[index], written.feeds, keep_all=False))

    @functools.cache
    def stage() -> str | None:
        """The one that brings in the whole difference, if there is such a one."""
        with contextlib.suppress(StepError):
            first = bisect.bisect_left(
                range(len(forms) - 1), True, key=lambda at: _distance(right, outputs(at), setup.padding) > whole / 10
            )
            # A later graph may be rewritten by the same pass.
            same = [at for at in range(first, len(forms)) if names[at] == names[first]]
            if _distance(last, outputs(same[-1]), setup.padding) <= whole / 10:
                return str(names[first])
        return None

    def lead() -> str:
        return f"It is right uncompiled and wrong after {stage() or 'the compiler rewrites its graph'}"

    operators = {node.name: node.op for node in written.steps}
    rewritten = Dataflow(forms[-1], written.feeds, keep_all=True)
    return [
        dataclasses.replace(
            culprit,
            node=culprit.golden_node or culprit.node,
            operator=operators.get(culprit.golden_node or "", culprit.operator),
            module=culprit.module or culprit.golden_module,
            compiled={"stage": stage(), "kernel": None, "file": None},
        )
        for culprit in rewritten_culprits(written, rewritten, setup, options, lead, "the uncompiled model")
    ]


def _distance(one: Mapping[str, Any], other: Mapping[str, Any], padding: Array | None) -> float:
    """The largest error of any output. A gradient that should be zero holds only rounding, so it counts for little."""
    errors = errors_between(Outputs.of(one), other, padding)
    sizes = {name: norm(widened(one[name])) for name in errors if name.startswith(GRADIENT)}
    least = _NEGLIGIBLE * float(np.median(list(sizes.values()))) if sizes else 0.0
    return max(
        (x * sizes[name] / least if 0 < sizes.get(name, 0) < least else x for name, x in errors.items()), default=0.0
    )


def _in_kernels(build: CompiledBuild, written: Dataflow, real: Dataflow, options: Options) -> list[Culprit]:
    misses = wrong_results(real, build.generated, options.tolerance)
    suspects = {
        step: [inner for inner in miss.region if real.works[inner]] or miss.region for step, miss in misses.items()
    }
    alone = _wrong_alone(build, real, [inner for steps in suspects.values() for inner in steps], options.tolerance)
    ignored, blamed, culprits = Ignored(options.ignore), set[int](), dict[Any, Culprit]()
    for step, miss in misses.items():
        narrowed = [([inner], alone[inner]) for inner in suspects[step] if inner in alone]
        for steps, found in narrowed or [(suspects[step], miss)]:
            if not blamed.isdisjoint(steps):  # Several results of one kernel show the same fault.
                continue
            blamed.update(steps)
            nodes = [_as_written(written, real, inner) for inner in steps]
            if not all(map(ignored.covers, nodes)):
                culprit = _culprit(real, steps, nodes, found, build.generated[step], bool(narrowed))
                first = culprits.setdefault((culprit.module, culprit.source), culprit)
                if culprit.node not in (first.node, *first.repeats):
                    first.repeats.append(culprit.node)
    return list(culprits.values())


def _wrong_alone(build: CompiledBuild, real: Dataflow, steps: list[int], tolerance: float | None) -> dict[int, Miss]:
    """A kernel holds many operators. Those that are also wrong when compiled by themselves are at fault."""
    found: dict[int, Miss] = {}
    with contextlib.suppress(StepError):
        chosen = list(dict.fromkeys(steps))[:_MOST_ALONE]
        calls = {step: [real.tensor(value) for value in real.steps[step].inputs] for step in chosen}
        for step, results in build.compiled_alone(calls).items() if calls else ():
            for value, result in zip(real.steps[step].outputs, results, strict=False):
                if real.consumers[value] and (miss := judge(real, [step], value, result, tolerance)):
                    found.setdefault(step, miss)
    return found


def _as_written(written: Dataflow, real: Dataflow, step: int) -> Node:
    """The uncompiled model's node from which a compiled one was made, so that the report's graph shows it."""

    def is_backward(flow: Dataflow, index: int) -> bool:
        return flow.trace.backward_from is not None and index >= flow.trace.backward_from

    node = real.steps[step]
    near = [
        other
        for index, other in enumerate(written.steps)
        if (other.scope, other.source) == (node.scope, node.source)
        and written.works[index]
        and is_backward(written, index) == is_backward(real, step)
    ]
    same = [other for other in near if other.op.rstrip("_") == node.op.rstrip("_")]
    return same[0] if same else near[0] if len(near) == 1 else node


def _culprit(
    real: Dataflow, steps: Sequence[int], nodes: Sequence[Node], miss: Miss, generator: Generator, is_alone: bool
) -> Culprit:
    last, names = real.steps[steps[-1]], list(dict.fromkeys(node.name for node in nodes))
    module = ".".join(common_scope(node.scope for node in nodes))
    backward = real.trace.backward_from is not None and steps[-1] >= real.trace.backward_from
    what = f"{last.op} wrongly" if len(steps) == 1 else f"one of {len(steps)} fused operators wrongly"
    code = f"{generator.compiler}'s kernel {generator.kernel}" if generator.kernel else generator.compiler
    explanation = (
        f"It is right uncompiled, and {code} computes {what}{' in the backward pass' * backward}."
        + " That operator is also wrong when it is compiled alone." * is_alone
    )
    return Culprit(
        node=nodes[-1].name,
        module=module,
        golden_module=module,
        operator=last.op,
        source=last.source if len({node.source for node in nodes}) == 1 else None,
        error=miss.error,
        expected=miss.expected,
        precision="rounding",
        explanation=explanation,
        stage="optimized",
        golden_node=None,
        region=names if len(names) > 1 else [],
        repeats=[],
        pattern=f"The error is {miss.pattern}." if miss.pattern else None,
        compiled={"stage": "code generation", "kernel": generator.kernel, "file": generator.file},
    )
