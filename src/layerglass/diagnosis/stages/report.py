"""Stage 4: sums the comparison up as a report."""

from __future__ import annotations

import math

from layerglass.base.arrays import FLOAT32_OUTPUT
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.stages.deployed import compiled_modules
from layerglass.diagnosis.stages.exhibit import with_exhibit
from layerglass.diagnosis.stages.explain import Explained
from layerglass.diagnosis.stages.locate import Located
from layerglass.diagnosis.stages.run import Runs
from layerglass.diagnosis.verdict import decide
from layerglass.locating.outputs import Outputs, pairing_notes
from layerglass.report.result import Output, Report, Verdict
from layerglass.report.wording import percent, some


def report_on(runs: Runs, located: Located, explained: Explained, options: Options) -> Report:
    ledger, evidence, compared = located.ledger, located.evidence, not located.mismatch
    golden, suspect = runs.golden.model, runs.suspect.model
    verdict, headline = _verdict(runs, located, explained)
    report = Report(
        verdict=verdict,
        headline=headline,
        output_error=located.error,
        coverage=evidence.coverage() if compared else 0.0,
        culprits=explained.culprits,
        contributors=evidence.contributors() if compared else [],
        not_compared=_unpaired(runs, located) + evidence.not_compared() if compared else [],
        notes=runs.notes + golden.notes + suspect.notes + (_notes(runs, located, explained) if compared else []),
        outputs=[Output(golden=p.golden, suspect=p.suspect, error=located.each[p.suspect]) for p in ledger.pairs],
        golden=golden.label,
        suspect=suspect.label,
        graph=evidence.graph(blank=not compared),
        proof=explained.proof,
        optimizer=explained.cure,
    )
    if compared:
        report = with_exhibit(report, ledger, evidence, options.accumulates)
    return options.adviser(ledger, report) if options.adviser else report


def _verdict(runs: Runs, located: Located, explained: Explained) -> tuple[Verdict, str]:
    if located.mismatch:
        return "inconclusive", located.mismatch
    if explained.doubts and not explained.culprits:
        return "inconclusive", " ".join(explained.doubts)
    error = located.error or 0.0
    is_compiled = compiled_modules(runs.golden) or compiled_modules(runs.suspect)
    is_exact = (
        not explained.culprits and not located.ledger.unverified and (located.traced_error or 0) <= FLOAT32_OUTPUT
    )
    if is_compiled and is_exact and FLOAT32_OUTPUT < error < math.inf:
        return "noise", f"The outputs differ by {percent(error)}, because compiled code rounds in other places."
    return decide(located.ledger, located.evidence, explained.culprits, located.error, located.each, explained.proof)


def _notes(runs: Runs, located: Located, explained: Explained) -> list[str]:
    expected = located.expected or Outputs.of_run(runs.golden.trace)
    notes = pairing_notes(expected, Outputs.of_run(runs.suspect.trace), located.ledger.pairs)
    notes += explained.doubts if explained.culprits else []
    if not runs.suspect.can_rerun and any(culprit.cause is None for culprit in explained.culprits):
        notes.append("The suspect's steps cannot run again, so causes that need a change to them were not tried.")
    return notes + located.evidence.notes()


def _unpaired(runs: Runs, located: Located) -> list[str]:
    parts = []
    for side, (role, flow) in enumerate((("golden", runs.golden), ("suspect", runs.suspect))):
        paired = {pair[side] for pair in located.ledger.pairs}
        if alone := [name for name in flow.trace.graph.outputs if name not in paired]:
            parts.append(f"the {role}'s output {some(alone)}, with no partner")
    return parts
