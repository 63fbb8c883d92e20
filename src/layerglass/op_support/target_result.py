"""All that is known of one model on one target, with the problems grouped by cause."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from layerglass.graph import ABSENT
from layerglass.op_support.answers import Answer, Reason, Verdict
from layerglass.op_support.cases import Site
from layerglass.op_support.judging import judge
from layerglass.op_support.pieces import count_pieces
from layerglass.op_support.remedies import find_remedies
from layerglass.op_support.survey import Survey
from layerglass.op_support.targets.base import Target

_EXAMPLES = 3


@dataclass(frozen=True)
class TargetResult:
    name: str
    answers: dict[Site, Answer]
    deep: dict[Site, Verdict]
    """For each operator, the worst verdict on it and on its bodies."""
    facts: dict[str, Any]
    """The target's entry in the JSON."""


def assess(survey: Survey, target: Target) -> TargetResult:
    answers = judge(survey, target, target.attempt(survey))
    alike: dict[Answer, list[Site]] = {}
    for site, answer in answers.items():
        alike.setdefault(answer, []).append(site)
    verdicts = {answer: answer.verdict for answer in alike}
    bodies: dict[int, Verdict] = {}
    deep = {s: _with_bodies(s, answers, bodies) if s.bodies else verdicts[answers[s]] for s in survey.sites}
    counts = dict.fromkeys((verdict.word for verdict in reversed(Verdict)), 0)
    for answer, sites in alike.items():
        counts[verdicts[answer].word] += len(sites)
    remedies, notes = find_remedies(survey, target, answers)
    broken = (rule for case in survey.other_constants for rule, plainly in target.rules.unmet(case) if plainly)
    notes += [f"A constant, which has no row, breaks a rule: {rule}." for rule in dict.fromkeys(broken)]
    main = {site.index: deep[site] for site in survey.main}
    optimistic = count_pieces(survey.graph, {index: verdict != Verdict.UNSUPPORTED for index, verdict in main.items()})
    pessimistic = optimistic
    if Verdict.UNKNOWN in main.values():
        pessimistic = count_pieces(
            survey.graph, {index: verdict == Verdict.SUPPORTED for index, verdict in main.items()}
        )
    facts = {
        "name": target.name,
        "evidence": target.evidence,
        "notes": target.notes + notes,
        "counts": counts,
        "pieces": {"if_unknown_runs": optimistic._asdict(), "if_unknown_fails": pessimistic._asdict()},
        **_grouped(alike, {site: position for position, site in enumerate(answers)}),
        "remedies": [remedy._asdict() for remedy in remedies],
    }
    return TargetResult(target.name, answers, deep, facts)


def _with_bodies(site: Site, answers: dict[Site, Answer], known: dict[int, Verdict]) -> Verdict:
    """`known` remembers bodies, since many operators share one. The answer for an ONNX call covers its function."""
    bodies = [] if site.cases[0].calls else site.bodies
    for body in bodies:
        if id(body) not in known:
            known[id(body)] = min((_with_bodies(inner, answers, known) for inner in body), default=Verdict.SUPPORTED)
    return min([answers[site].verdict, *(known[id(body)] for body in bodies)])


def _grouped(alike: dict[Answer, list[Site]], order: dict[Site, int]) -> dict[str, list[dict[str, Any]]]:
    """An operator is in one group of problems at most, so their counts add up."""
    problems: dict[tuple[Reason, ...], list[Site]] = {}
    caveats: dict[tuple[Reason, ...], list[Site]] = {}
    for answer, sites in alike.items():
        if cause := tuple(reason for reason in answer.reasons if reason.verdict != Verdict.SUPPORTED):
            problems.setdefault(cause, []).extend(sites)
        else:
            for reason in answer.reasons:
                caveats.setdefault((reason,), []).extend(sites)
    return {
        key: [
            _group(cause, sorted(sites, key=order.__getitem__))
            for cause, sites in sorted(groups.items(), key=lambda item: (Answer(item[0]).verdict, -len(item[1])))
        ]
        for key, groups in (("problems", problems), ("caveats", caveats))
    }


def _group(cause: tuple[Reason, ...], sites: list[Site]) -> dict[str, Any]:
    return {
        "status": Answer(cause).verdict.word,
        "kinds": list(dict.fromkeys(reason.kind for reason in cause)),
        "reasons": [reason.text for reason in cause],
        "count": len(sites),
        "ops": dict(Counter(site.node.op for site in sites).most_common()),
        "examples": [_label(site) for site in sites[:_EXAMPLES]],
    }


def _label(site: Site) -> str:
    """A node without a name goes by what it makes."""
    made = (site.graph.values[value].name for value in site.node.outputs if value != ABSENT)
    name = site.node.name or f"the {site.node.op} that makes {next(made, 'nothing')}"
    return f"{name} in {site.place}" if site.place else name
