"""The part of a report's text on what two language models wrote."""

from __future__ import annotations

from collections.abc import Iterator

from layerglass.base.printing import counted, printable
from layerglass.report.figures import figure_text
from layerglass.report.generation import Generation, PromptFigures
from layerglass.report.wording import Line, wrapped

_PROMPT_SHOWN = 160
_TOKENS_BEFORE, _TOKENS_AFTER = 48, 32
_WORST_PROMPTS = 3
_REASONS = {
    "fault": "The fault below affects that token.",
    "near_tie": "Both are likely tokens, so rounding can change the choice.",
    "rounding": "Lower precision changes a clear choice.",
    "unknown": "The golden's choice is clear.",
}


def generation_lines(generation: Generation, width: int) -> Iterator[Line]:
    def label(text: str) -> Line:
        return [(f"{text:9}", "dim")]

    step, texts, count = generation.first_different_token, generation.texts, len(generation.tokens)
    if texts:
        prompt = texts.prompt if len(texts.prompt) <= _PROMPT_SHOWN else f"...{texts.prompt[-_PROMPT_SHOWN:]}"
        yield from wrapped(printable(prompt), width, label=label("Prompt"))
        sides = {"Both": texts.golden} if step is None else {"Golden": texts.golden, "Suspect": texts.suspect}
        for name, pieces in sides.items():
            yield from wrapped(_excerpt(pieces, step), width, label=label(name))
        yield []
    which = f"On prompt {generation.prompt + 1}, the" if generation.prompts[1:] else "The"
    if step is None or (parting := generation.parting) is None:
        yield from wrapped(f"{which} texts are the same for {counted(count, 'token')}.", width)
    else:
        own, theirs = (f' "{printable(x[step])}"' for x in (texts.golden, texts.choices)) if texts else ("", "")
        chances = (
            f"In the golden, its own choice{own} has a probability of {parting.golden_chance:.1%}, "
            f"and the suspect's choice{theirs} has {parting.suspect_chance:.1%}."
        )
        reason = _REASONS.get(parting.reason, "")
        if parting.reason == "fault" and parting.near_tie:
            reason = "Both are likely tokens, but the fault below also affects the choice."
        yield from wrapped(f"{which} texts differ after {counted(step, 'token')}. {chances} {reason}", width)
    over = f"all {len(generation.prompts):,} prompts" if generation.prompts[1:] else counted(count, "token")
    yield from wrapped(f"For {over}, when both read the golden's text: {_figures(generation)}.", width)
    if generation.prompts[1:]:
        yield from wrapped(_prompts(generation.prompts), width)
    yield []


def _excerpt(pieces: list[str], step: int | None) -> str:
    """The first token that differs is in brackets."""
    at = step or 0
    start, end = max(at - _TOKENS_BEFORE, 0), at + _TOKENS_AFTER + _TOKENS_BEFORE * (step is None)
    marked = [f"[[{piece}]]" if index == step else piece for index, piece in enumerate(pieces)]
    return printable(f"{'...' * (start > 0)}{''.join(marked[start:end])}{'...' * (end < len(pieces))}").strip() or '""'


def _figures(figures: PromptFigures) -> str:
    return f"KL divergence {figure_text('kl', figures.kl)}, same first choice {figure_text('top1', figures.top1)}"


def _prompts(prompts: list[PromptFigures]) -> str:
    differ = sum(one.first_different_token is not None for one in prompts)
    worst = sorted(enumerate(prompts, 1), key=lambda entry: -entry[1].kl)[:_WORST_PROMPTS]
    listed = ", ".join(f"prompt {number} ({figure_text('kl', one.kl)})" for number, one in worst)
    return f"The texts differ on {differ:,} of them." + f" The largest divergence is on {listed}." * bool(differ)
