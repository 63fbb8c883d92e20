"""A possible cause of harmful rounding, with the run that would show it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from layerglass.diagnosis.harm.injection import Changes


class Trial(NamedTuple):
    kind: str
    text: str
    repair: str
    """Begins the sentence that gives the outcome: "With this step in float32"."""
    repaired: Changes
    unrepaired: Changes | None = None
    """The one rounding that is blamed, on its own. If None, all of the suspect's rounding."""
    details: Mapping[str, Any] = {}
