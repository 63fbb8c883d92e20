"""Labels a picture's parts with their support."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from layerglass.drawing import Box, Edge, Part, PictureParser
from layerglass.op_support.answers import Verdict
from layerglass.op_support.target_result import TargetResult

# Blue, yellow and red can be told apart with every common kind of colour blindness.
_COLOURS = {Verdict.SUPPORTED: "#dcebf8", Verdict.UNKNOWN: "#fbe9a7", Verdict.UNSUPPORTED: "#f6a89e"}


class SupportParser(PictureParser):
    """A part has the colour of its worst operator on any target."""

    def __init__(self, results: Sequence[TargetResult]) -> None:
        self._results = results
        # Drawing copies the nodes of a model with bodies, but each copy shares its attributes with the original.
        self._sites = {id(site.node.attributes): site for site in results[0].answers}

    def parse(self, part: Part) -> tuple[Box | None, Sequence[Edge]]:
        box, edges = super().parse(part)
        sites = [site for node in part.nodes if (site := self._sites.get(id(node.attributes)))]
        if box is None or part.kind == "frame":
            return box, edges
        box.color = "#ffffff"
        lines, reasons, worst = [], [], Verdict.SUPPORTED
        for result in self._results if sites else ():
            answers = Counter(result.answers[site] for site in sites)
            where = f" on {result.name}" * (len(self._results) > 1)
            for verdict in (Verdict.UNSUPPORTED, Verdict.UNKNOWN):
                if count := sum(times for answer, times in answers.items() if answer.verdict == verdict):
                    lines.append(f"{count:,} " * (len(sites) > 1) + verdict.word + where)
                    worst = min(worst, verdict)
            reasons += [reason.text for answer in answers for reason in answer.reasons]
        if sites:
            box.color, box.legend = _COLOURS[worst], worst.word
            box.details, box.minor = [*box.details, *lines], box.minor and not lines
            box.tooltip = "\n".join([box.tooltip, *dict.fromkeys(reasons)])
        return box, edges
