"""Stage 4: sums the comparison up as a report."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from layerglass.base.arrays import FLOAT32_OUTPUT
from layerglass.base.printing import first_few, percent
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.stages.deployed import compiled_modules
from layerglass.diagnosis.stages.explain import Explained
from layerglass.diagnosis.stages.locate import Located
from layerglass.diagnosis.stages.run import Runs
from layerglass.diagnosis.stages.side_by_side import with_side_by_side
from layerglass.graph import Graph
from layerglass.locating.noise.deployed import hidden_rounding
from layerglass.locating.outputs import Outputs, pairing_notes
from layerglass.locating.replay.log import ReplayLog
from layerglass.locating.verdict import Facts, decide, hidden_kernels
from layerglass.report.result import Report, Step, Verdict
from layerglass.runtimes.store import VERY_LARGE_MODEL
from layerglass.runtimes.trace import GRADIENT, Trace


def report_on(runs: Runs, located: Located, explained: Explained, options: Options) -> Report:
    log, results, compared = located.log, located.results, not located.mismatch
    golden, suspect = runs.golden.model, runs.suspect.model
    verdict, headline = decide(_facts(runs, located, explained))
    report = Report(
        verdict=verdict,
        headline=headline,
        output_error=located.error,
        coverage=results.coverage() if compared else 0.0,
        culprits=explained.culprits,
        contributors=_contributors(runs, located, verdict, options) if compared else [],
        not_compared=_unpaired(runs, located) + results.not_compared() if compared else [],
        notes=[
            *runs.notes,
            *dict.fromkeys(golden.notes + suspect.notes),
            *(_notes(runs, located, explained) if compared else []),
        ],
        outputs=located.fitness.outputs,
        golden=golden.label,
        suspect=suspect.label,
        graph=results.graph(blank=not compared),
        proof=explained.proof,
        optimizer=explained.cure,
    )
    if compared:
        report = with_side_by_side(report, log, results, options.accumulates)
    if options.call_names:
        _group_calls(report.graph, log.replay.suspect.trace, options.call_names)
        if report.side_by_side:
            _group_calls(report.side_by_side.golden, log.replay.golden.trace, options.call_names)
    return options.adviser(log, report) if options.adviser else report


def _group_calls(graph: Graph, trace: Trace, names: Sequence[str]) -> None:
    """Every call has nodes of the same names, so each call gets a scope of its own around them."""
    for name, start, end in zip(names, trace.calls, [*trace.calls[1:], len(graph.nodes)], strict=False):
        for node in graph.nodes[start:end]:
            node.scope = (name, *node.scope)


def _contributors(runs: Runs, located: Located, verdict: Verdict, options: Options) -> list[Step]:
    """Their harm is measured only if rounding is all that sets the two models apart."""
    if verdict not in ("noise", "degraded"):
        return located.results.contributors()
    if _device_rounds_most(runs, located) and not options.adviser:
        return []  # The trace's own rounding is not what does the harm.
    from layerglass.diagnosis.harm.contributors import contributors

    options.progress("Measuring the harm of each step", 0, 0)
    is_affordable = runs.golden.weight_count < VERY_LARGE_MODEL
    return contributors(located, runs.padding, (verdict == "degraded" and is_affordable) or options.adviser is not None)


def _facts(runs: Runs, located: Located, explained: Explained) -> Facts:
    if located.mismatch:
        return Facts(doubt=located.mismatch)
    log, results, proof = located.log, located.results, explained.proof
    difference = _difference(located)
    is_compiled = bool(compiled_modules(runs.golden) or compiled_modules(runs.suspect))
    return Facts(
        error=located.error,
        difference=difference,
        faults=len(explained.culprits),
        rest_is_verified=results.coverage() >= 0.9 and (proof is None or proof.complete),
        doubt=" ".join(explained.doubts) or _doubt_about_outputs(log, difference) or located.fitness.doubt,
        has_ignored_faults=bool(results.waived),
        has_tolerance=log.judge.tolerance is not None,
        low_precisions=_precisions(runs, located),
        near_tie_flipped=bool(log.flipped),
        only_compiled_differs=is_compiled and (located.traced_error or 0) <= FLOAT32_OUTPUT,
        shortfall=located.fitness.shortfall,
        outputs_are_fit=located.error is not None,
    )


def _precisions(runs: Runs, located: Located) -> list[str]:
    """What the device adds to the trace's rounding comes first, if it makes most of the error."""
    traced = located.results.precisions
    added = Counter(hidden_rounding(runs.suspect).values() if runs.deployed[1].outputs else ())
    hidden = [name for name, _ in added.most_common()]
    return list(dict.fromkeys([*hidden, *traced] if _device_rounds_most(runs, located) else [*traced, *hidden]))


def _device_rounds_most(runs: Runs, located: Located) -> bool:
    is_larger = (located.error or 0) > 2 * (located.traced_error or 0)
    return is_larger and runs.deployed[1].outputs is not None and bool(hidden_rounding(runs.suspect))


def _doubt_about_outputs(log: ReplayLog, difference: str) -> str | None:
    if not log.pairs:
        return "No output of one model has a partner in the other. Pair them with --map."
    suspect = log.replay.suspect
    graph = suspect.trace.graph
    ends = list(graph.inputs.values()), [graph.outputs[pair.suspect] for pair in log.pairs]
    if any(values and all(0 in suspect.shapes[value] for value in values) for values in ends):
        return "The inputs or the outputs are empty, so they show nothing. Give other inputs."
    if log.unjudged and (node := suspect.node_of(log.unjudged[0])):
        if suspect.inexact.get(suspect.producer[log.unjudged[0]]) == math.inf:
            return hidden_kernels(node.name)
        return f"{node.name} differs, and its rounding could not be simulated, so it may or may not be at fault."
    if log.unverified:
        return (
            f"The output {log.unverified[0]} could not be checked: the golden gives NaN or Inf for it too, "
            f"or cannot be followed that far. {difference}"
        ).strip()
    return None


def _difference(located: Located) -> str:
    if located.error != 0:
        return "" if located.error is None else f"The outputs differ by {percent(located.error)}."
    # The output error leaves out integers beside floats, and outputs of another size.
    replay = located.log.replay
    own, theirs = (Outputs.of_run(side.trace).shapes for side in (replay.golden, replay.suspect))
    for pair in located.log.pairs:
        if located.each[pair.suspect]:
            return f"The output {pair.suspect} differs."
        if not pair.golden.startswith(GRADIENT) and own[pair.golden] != theirs[pair.suspect]:
            return f"The output {pair.suspect} differs in shape."
    return "The outputs are identical."


def _notes(runs: Runs, located: Located, explained: Explained) -> list[str]:
    expected = located.expected or Outputs.of_run(runs.golden.trace)
    notes = pairing_notes(expected, Outputs.of_run(runs.suspect.trace), located.log.pairs)
    notes += explained.doubts if explained.culprits else []
    if not runs.suspect.can_rerun and any(culprit.cause is None for culprit in explained.culprits):
        notes.append("The suspect's steps cannot run again, so causes that need a change to them were not tried.")
    return notes + located.results.notes()


def _unpaired(runs: Runs, located: Located) -> list[str]:
    parts = []
    for side, (role, flow) in enumerate((("golden", runs.golden), ("suspect", runs.suspect))):
        paired = {pair[side] for pair in located.log.pairs}
        if alone := [name for name in flow.trace.graph.outputs if name not in paired]:
            parts.append(f"the {role}'s output {first_few(alone)}, with no partner")
    return parts
