"""`--generate`: both models decode each prompt, fed the golden's tokens, and the steps that need it are diagnosed."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.printing import counted
from layerglass.diagnosis.generation.decoders import WholeText, own_decoder
from layerglass.diagnosis.generation.outputs import Decoded, Tally, decode, fitted
from layerglass.diagnosis.generation.prompts import Prompt, prompts_in
from layerglass.diagnosis.generation.summary import summary_of
from layerglass.diagnosis.generation.tracing import StepTracer
from layerglass.diagnosis.options import Options
from layerglass.locating.fitness import Fitness, assess_logits
from layerglass.locating.limits import Limits
from layerglass.report.generation import Generation
from layerglass.report.result import Report
from layerglass.runtimes.decoding import LOGITS, Decoder, UnknownCacheError
from layerglass.runtimes.model import Model

DECODED = "decoded logits"


class Generating:
    def __init__(self, models: Sequence[Model], sets: Mapping[str, Any], count: int, tokenizer: str | None) -> None:
        self._models, self._count = models, int(count)
        self._tokenizer = tokenizer or models[0].folder or models[1].folder
        self._notes: list[str] = []
        self._decoders = decoders = [own_decoder(model) or WholeText(model) for model in models]
        self._prompts = [x for inputs in sets.values() for x in prompts_in(inputs, models, decoders, self._notes)]
        self.inputs: dict[str, Any] = {}
        """The prompt that the report is about, as one pass takes it."""

    def report(self, options: Options) -> Report:
        models, decoders, notes, done = self._models, self._decoders, self._notes, itertools.count(1)

        def progress() -> None:
            options.progress("Decoding", next(done), 2 * self._count * len(self._prompts))

        texts = [decode_both(models, decoders, x, self._count, notes, progress=progress) for x in self._prompts]
        main = max(texts, key=lambda one: (one.first_difference is not None, Tally.total(one.steps).choices.kl))
        judged = dataclasses.replace(options, judge_outputs=functools.partial(fitness_of, texts))
        traced = StepTracer(models, decoders, judged).examine(main, texts)
        prompt, tokens = traced.decoded.prompt, np.array([traced.decoded.prompt.tokens], np.int64)
        if isinstance(suspect := decoders[1], WholeText):
            notes.append("The suspect ran the whole text again for each token, with no cache.")
            self.inputs = suspect.inputs([tokens], prompt.context)
        else:
            self.inputs = {
                "input_ids" if suspect.first_tokens is None else "decoder_input_ids": tokens,
                **prompt.context,
            }
        generation = summary_of(traced, texts, decoders, self._tokenizer)
        notes = list(dict.fromkeys(notes + traced.report.notes))
        return dataclasses.replace(traced.report, generation=generation, notes=notes)


def untraced(generation: Generation | None) -> Generation | None:
    """For a report whose graph shows other calls than those that made these tokens."""
    if generation is None:
        return None
    return dataclasses.replace(generation, tokens=[dataclasses.replace(x, call=None) for x in generation.tokens])


def decode_both(
    models: Sequence[Model],
    decoders: list[Decoder],
    prompt: Prompt,
    count: int,
    notes: list[str],
    forced: Sequence[int] = (),
    progress: Callable[[], None] = lambda: None,
    needs_cache: bool = False,
) -> Decoded:
    """A decoder whose cache cannot be fed is replaced in `decoders`. With `needs_cache`, the suspect's is not."""
    runs = []
    for side, role in enumerate(("golden", "suspect")):
        count = _within_limits(decoders, prompt, count, notes)
        while True:
            context = fitted(decoders, prompt)[side]
            try:
                runs.append(decode(decoders[side], prompt.tokens, context, count, forced, progress))
                break
            except UnknownCacheError as error:
                if side and needs_cache:
                    raise
                notes.append(f"The {role}'s cache was not used, and so not checked: {one_line(error)}.")
                decoders[side] = WholeText(models[side])
        if not side and runs[0].failure:
            notes.append(f"The golden stops after {counted(len(runs[0].tokens), 'token')}: {runs[0].failure}.")
        forced, count = runs[0].tokens, len(runs[0].tokens)
    return Decoded(prompt, *runs)


def fitness_of(texts: Sequence[Decoded], limits: Limits) -> Fitness:
    """The prompts' own logits count too, so that decoding never passes what one pass would not."""
    tallies = {
        LOGITS: Tally.total([decoded.of_prompt for decoded in texts]),
        DECODED: Tally.total([step for decoded in texts for step in decoded.steps]),
    }
    if any(any(decoded.last_only) for decoded in texts) or all(len(one.prompt.tokens) == 1 for one in texts):
        del tallies[LOGITS]  # It is the first of the decoded ones.
    figures = {name: (tally.error, tally.choices) for name, tally in tallies.items()}
    return assess_logits(figures, Tally.total(list(tallies.values())).error, limits)


def _within_limits(decoders: Sequence[Decoder], prompt: Prompt, count: int, notes: list[str]) -> int:
    for decoder in decoders:
        if decoder.max_length is not None and (room := decoder.max_length - len(prompt.tokens) + 1) < count:
            most = f"{decoder.label} takes at most {counted(decoder.max_length, 'token')}"
            if room < 1:
                raise LayerglassError(f"{most}, and a prompt has {len(prompt.tokens):,}; shorten it")
            notes.append(f"{most}, so fewer were decoded.")
            count = room
    return count
