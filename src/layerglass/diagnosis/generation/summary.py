"""The report's `generation`: the two texts, where they part and why, and the figures of each token."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.generation.outputs import Decoded, Tally, decode, fitted
from layerglass.diagnosis.generation.tracing import Traced, jump_in
from layerglass.report.generation import Generation, Parting, PromptFigures, Texts, TokenFigures
from layerglass.runtimes.decoding import Decoder
from layerglass.runtimes.inputs.texts import Speller


def summary_of(
    traced: Traced, texts: Sequence[Decoded], decoders: Sequence[Decoder], tokenizer: str | None
) -> Generation:
    shown = traced.decoded
    found = Tally.total([step for decoded in texts for step in decoded.steps]).choices
    calls = {step: call for call, step in enumerate(traced.steps)}
    return Generation(
        first_different_token=shown.first_difference,
        kl=found.kl,
        top1=1 - found.changed / (found.positions or 1),
        parting=_parting(traced),
        prompt=texts.index(shown),
        prompts=[_figures(decoded) for decoded in texts],
        tokens=[
            TokenFigures(
                kl=step.choices.kl,
                error=step.error,
                same=not step.changed,
                # The first call may have read the tokens of earlier steps with the prompt.
                call=calls.get(index, 0 if traced.steps and index < traced.steps[0] else None),
            )
            for index, step in enumerate(shown.steps)
        ],
        texts=_texts(shown, decoders, Speller(tokenizer)),
    )


def _figures(decoded: Decoded) -> PromptFigures:
    found = Tally.total(decoded.steps).choices
    top1 = 1 - found.changed / (found.positions or 1)
    return PromptFigures(first_different_token=decoded.first_difference, kl=found.kl, top1=top1)


def _parting(traced: Traced) -> Parting | None:
    decoded, culprits = traced.decoded, traced.report.culprits
    if (step := decoded.first_difference) is None:
        return None
    # Where the outputs show when the fault sets in, a token that differs before that is no sign of it.
    jump = jump_in(decoded)
    is_later = jump is not None and step < jump[0] and all(culprit.decoding_step for culprit in culprits)
    is_tie = not decoded.steps[step].lost
    if culprits and not is_later:
        reason = "fault"
    elif is_tie:
        reason = "near_tie"
    else:
        reason = "rounding" if is_later or traced.report.verdict in ("noise", "degraded") else "unknown"
    golden, suspect = decoded.chances[step]
    return Parting(reason=reason, near_tie=is_tie, golden_chance=golden, suspect_chance=suspect)


def _texts(decoded: Decoded, decoders: Sequence[Decoder], speller: Speller) -> Texts:
    prompt, own = decoded.prompt, decoded.choices
    if (step := decoded.first_difference) is not None:
        own, context = own[: step + 1], fitted(decoders, prompt)[1]
        with contextlib.suppress(LayerglassError):  # From here on, it is left to itself.
            own = decode(decoders[1], prompt.tokens, context, len(decoded.tokens), own).tokens
    read = prompt.context["input_ids"][0].tolist() if "input_ids" in prompt.context else prompt.tokens
    return Texts(
        prompt="".join(speller.pieces([], read)),
        golden=speller.pieces(prompt.tokens, decoded.tokens),
        suspect=speller.pieces(prompt.tokens, own),
        choices=[
            speller.pieces([*prompt.tokens, *decoded.tokens[:index]], [choice])[0]
            for index, choice in enumerate(decoded.choices)
        ],
    )
