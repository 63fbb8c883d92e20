"""Measures how much of the output error the culprits account for.

In float32, an error of up to 1e-4 is left by rounding. In low precision the fixed suspect also runs with its rounding
taken out, and what is left counts as noise only if that run agrees with the golden. Where that cannot be done, as when
rounding changes a router's choice, the bound is twice the root of the summed squares of the steps' own errors. A model
that amplifies rounding can exceed it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math

from layerglass.base.arrays import FLOAT32_OUTPUT
from layerglass.base.errors import LayerglassError
from layerglass.base.printing import percent
from layerglass.diagnosis.proof.on_golden import faulty_values, outputs_with
from layerglass.diagnosis.proof.on_suspect import FixedRun, next_pairs
from layerglass.diagnosis.stages.locate import Located
from layerglass.locating.anchors import Replay
from layerglass.locating.outputs import Outputs, output_errors
from layerglass.locating.replay.faults import Extent, Fault
from layerglass.report.result import Culprit, Proof, Remainder
from layerglass.runtimes.trace import StepError

_MOST_RUNS = 8
_SMALL_WORK = 1_000_000_000
"""Within this much work in all, the model is run once for every culprit, however many there are."""


def prove(located: Located, culprits: list[Culprit]) -> tuple[list[Culprit], Proof | None]:
    """The culprits, each with its own figure, and the proof for all of them together."""
    prover, error = _Prover(located), located.error or 0.0
    if located.log.replay.suspect.can_rerun:
        return prover.on_suspect(culprits, error, located.traced_error or 0.0)
    if len(culprits) > len(located.results.groups) or (proof := prover.on_golden(culprits, error)) is None:
        return culprits, None
    alone = Remainder(output_error=proof.output_error) if len(culprits) == 1 else None
    return [dataclasses.replace(culprit, proof=alone) for culprit in culprits], proof


class _Prover:
    def __init__(self, located: Located) -> None:
        assert located.expected is not None
        self._log = located.log
        self._results = located.results
        self._golden = located.expected
        self._padding = located.padding
        self._is_cut_off = False
        self._noise = max(FLOAT32_OUTPUT, 2 * located.results.summed_rounding())

    def on_golden(self, culprits: list[Culprit], error: float) -> Proof | None:
        replay, errors = self._log.replay, []
        theirs = Outputs.of_run(replay.suspect.trace)
        with contextlib.suppress(StepError):
            for values in faulty_values(replay, [*self._results.faults, *self._results.waived]):
                left, _ = output_errors(outputs_with(replay.golden, values), theirs, self._log.pairs, self._padding)
                errors += [] if left is None else [left]
                if errors and errors[-1] <= self._noise:
                    break
        if not errors:
            return None
        what = "cause" if all(culprit.cause for culprit in culprits) else "wrong result"
        change = f"this {what}" if len(culprits) == 1 else f"these {len(culprits)} {what}s"
        lead = f"The suspect cannot run again. With {change} put into the golden, the output error"
        return self._proof(lead, error, min(errors), "golden")

    def on_suspect(
        self, culprits: list[Culprit], error: float, written_error: float
    ) -> tuple[list[Culprit], Proof | None]:
        """`culprits` are those of the replay, then the optimizer's, which running the written graph fixes."""
        groups = self._results.groups
        optimizer_fails = len(culprits) > len(groups)
        waived = self._results.waived
        left = self._remaining([*self._results.faults, *waived]) if groups else written_error
        suspect = self._log.replay.suspect
        runs = len(groups) if len(groups) * suspect.total_cost() <= _SMALL_WORK else _MOST_RUNS
        if len(culprits) == 1 and not waived:
            each = [left]
        elif optimizer_fails:  # No run fixes a step of the written graph and keeps the optimizer's fault.
            each = [None] * len(groups) + ([written_error] if len(culprits) == len(groups) + 1 else [])
        else:
            each = [self._remaining(group) for group in groups[:runs]]
        proven = [
            dataclasses.replace(culprit, proof=None if remaining is None else Remainder(output_error=remaining))
            for culprit, remaining in zip(culprits, each, strict=False)
        ]
        # The run as deployed may hide a fault, by computing a float16 step in float32.
        hidden = not optimizer_fails and not written_error <= 2 * error
        count = len(culprits)
        fixed = "this fault" if count == 1 else "both faults" if count == 2 else f"all {count} faults"
        fixed += " and what you ignore" if waived else ""
        lead = f"With {fixed} fixed, the output error{' of the graph as written' if hidden else ''}"
        if left is not None and (exact := self._log.exact) and groups:
            self._noise = self._healthy_error(exact, left)
        proof = None if left is None else self._proof(lead, written_error if hidden else error, left, "suspect")
        return proven + culprits[len(proven) :], proof

    def _healthy_error(self, exact: Replay, left: float) -> float:
        """What is left is rounding only if it goes away once the rounding is taken out of the fixed suspect too."""
        if not math.isfinite(left) or self._log.flipped:
            return self._noise
        unexplained = self._remaining([*self._results.faults, *self._results.waived], exact)
        if unexplained is None:
            return self._noise
        anchors = exact.anchors.values()
        still_rounds = [a.expected for a in anchors if math.isfinite(a.expected) and a.precision != "float32"]
        allowed = max(FLOAT32_OUTPUT, 2 * math.hypot(*still_rounds, *(a.error for a in anchors if a.verifies)))
        if unexplained <= allowed:
            return max(left, FLOAT32_OUTPUT)
        return math.sqrt(max(left**2 - unexplained**2, 0))

    def _remaining(self, faults: list[Fault], exact: Replay | None = None) -> float | None:
        errors = []
        replay, golden = (exact, _on_suspects_inputs(exact)) if exact else (self._log.replay, self._golden)
        for extents in self._attempts(faults):
            try:
                released = {value for extent in extents for value in extent.released}
                fixed = FixedRun(replay, (extent.pair for extent in extents), released)
                error, _ = output_errors(golden, fixed.outputs(), self._log.pairs, self._padding)
                self._is_cut_off |= fixed.is_cut_off
            except (StepError, LayerglassError):
                continue
            errors += [] if error is None else [error]
            # While other culprits remain, so does an error, and a second attempt would only hide their part of it.
            if errors and (
                errors[-1] <= (FLOAT32_OUTPUT if exact else self._noise) or len(faults) < len(self._results.faults)
            ):
                break
        return min(errors, default=None)

    def _attempts(self, faults: list[Fault]) -> list[list[Extent]]:
        """A pair that differs need not be true counterparts, so there are several places at which to fix."""
        origins, explained, later = [], [], []
        for fault in faults:
            if fault.origin is None or fault.noticed is None:
                return []
            origin = Extent(fault.origin.pair, frozenset([fault.origin.pair.value]))
            faulty = origin.released | {fault.noticed.value}
            after = [Extent(pair, faulty) for pair in next_pairs(self._log.replay, fault.noticed, self._log.pairs)]
            # Where work is left out, one counterpart stands for the values before it and after it.
            first = after if fault.omits else [origin]
            origins += first
            explained += [fault.explained] if fault.explained and not fault.omits else first
            later += [origin] if fault.omits else after
        attempts = (explained, origins, later)
        return [extents for index, extents in enumerate(attempts) if extents not in attempts[:index]]

    def _proof(self, lead: str, error: float, left: float, side: str) -> Proof:
        complete = left <= self._noise
        verb = "falls" if left < error or not math.isfinite(error) else "goes"
        text = f"{lead} {verb} from {percent(error)} to {percent(left)}"
        if percent(error) == percent(left):
            text = f"{lead} stays at {percent(left)}"
        if complete and self._is_cut_off:
            text += ". The rest is rounding, on ranges that were calibrated with the fault in place: quantize it again."
        elif complete:
            text += ", which is rounding noise." if left else "."
        else:
            text += f". That is more than rounding should leave ({percent(self._noise)}), so there is more to find."
        return Proof(output_error=left, noise=self._noise, complete=complete, text=text, side=side)


def _on_suspects_inputs(replay: Replay) -> Outputs:
    """The golden's outputs for the inputs as the suspect got them, which may be rounded, and for its random draws."""
    alone, trace = replay.without(replay.anchors), replay.golden.trace
    return Outputs(Outputs.of_run(trace).shapes, lambda name: alone.tensor(trace.graph.outputs[name]))
