"""Decodes on the outputs alone, with nothing traced, and measures how far the two sides are apart at each step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import comparable, norm, ratio, relative_error
from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.generation.prompts import Prompt
from layerglass.locating.output_measures import Choices, compare_choices
from layerglass.runtimes.decoding import TOKENS, Decoder, UnknownCacheError
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.store import TensorStore
from layerglass.runtimes.trace import StepError

_SAMPLE = 2048


class PromptError(LayerglassError):
    def __init__(self, decoder: Decoder, failure: StepError | None) -> None:
        super().__init__(f"{decoder.label}: it does not run on the prompt ({failure}); check the inputs")
        self.decoder, self.failure = decoder, failure


@dataclass(slots=True)
class Run:
    """One side's logits. Step 0 reads the prompt, and each later step the token that was chosen before it."""

    logits: TensorStore = field(default_factory=TensorStore)
    """By step, with a row for each token."""
    tokens: list[int] = field(default_factory=list)
    """The one that follows each step."""
    failure: StepError | None = None
    """Why the next step did not run."""


def feeds_of(calls: Sequence[Sequence[int]], context: Mapping[str, Any]) -> dict[str, Any]:
    return {TOKENS: [np.array([tokens], np.int64) for tokens in calls], **context}


def fitted(decoders: Sequence[Decoder], prompt: Prompt) -> list[dict[str, Any]]:
    """The prompt's context, as each decoder takes it."""
    found, _ = fit_inputs(decoders, feeds_of([prompt.tokens], prompt.context))
    return [{name: x for name, x in feeds.arguments.items() if name != TOKENS} for feeds in found]


def decode(
    decoder: Decoder,
    tokens: Sequence[int],
    context: Mapping[str, Any],
    steps: int,
    forced: Sequence[int] = (),
    progress: Callable[[], None] = lambda: None,
) -> Run:
    """After the `forced` tokens, the decoder goes on with its own first choices. Raises UnknownCacheError."""
    run, call = Run(), list(tokens)
    try:
        with decoder.start(context, len(tokens) + steps - 1) as feed:
            for step in range(steps):
                logits = widened(feed(np.array([call], np.int64))[0])
                run.logits.put(step, logits)
                call = [forced[step] if step < len(forced) else int(logits[-1].argmax())]
                run.tokens += call
                progress()
    except UnknownCacheError:
        raise
    except StepError as error:
        run.failure = error
    if not run.tokens:
        raise PromptError(decoder, run.failure) from run.failure
    return run


def in_one_call(
    decoder: Decoder, tokens: Sequence[int], context: Mapping[str, Any], forced: Sequence[int]
) -> Run | None:
    """The logits that decoding should give. None if the decoder gives only its last token's."""
    logits = decode(decoder, [*tokens, *forced[:-1]], context, 1).logits.get(0)
    if len(logits) == 1:
        return None
    run = Run(tokens=list(forced))
    for step, rows in enumerate(np.split(logits, range(len(tokens), len(logits)))):
        run.logits.put(step, rows)
    return run


@dataclass(slots=True)
class Tally:
    """The figures of many positions, whose logits would be too large to keep."""

    kl: float = 0.0
    positions: int = 0
    changed: int = 0
    lost: int = 0
    squares: float = 0.0
    squared_errors: float = 0.0

    @classmethod
    def of(cls, golden: Array, suspect: Array) -> Tally:
        found, (own, theirs) = compare_choices(golden, suspect, False), comparable(golden, suspect)
        return cls(found.kl * found.positions, *found[1:], norm(own) ** 2, norm(own - theirs) ** 2)

    @classmethod
    def total(cls, tallies: Sequence[Tally]) -> Tally:
        return cls(*(sum(getattr(one, name) for one in tallies) for name in cls.__slots__))

    @property
    def error(self) -> float:
        return ratio(math.sqrt(self.squared_errors), math.sqrt(self.squares))

    @property
    def choices(self) -> Choices:
        return Choices(self.kl / (self.positions or 1), self.positions, self.changed, self.lost)


class Decoded:
    """Two runs of one prompt, on the same tokens."""

    def __init__(self, prompt: Prompt, golden: Run, suspect: Run) -> None:
        self.prompt, self.failure = prompt, suspect.failure
        self.tokens = golden.tokens[: len(suspect.tokens)]
        self.steps: list[Tally] = []
        self.choices: list[int] = []
        """The suspect's first choice at each step."""
        self.chances: list[tuple[float, float]] = []
        """How likely the golden finds its own choice, and the suspect's."""
        self._samples: list[Array] = []
        first = golden.logits.get(0), suspect.logits.get(0)
        self.last_only = tuple(len(rows) < len(prompt.tokens) for rows in first)
        rows, self._width = min(map(len, first)), min(x.shape[1] for x in first)  # A vocabulary may be padded.
        own, theirs = (x[-rows:, : self._width] for x in first)
        self.of_prompt = Tally.of(own, theirs)
        self.prompt_errors = [relative_error(*pair) for pair in zip(own, theirs, strict=True)]
        for step in range(len(self.tokens)):
            own, theirs = (side.logits.get(step)[-1:, : self._width] for side in (golden, suspect))
            self.steps.append(Tally.of(own, theirs))
            self.choices.append(int(theirs.argmax()))
            chances = np.exp(own[0] - own.max())
            self.chances.append((float(1 / chances.sum()), float(chances[self.choices[-1]] / chances.sum())))
            self._samples.append(self._sample(own[0]))

    @property
    def errors(self) -> list[float]:
        return [step.error for step in self.steps]

    @property
    def worst_error(self) -> float:
        return max(*self.errors, *self.prompt_errors)

    @property
    def first_difference(self) -> int | None:
        return next((index for index, step in enumerate(self.steps) if step.changed), None)

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + len(self.tokens)

    def calls(self, last: int, singles: int) -> list[list[int]]:
        """The tokens up to step `last`. Only the final `singles` steps stay calls of their own."""
        first = last - singles
        return [[*self.prompt.tokens, *self.tokens[:first]], *([token] for token in self.tokens[first:last])]

    def error_of(self, logits: Array, step: int) -> float:
        """That of the suspect's logits for this step, from another run."""
        return relative_error(self._samples[step], self._sample(widened(logits)[0, -1]))

    def _sample(self, row: Array) -> Array:
        return row[: self._width : self._width // _SAMPLE + 1].copy()
