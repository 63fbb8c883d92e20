"""A language model that is fed tokens a few at a time, and keeps a cache of those before."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from layerglass.base.arrays import Array
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.trace import StepError

TOKENS = "tokens"
LOGITS = "logits"

Feed = Callable[[Array], Array]
"""One call of a model. It takes the next tokens, as int64 [1, n], and raises StepError.

It returns their logits, as [1, n, vocabulary], or only the last token's, as [1, 1, vocabulary].
"""


class UnknownCacheError(StepError):
    """The model seems to keep a cache, but it is not known how to feed it. That is no fault of the model."""


class Decoder(Model):
    """A run of this model is several calls on one cache, which starts empty.

    `feeds["tokens"]` is a list with the tokens of each call. The first call may have many, and each later one has one.
    Any other feed is *context*, such as an encoder's input. In the trace, call 2 has the input "tokens.2" and the
    output "logits.2", and `Trace.calls` has its first step. What a call reads from the cache is a value that an
    earlier call made. A decoder may have the other abilities too, such as `Quantized`.
    """

    max_length: int | None = None
    """The most tokens that it can take in all, if that is known."""
    first_tokens: tuple[int, ...] | None = None
    """Only for a model with an encoder: what its decoder starts from. The user's prompt is then context."""
    weights: int | None = None
    """About how many it has, if that is known. Of a larger model, fewer calls are traced."""
    has_own_steps = False
    """Its later calls run a branch or a file that a single pass does not, so they are always traced."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.label)
        self.folder, self.notes, self.operator_domain = model.folder, model.notes, model.operator_domain

    @abc.abstractmethod
    def start(self, context: Mapping[str, Any], length: int) -> AbstractContextManager[Feed]:
        """An empty cache with room for `length` tokens, and the model as deployed. Raises StepError.

        Only one is open at a time. It is opened several times, so keep what is slow to load.
        """

    def input_specs(self) -> list[InputSpec]:
        """A model that takes context adds that."""
        return [InputSpec(TOKENS)]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        calls, context = split_feeds(feeds)
        with self.start(context, sum(tokens.shape[1] for tokens in calls)) as feed:
            return {f"{LOGITS}.{call}": feed(tokens) for call, tokens in enumerate(calls)}


def split_feeds(feeds: Mapping[str, Any]) -> tuple[list[Array], dict[str, Any]]:
    """The tokens of each call, and the context."""
    return list(feeds[TOKENS]), {name: thing for name, thing in feeds.items() if name != TOKENS}
