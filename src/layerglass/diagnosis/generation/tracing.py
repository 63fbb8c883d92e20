"""Chooses the decoding steps that need a trace, and diagnoses those.

Both models first decode with nothing watching. If their logits agree to float32 rounding, the prompt and step 1 are
traced. If they move apart at some step, everything up to it is. If they differ all along, as in low precision, the last
step is, since it has the fullest cache; a small model gets its prompt alone, and then up to 16 steps. Earlier tokens
are read with the prompt in one call, as long as the error still shows then.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerglass.base.arrays import FLOAT32_FLOOR, PLAIN_FLOAT32
from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.generation.decoders import LastToken, WholeText
from layerglass.diagnosis.generation.outputs import Decoded, feeds_of, fitted
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.pipeline import diagnose
from layerglass.diagnosis.sweep.failures import crash_report
from layerglass.diagnosis.sweep.trials import Trial
from layerglass.locating.verdict import WORST_FIRST
from layerglass.report.result import Report
from layerglass.runtimes.decoding import LOGITS, TOKENS, Decoder
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import StepError

_JUMP = 3.0
"""Rounding alone seldom makes one token's error this many times that of all before it."""
_CLEAR_JUMP = 100.0
_WEIGHTS_TO_TRACE = 200_000_000
"""A traced call reads every weight several times, so this sets how many calls are traced with no reason to."""
_FEW_CALLS, _MOST_CALLS = 2, 16
_LONGEST_TRACE = 1100
"""Attention takes the square of the length, so a longer text is traced only if its outputs call for it."""


class Traced(NamedTuple):
    report: Report
    decoded: Decoded
    steps: list[int]
    """For each traced call, the step that it ends with."""


def weights_of(decoders: Sequence[Decoder]) -> int:
    return max(decoder.weights or 0 for decoder in decoders) or _WEIGHTS_TO_TRACE


def is_exact(decoded: Decoded) -> bool:
    """No fault can hide in so small an error."""
    return decoded.failure is None and decoded.worst_error <= FLOAT32_FLOOR


def jump_in(decoded: Decoded) -> tuple[int, float] | None:
    """The first step whose error stands out from all before it, and by what factor."""
    errors = decoded.errors
    before = max(statistics.median(decoded.prompt_errors), errors[0], PLAIN_FLOAT32)
    for step, error in enumerate(errors[1:], 1):
        if error > max(_JUMP * before, FLOAT32_FLOOR):
            return step, error / before
        before = max(before, error)
    return None


class StepTracer:
    def __init__(self, models: Sequence[Model], decoders: Sequence[Decoder], options: Options) -> None:
        self._models, self._decoders = models, decoders
        inputs = {spec.name for spec in models[0].input_specs()}
        mapping = {name: other for name, other in options.mapping.items() if name not in inputs and name != LOGITS}
        self._options = dataclasses.replace(options, mapping=mapping)
        self._affordable = min(max(_WEIGHTS_TO_TRACE // weights_of(decoders), 1), _MOST_CALLS)
        self._explained = FLOAT32_FLOOR

    def examine(self, main: Decoded, texts: Sequence[Decoded]) -> Traced:
        """The first diagnosis that finds a fault, or else the one with the worst verdict. `main` is among `texts`."""
        # Each call would repeat a fault that the prompt shows already, and each repeat costs a search.
        is_early = main.errors[0] > FLOAT32_FLOOR and not any(map(jump_in, texts))
        if is_early and self._affordable > _FEW_CALLS and (first := self._diagnose(main, 0)).report.culprits:
            return first
        done: list[Traced] = []
        for decoded, step in self._candidates(main, texts):
            if not any(one.decoded is decoded and step in (one.steps[1:] or one.steps) for one in done):
                done.append(traced := self._diagnose(decoded, step))
                if traced.report.verdict == "diverged":
                    return traced
                covered = [decoded.errors[at] for at in traced.steps] + decoded.prompt_errors
                self._explained = max(self._explained, *covered)
        if stops := next((decoded for decoded in texts if decoded.failure), None):
            return Traced(crashed(done[0].report, self._decoders[1], stops.failure, len(stops.steps)), stops, [])
        return min(done, key=lambda one: (WORST_FIRST.index(one.report.verdict), one.decoded is not main))

    def _candidates(self, main: Decoded, texts: Sequence[Decoded]) -> Iterator[tuple[Decoded, int]]:
        """A text's last step has the fullest cache, so most faults that hide in the rounding show there."""
        if all(decoded.worst_error <= FLOAT32_FLOOR for decoded in texts):
            yield main, min(len(main.steps) - 1, 1)
            return
        jumps = [(decoded, *jump) for decoded in texts if (jump := jump_in(decoded))]
        if jumps:
            decoded, step, _ = min(jumps, key=lambda x: (-min(x[2], _CLEAR_JUMP), len(x[0].prompt.tokens) + x[1]))
            yield decoded, step
        yield main, len(main.steps) - 1
        longest = max((x for x in texts if x.length <= _LONGEST_TRACE), key=lambda x: x.length, default=main)
        if longest.length >= 2 * main.length:
            yield longest, len(longest.steps) - 1
        worst = max(texts, key=lambda decoded: decoded.worst_error)
        if worst.worst_error > _JUMP * self._explained:
            yield worst, worst.errors.index(max(worst.errors))

    def _diagnose(self, decoded: Decoded, last: int) -> Traced:
        golden, suspect = self._decoders
        singles = 0 if isinstance(suspect, WholeText) else self._singles(decoded, last)
        feeds = feeds_of(decoded.calls(last, singles), decoded.prompt.context)
        if isinstance(suspect, WholeText) and not any(decoded.last_only):
            whole_text = suspect.inputs(feeds[TOKENS], decoded.prompt.context)
            return Traced(diagnose(self._models[0], self._models[1], whole_text, self._options), decoded, [last])
        sides = [
            LastToken(decoder) if other and not own else decoder
            for decoder, own, other in zip((golden, suspect), decoded.last_only, decoded.last_only[::-1], strict=True)
        ]
        steps = list(range(last - singles, last + 1))
        names = ["prompt", *(f"step {step}" for step in steps[1:])]
        report = diagnose(sides[0], sides[1], feeds, dataclasses.replace(self._options, call_names=names))
        # Against a golden with no cache the calls are joined, and only the outputs tell when a fault sets in.
        jump = jump_in(decoded)
        step_of: dict[int | None, int | None] = dict(enumerate([0, *steps[1:]]))
        step_of[None] = jump[0] if jump else None
        culprits = [dataclasses.replace(one, decoding_step=step_of[one.decoding_step]) for one in report.culprits]
        return Traced(dataclasses.replace(report, culprits=culprits), decoded, steps)

    def _singles(self, decoded: Decoded, last: int) -> int:
        """Earlier tokens are read with the prompt, in one call, as far as the step's error still shows then."""
        suspect, singles, error = self._decoders[1], self._affordable, decoded.errors[last]
        context = fitted(self._decoders, decoded.prompt)[1]
        stands_out = error > _JUMP * max(statistics.median(decoded.prompt_errors), PLAIN_FLOAT32)
        while singles < last and stands_out:
            with contextlib.suppress(StepError, LayerglassError):
                logits = suspect.run(feeds_of(decoded.calls(last, singles), context))[f"{LOGITS}.{singles}"]
                if (found := decoded.error_of(logits, last)) >= error / 2 or math.isinf(found):
                    break
            singles *= 2
        return min(singles, last)


def crashed(working: Report, suspect: Decoder, failure: StepError | None, step: int) -> Report:
    """`working` is a report on what the suspect does run, which supplies the graph."""
    report = crash_report(working, Trial("decoding", "", None, failure=failure), suspect, None)
    culprits = [dataclasses.replace(culprit, decoding_step=step) for culprit in report.culprits]
    headline = f"1 fault. The suspect does not run {f'at decoding step {step}' if step else 'with its cache'}."
    return dataclasses.replace(report, culprits=culprits, headline=headline, proof=None)
