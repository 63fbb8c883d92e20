"""Settings that a model's file stores apart from its steps, as GGUF's metadata does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from layerglass.runtimes.model import Model


class Correction(NamedTuple):
    keys: Mapping[str, Any]
    """The right value of each key. Empty for a fact about the file that needs no trial."""
    text: str
    """What the file has and what it should have, for the report."""


@runtime_checkable
class Correctable(Protocol):
    """Lets `diff` name the key behind a cause. It names one only if the model with that key gets the step right."""

    def corrections(self, cause: str, details: Mapping[str, Any]) -> Iterator[Correction]:
        """What may be behind a cause of this kind, the likeliest first."""

    def corrected(self, keys: Mapping[str, Any]) -> Model:
        """The same model with these values. The file stays as it is. Raises LayerglassError."""
