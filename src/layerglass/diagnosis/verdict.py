"""Sums a comparison up in one word and one sentence."""

from __future__ import annotations

import math
from collections.abc import Mapping

from layerglass.base.arrays import FLOAT32_OUTPUT, PLAIN_FLOAT32
from layerglass.locating.outputs import Outputs
from layerglass.locating.replay.evidence import Evidence
from layerglass.locating.replay.ledger import Ledger
from layerglass.report.result import Culprit, Proof, Verdict
from layerglass.report.wording import counted, percent
from layerglass.runtimes.trace import GRADIENT

_UNEXPLAINED = 1e-2
_FEWEST_MATRICES = 3


def look_unrelated(ledger: Ledger) -> bool:
    if ledger.gave_up:
        return True
    if ledger.weights_agree or not ledger.may_be_unrelated or not ledger.findings or ledger.breaks:
        return False
    same_build = any(finding.constant is not None for finding in ledger.findings)
    return len(ledger.matrices) >= (_FEWEST_MATRICES if same_build else _FEWEST_MATRICES - 1)


def decide(
    ledger: Ledger,
    evidence: Evidence,
    culprits: list[Culprit],
    error: float | None,
    each: Mapping[str, float | None],
    proof: Proof | None,
) -> tuple[Verdict, str]:
    outputs = _outputs(error) if error != 0 else _where_floats_agree(ledger, each)
    if culprits:
        complete = evidence.coverage() >= 0.9 and (proof is None or proof.complete)
        rest = "Nothing else that was compared is wrong." if complete else ""
        return "diverged", " ".join(filter(None, (f"{counted(len(culprits), 'fault')}.", outputs, rest)))
    if not ledger.pairs:
        return "inconclusive", "No output of one model has a partner in the other. Pair them with --map."
    if _is_empty(ledger):
        return "inconclusive", "The inputs or the outputs are empty, so they show nothing. Give other inputs."
    if ledger.unverified:
        return "inconclusive", (
            f"The output {ledger.unverified[0]} could not be checked: the golden gives NaN or Inf for it too, "
            f"or cannot be followed that far. {outputs}"
        ).strip()
    if evidence.waived:
        return "noise" if evidence.rounds else "match", f"No fault, apart from what you ignore. {outputs}"
    if error is not None and not math.isfinite(error):
        return "inconclusive", f"No step was found at fault. {outputs}"
    if ledger.judge.tolerance is not None and (error or 0) > FLOAT32_OUTPUT:
        return "noise", f"No step is off by more than your tolerance. {outputs}"
    if evidence.rounds and (error is None or error > PLAIN_FLOAT32):
        precisions = " and ".join(evidence.precisions[:2])
        return "noise", (
            f"{outputs} Rounding to {precisions} explains every step, but that does not make the error "
            "harmless: check it against your own metric."
        ).strip()
    if error is None or error <= FLOAT32_OUTPUT:
        return "match", f"Every step compared agrees to float32 rounding. {outputs}".strip()
    if error <= _UNEXPLAINED or ledger.flipped:
        return "noise", f"{outputs} Every step agrees to float32 rounding, which this model amplifies."
    return "inconclusive", (
        f"{outputs} Yet every step agrees to float32 rounding: the model amplifies it, or differs from run to run."
    )


def _outputs(error: float | None) -> str:
    if error is None:
        return ""
    if not math.isfinite(error):
        return "The outputs differ by NaN or Inf."
    return f"The outputs differ by {percent(error)}."


def _where_floats_agree(ledger: Ledger, each: Mapping[str, float | None]) -> str:
    """The output error leaves out integers beside floats, and outputs of another size."""
    own, theirs = (Outputs.of_run(side.trace).shapes for side in (ledger.replay.golden, ledger.replay.suspect))
    for pair in ledger.pairs:
        if each[pair.suspect]:
            return f"The output {pair.suspect} differs."
        if not pair.golden.startswith(GRADIENT) and own[pair.golden] != theirs[pair.suspect]:
            return f"The output {pair.suspect} differs in shape."
    return "The outputs are identical."


def _is_empty(ledger: Ledger) -> bool:
    suspect = ledger.replay.suspect
    graph = suspect.trace.graph
    ends = list(graph.inputs.values()), [graph.outputs[pair.suspect] for pair in ledger.pairs]
    return any(values and all(0 in suspect.shapes[value] for value in values) for values in ends)
