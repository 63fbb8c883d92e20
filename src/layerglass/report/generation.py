"""What two language models wrote, and how far apart they are at each token."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Parting:
    reason: str
    """One of fault, near_tie, rounding and unknown."""
    near_tie: bool
    golden_chance: float
    suspect_chance: float
    """The probabilities that the golden gives to its own token and to the suspect's."""


@dataclass(frozen=True, kw_only=True)
class TokenFigures:
    kl: float
    error: float
    same: bool
    call: int | None = None
    """The traced call that computes it, if there is one."""


@dataclass(frozen=True, kw_only=True)
class PromptFigures:
    first_different_token: int | None
    kl: float
    top1: float


@dataclass(frozen=True, kw_only=True)
class Texts:
    """Each list has a piece of text for each new token."""

    prompt: str
    golden: list[str]
    suspect: list[str]
    """What the suspect writes when it is left to itself."""
    choices: list[str]
    """What it chooses at each step when it is fed the golden's tokens."""


@dataclass(frozen=True, kw_only=True)
class Generation(PromptFigures):
    """`kl` and `top1` are over all prompts. The rest is about the one with the index `prompt`."""

    parting: Parting | None
    prompt: int
    prompts: list[PromptFigures]
    tokens: list[TokenFigures]
    texts: Texts | None
