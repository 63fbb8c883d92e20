"""Takes a replay's findings to culprits, with their causes and, if asked, their reproducers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from layerglass.locating.anchors import Replay
from layerglass.locating.replay.blame import Finding
from layerglass.locating.replay.evidence import Evidence
from layerglass.report.result import Culprit

if TYPE_CHECKING:
    from layerglass.causes import Hypothesis


@dataclass(frozen=True, slots=True)
class Explainer:
    hypotheses: Sequence[Hypothesis] = ()
    """The user's own."""
    reproduce: Callable[[Replay, Finding, Culprit], str | None] | None = None

    def culprits(
        self, replay: Replay, evidence: Evidence, reword: Callable[[Culprit], Culprit] = lambda culprit: culprit
    ) -> list[Culprit]:
        if not evidence.groups:
            return []
        from layerglass.causes.trials import find_causes

        found, evidence.groups = find_causes(replay, evidence.groups, evidence.culprits(), self.hypotheses)
        culprits = list(map(reword, found))
        if self.reproduce is None:
            return culprits
        return [
            dataclasses.replace(culprit, repro=self.reproduce(replay, group[0], culprit))
            for group, culprit in zip(evidence.groups, culprits, strict=True)
        ]
