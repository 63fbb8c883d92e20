"""One pass never reads a cache back, so a plain `diff` also decodes a few steps. A sweep goes on to fill the cache.

A plain `diff` decodes 8 steps, unless the inputs hold a filled cache. A suspect with over a billion weights decodes 2,
which are compared with its own single pass. Only if those differ by more than the two models do does the golden decode
too.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.printing import counted
from layerglass.base.redaction import redacted_message
from layerglass.diagnosis.generation.decoders import WholeText, own_decoder
from layerglass.diagnosis.generation.generate import decode_both, fitness_of
from layerglass.diagnosis.generation.outputs import Decoded, PromptError, Tally, decode, fitted, in_one_call
from layerglass.diagnosis.generation.prompts import Prompt, has_filled_cache, prompts_in
from layerglass.diagnosis.generation.tracing import StepTracer, Traced, crashed, is_exact, jump_in, weights_of
from layerglass.diagnosis.options import Options
from layerglass.locating.fitness import Fitness
from layerglass.locating.limits import Limits
from layerglass.locating.verdict import is_worse
from layerglass.report.result import Report
from layerglass.runtimes.decoding import Decoder, UnknownCacheError
from layerglass.runtimes.inputs.fitting import given_inputs
from layerglass.runtimes.model import Model
from layerglass.runtimes.store import VERY_LARGE_MODEL

FEW_STEPS = 8
_SMALL = 20_000_000
"""In weights. A call of such a model costs next to nothing."""
_PROMPT_OF_LARGE, _STEPS_OF_LARGE = 16, 2
_STEPS_OF_SWEEP = {_SMALL: 264, VERY_LARGE_MODEL: 72}
_WORSE_THAN_PROMPT = 5
"""A few tokens say little about a KL divergence, unless it is this many times that of the prompt."""


def with_cache_checked(
    report: Report, models: Sequence[Model], suspect: Decoder, inputs: Any, options: Options, fills: bool
) -> Report:
    """`report` is on one pass, and found no fault."""
    if has_filled_cache(given_inputs(models, inputs, [])) and not (fills or suspect.has_own_steps):
        return report  # That pass was a decoding step.
    try:
        return _Check(report, models, suspect, options).run(inputs, fills)
    except (UnknownCacheError, LayerglassError) as error:
        if isinstance(error, PromptError) and error.decoder is suspect:
            return crashed(report, suspect, error.failure, 0)
        return _unchecked(report, "decoding with the cache", error)


class _Check:
    def __init__(self, report: Report, models: Sequence[Model], suspect: Decoder, options: Options) -> None:
        self._report, self._models = report, models
        self._decoders = [own_decoder(models[0]) or WholeText(models[0]), suspect]
        outputs = {output.golden for output in report.outputs}
        mapping = {name: other for name, other in options.mapping.items() if name not in outputs}
        self._options = dataclasses.replace(options, mapping=mapping, checks_names=False)
        self._weights = weights_of(self._decoders)
        self._room = min(decoder.max_length or 1 << 30 for decoder in self._decoders)

    def run(self, inputs: Any, fills: bool) -> Report:
        self._options.progress("Decoding with the cache", 0, 0)
        given = given_inputs(self._models, inputs, [])
        given = {name: thing for name, thing in given.items() if not has_filled_cache({name: thing})}
        prompt = max(prompts_in(given, self._models, self._decoders, []), key=lambda one: len(one.tokens))
        prompt = dataclasses.replace(prompt, tokens=prompt.tokens[: max(self._room - FEW_STEPS, 1)])
        if self._weights > VERY_LARGE_MODEL and not fills and self._agrees_with_itself(prompt):
            note = f"The suspect's {_STEPS_OF_LARGE} steps of decoding agree with its own single pass"
            return self._noted(f"{note}. Use --generate to look inside them.")
        texts = [self._decoded(prompt, FEW_STEPS + 1)]
        texts += self._filled(prompt) if fills and not jump_in(texts[0]) else ()
        traced = None
        if self._decoders[1].has_own_steps or not all(map(is_exact, texts)):
            judged = dataclasses.replace(self._options, judge_outputs=functools.partial(_fitness, texts[0]))
            try:
                traced = StepTracer(self._models, self._decoders, judged).examine(texts[0], texts)
            except LayerglassError as error:
                report = _unchecked(self._report, "the inside of the decoding steps", error)
                if not any(one.failure or jump_in(one) for one in texts):
                    return report
                headline = "The outputs move apart while decoding, and those steps could not be traced."
                return dataclasses.replace(report, verdict="inconclusive", headline=headline)
        if traced and is_worse(traced.report.verdict, self._report.verdict):
            report = _failed(traced, self._report)
        else:
            report = self._passed(texts, traced)
        return _with_trials(report, self._report, texts, traced) if fills else report

    def _decoded(self, prompt: Prompt, steps: int, forced: Sequence[int] = ()) -> Decoded:
        return decode_both(self._models, self._decoders, prompt, steps, [], forced, needs_cache=True)

    def _agrees_with_itself(self, prompt: Prompt) -> bool:
        """The single pass was just checked, and the suspect is mostly far quicker than the golden."""
        suspect, context = self._decoders[1], fitted(self._decoders, prompt)[1]
        prompt = dataclasses.replace(prompt, tokens=prompt.tokens[:_PROMPT_OF_LARGE])
        stepwise = decode(suspect, prompt.tokens, context, _STEPS_OF_LARGE + 1)
        whole = None if stepwise.failure else in_one_call(suspect, prompt.tokens, context, stepwise.tokens)
        if whole is None or suspect.has_own_steps:
            return False
        decoded = Decoded(prompt, whole, stepwise)
        return is_exact(decoded) or max(decoded.errors) <= (self._report.output_error or 0)

    def _filled(self, prompt: Prompt) -> Iterator[Decoded]:
        """One long run, and then a few steps across each larger power of two, where windows and pages mostly end."""
        trials = self._report.sweep["trials"] if self._report.sweep else []
        sizes = [x["size"] for x in trials if x["varied"].startswith("length") and x["error"] is not None]
        steps = next((steps for most, steps in _STEPS_OF_SWEEP.items() if self._weights <= most), FEW_STEPS)
        longest, generator = min(self._room, max(sizes, default=len(prompt.tokens) + steps)), np.random.default_rng(0)
        # A model left to itself may repeat one token, and then it hardly matters which of them it attends to.
        known = sorted({*prompt.tokens, *range(3, 35)} if len(set(prompt.tokens)) < 4 else set(prompt.tokens))
        drawn = [*prompt.tokens, *generator.choice(known, longest).tolist()]
        start = min(len(prompt.tokens), FEW_STEPS)
        spans = [(start, min(start + steps, longest))]
        ends = sorted({min(2**power + FEW_STEPS // 2, longest) for power in range(4, longest.bit_length() + 1)})
        spans += [(end - FEW_STEPS, end) for end in ends if end > max(spans[0][1], FEW_STEPS)]
        for index, (start, end) in enumerate(span for span in spans if span[0] < span[1]):
            self._options.progress("Filling the cache", index, len(spans))
            decoded = self._decoded(
                Prompt(tuple(drawn[:start]), prompt.context), end - start + 1, drawn[start : end + 1]
            )
            yield decoded
            if decoded.failure:
                return

    def _passed(self, texts: Sequence[Decoded], traced: Traced | None) -> Report:
        steps, longest = sum(len(one.steps) - 1 for one in texts), max(one.length for one in texts) - 1
        report = self._noted(
            f"No fault shows in {counted(steps, 'step')} of decoding with the cache, up to {counted(longest, 'token')}."
        )
        if traced is None or not self._decoders[1].has_own_steps:
            return report
        # What one pass leaves out has now run.
        missing = [part for part in report.not_compared if "no partner" in part] + traced.report.not_compared
        return dataclasses.replace(report, coverage=traced.report.coverage, not_compared=missing)

    def _noted(self, note: str) -> Report:
        return dataclasses.replace(self._report, notes=[*self._report.notes, note])


def _unchecked(report: Report, what: str, error: Exception) -> Report:
    reason = redacted_message(one_line(error).partition("; ")[0])
    return dataclasses.replace(report, not_compared=[*report.not_compared, f"{what} ({reason})"])


def _fitness(decoded: Decoded, limits: Limits) -> Fitness:
    is_worse = Tally.total(decoded.steps).choices.kl > _WORSE_THAN_PROMPT * decoded.of_prompt.choices.kl
    fitness = fitness_of([decoded], dataclasses.replace(limits, min_cosine=None))
    return fitness if is_worse and len(decoded.prompt_errors) > 1 else Fitness(fitness.outputs)


def _failed(traced: Traced, one_pass: Report) -> Report:
    report = traced.report
    headline = f"While decoding: {report.headline[0].lower()}{report.headline[1:]}"
    note = "One pass over the input shows no fault. Add --generate 32 to see what the two models write."
    return dataclasses.replace(
        report, headline=headline, notes=list(dict.fromkeys([*one_pass.notes, *report.notes, note]))
    )


def _with_trials(report: Report, one_pass: Report, texts: Sequence[Decoded], traced: Traced | None) -> Report:
    if not one_pass.sweep:
        return report
    sweep = {**one_pass.sweep, "trials": list(one_pass.sweep["trials"])}
    wrong = traced if traced and traced.report.verdict == "diverged" else None
    for decoded in texts:
        is_named = wrong is not None and wrong.decoded is decoded
        size = (
            len(decoded.prompt.tokens) + wrong.steps[-1] if wrong and is_named and wrong.steps else decoded.length - 1
        )
        outcome = "fails" if decoded.failure else "differs" if is_named or (wrong and jump_in(decoded)) else "agrees"
        entry = {"varied": "decoding", "input": f"decoding to {size} tokens", "size": size, "outcome": outcome}
        figures = {"error": max(decoded.errors), "verdict": "diverged" if is_named else None}
        sweep["trials"].append(entry | figures | {"reason": decoded.failure and one_line(decoded.failure)})
        if is_named:
            sweep |= {"diagnosed": entry["input"], "shapes": {"tokens": [1, size]}}
    return dataclasses.replace(report, sweep=sweep)
