"""Tells, across steps and ranks, which findings are faults and which only follow from one elsewhere."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from layerglass.formats.calls import Place
from layerglass.locating.recorded.findings import Cause
from layerglass.locating.recorded.outcome import Outcome
from layerglass.report.result import Culprit, Verdict


@dataclasses.dataclass(slots=True)
class Ruling:
    outcome: Outcome
    verdict: Verdict
    reason: str
    culprits: list[tuple[Cause, Culprit]] = dataclasses.field(default_factory=list)
    inherits: bool = False


def rule(outcomes: Sequence[Outcome]) -> list[Ruling]:
    """`outcomes` are in the order of their places."""
    rulings: list[Ruling] = []
    context = _Context()
    for _, group in itertools.groupby(outcomes, lambda outcome: outcome.place.step):
        peers = list(group)
        context.ranks = len(peers)
        context.faulty = [p.place for p in peers if any(cause is not Cause.COLLECTIVE for cause, _ in p.findings)]
        latest = [_ruling(outcome, context) for outcome in peers]
        for ruling in latest:
            if (
                ruling.culprits
                or ruling.inherits
                or (ruling.verdict == "inconclusive" and not ruling.outcome.one_sided)
            ):
                context.wrong = context.wrong or ruling.outcome.place
            context.drifts |= bool(ruling.outcome.largest_error)
            context.known.update((culprit.module, culprit.operator) for _, culprit in ruling.culprits)
        context.follows_a_step = True
        rulings += latest
    return rulings


@dataclasses.dataclass(slots=True)
class _Context:
    wrong: Place | None = None
    """The first place in an earlier step that is not right."""
    drifts: bool = False
    """An earlier step differs, if only by rounding."""
    follows_a_step: bool = False
    known: set[tuple[str | None, str]] = dataclasses.field(default_factory=set)
    """The modules and operators of earlier steps' culprits."""
    faulty: list[Place] = dataclasses.field(default_factory=list)
    """This step's ranks that have an error of their own."""
    ranks: int = 1


def _ruling(outcome: Outcome, context: _Context) -> Ruling:
    ruling = Ruling(outcome, outcome.verdict, outcome.reason)
    stale = not outcome.weights_agree and (context.wrong is not None or context.drifts)
    for cause, culprit in outcome.findings:
        excuse = _excuse(cause, culprit, outcome, context, stale)
        if excuse is None:
            if cause is Cause.WEIGHTS and outcome.weights_apart:
                if any(other is Cause.WEIGHTS for other, _ in ruling.culprits):
                    continue
                sentence = f"{culprit.explanation} So do most others, after a step that agrees: check the optimizer."
                culprit = dataclasses.replace(culprit, explanation=sentence)
            ruling.culprits.append((cause, dataclasses.replace(culprit, **outcome.place._asdict())))
        elif not ruling.inherits and excuse:
            ruling.verdict, ruling.reason, ruling.inherits = "inconclusive", excuse, True
    if ruling.culprits:
        ruling.verdict, ruling.inherits = "diverged", False
    elif stale and context.wrong and not ruling.inherits and ruling.verdict != "match":
        ruling.verdict, ruling.reason = "inconclusive", f"Its weights differ, after {context.wrong}."
        ruling.inherits = True
    return ruling


def _excuse(cause: Cause, culprit: Culprit, outcome: Outcome, context: _Context, stale: bool) -> str | None:
    """Why a finding is no fault of this step and rank; empty if it needs no mention, and None if it is a fault."""
    if cause is Cause.DATA and outcome.one_sided:
        return f"{culprit.explanation} It comes from outside the recorded calls."
    if cause is Cause.DATA:
        return f"{culprit.explanation} Check that both runs get the same data."
    if cause is Cause.RANDOM:
        return f"{culprit.explanation} Seed both runs alike, or switch dropout off."
    if cause is Cause.COLLECTIVE:
        if others := [place for place in context.faulty if place != outcome.place]:
            return f"It gets the error of rank {others[0].rank} through {culprit.node}."
        if outcome.place in context.faulty:
            return ""
        return None if context.ranks > 1 else f"{culprit.node} brings in an error from a rank that was not compared."
    if cause is Cause.WEIGHTS:
        if context.wrong:
            return f"Its weights differ, after {context.wrong}."
        if context.drifts and culprit.error < math.inf:
            return ""
        if outcome.weights_apart and not context.follows_a_step:
            return "Most weights differ from the start. Check that both runs begin alike, or record an earlier step."
    if cause is Cause.CALL and stale and context.wrong and (culprit.module, culprit.operator) not in context.known:
        return f"Its weights differ, after {context.wrong}."
    return None


def overflow_routes(outcomes: Sequence[Outcome]) -> Iterator[dict[str, Any]]:
    """For each step and rank that is handed a NaN or Inf: through what, and who made it."""
    makers = [outcome for outcome in outcomes if outcome.origin]
    steps = {step: list(group) for step, group in itertools.groupby(outcomes, lambda outcome: outcome.place.step)}
    for outcome in (outcome for outcome in outcomes if outcome.arrival):
        peers = steps[outcome.place.step]
        if any(exchange.node == outcome.arrival for exchange in outcome.exchanges) or "recv" in (outcome.arrival or ""):
            maker = _sender(outcome, peers, set())
        else:  # It is in the weights, so an earlier update put it there.
            maker = next((maker for maker in makers if maker.place.step < outcome.place.step), None)
        origin = {**maker.place._asdict(), "node": maker.origin.node} if maker and maker.origin else None
        yield {**outcome.place._asdict(), "through": outcome.arrival, "origin": origin}


def _sender(receiver: Outcome, peers: Sequence[Outcome], seen: set[Place]) -> Outcome | None:
    seen.add(receiver.place)
    arrival = next((exchange for exchange in receiver.exchanges if exchange.node == receiver.arrival), None)
    for peer in (peer for peer in peers if peer.place not in seen):
        if arrival is None or "recv" in arrival.op:
            sends = any(exchange.sends and "send" in exchange.op for exchange in peer.exchanges)
        else:  # All ranks of a group make their collectives in the same order.
            turn = [exchange for exchange in receiver.exchanges if exchange.op == arrival.op].index(arrival)
            sends = any(e.sends for e in [e for e in peer.exchanges if e.op == arrival.op][turn : turn + 1])
        if sends and (maker := peer if peer.origin else _sender(peer, peers, seen) if peer.arrival else None):
            return maker
    return None
