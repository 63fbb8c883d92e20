"""What the viewer needs to show the golden beside the suspect. A saved report holds it under "exhibit"."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from layerglass.graph import Graph
from layerglass.graph.stored import from_stored, to_stored

Weights = dict[int, Callable[[], Any]]
"""What reads each stored value of a graph."""


@dataclass(frozen=True, slots=True)
class SideBySide:
    golden: Graph
    golden_of: dict[int, int]
    """For the suspect's steps, the golden's that does the same work, or ends the stretch that does."""
    suspect_of: dict[int, int]
    previews: dict[int, dict[str, Any]]
    """For culprits, their result beside what the golden makes of the same inputs."""
    weights: tuple[Weights, Weights] = field(default_factory=lambda: ({}, {}))
    """The suspect's and the golden's. They hold on to the models, so they are only for `--view`, and never saved."""

    def to_stored(self) -> dict[str, Any]:
        tables: dict[str, Any] = {"golden_of": self.golden_of, "suspect_of": self.suspect_of, "looks": self.previews}
        return {"golden": to_stored(self.golden), **{name: list(table.items()) for name, table in tables.items()}}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> SideBySide:
        pairs = ({int(own): int(theirs) for own, theirs in stored[name]} for name in ("golden_of", "suspect_of"))
        return cls(from_stored(stored["golden"]), next(pairs), next(pairs), dict(stored["looks"]))
