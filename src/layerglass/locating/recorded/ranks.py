"""Tells, across steps and ranks, which findings are faults and which only follow from one elsewhere."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from layerglass.formats.calls import Collective, Place
from layerglass.locating.recorded.jumps import JumpKind
from layerglass.locating.recorded.step_result import StepResult
from layerglass.report.result import Culprit, Verdict


@dataclasses.dataclass(slots=True)
class StepVerdict:
    """The verdict on one step of one rank, in the light of the other ranks and the earlier steps."""

    result: StepResult
    verdict: Verdict
    reason: str
    culprits: list[tuple[JumpKind, Culprit]] = dataclasses.field(default_factory=list)
    inherits: bool = False
    """Its error comes from elsewhere."""


def judge_steps(results: Sequence[StepResult]) -> list[StepVerdict]:
    """`results` are in the order of their places."""
    verdicts: list[StepVerdict] = []
    context = _Context()
    for _, group in itertools.groupby(results, lambda result: result.place.step):
        peers = list(group)
        context.ranks = len(peers)
        context.faulty = [p.place for p in peers if any(kind is not JumpKind.COLLECTIVE for kind, _ in p.findings)]
        latest = [_judge_place(result, context) for result in peers]
        for judged in latest:
            if judged.culprits or judged.inherits or (judged.verdict == "inconclusive" and not judged.result.one_sided):
                context.wrong = context.wrong or judged.result.place
            context.drifts |= bool(judged.result.largest_error)
            context.known.update((culprit.module, culprit.operator) for _, culprit in judged.culprits)
        context.follows_a_step = True
        verdicts += latest
    return verdicts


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


def _judge_place(result: StepResult, context: _Context) -> StepVerdict:
    judged = StepVerdict(result, result.verdict, result.reason)
    stale = not result.weights_agree and (context.wrong is not None or context.drifts)
    for kind, culprit in result.findings:
        explanation = _why_no_fault(kind, culprit, result, context, stale)
        if explanation is None:
            if kind is JumpKind.WEIGHTS and result.most_weights_differ:
                if any(other is JumpKind.WEIGHTS for other, _ in judged.culprits):
                    continue
                sentence = f"{culprit.explanation} So do most others, after a step that agrees: check the optimizer."
                culprit = dataclasses.replace(culprit, explanation=sentence)
            judged.culprits.append((kind, dataclasses.replace(culprit, **result.place._asdict())))
        elif not judged.inherits and explanation:
            judged.verdict, judged.reason, judged.inherits = "inconclusive", explanation, True
    if judged.culprits:
        judged.verdict, judged.inherits = "diverged", False
    elif stale and context.wrong and not judged.inherits and judged.verdict != "match":
        judged.verdict, judged.reason = "inconclusive", f"Its weights differ, after {context.wrong}."
        judged.inherits = True
    return judged


def _why_no_fault(kind: JumpKind, culprit: Culprit, result: StepResult, context: _Context, stale: bool) -> str | None:
    """Why a finding is no fault of this step and rank; empty if it needs no mention, and None if it is a fault."""
    if kind is JumpKind.DATA and result.one_sided:
        return f"{culprit.explanation} It comes from outside the recorded calls."
    if kind is JumpKind.DATA:
        return f"{culprit.explanation} Check that both runs get the same data."
    if kind is JumpKind.RANDOM:
        return f"{culprit.explanation} Seed both runs alike, or switch dropout off."
    if kind is JumpKind.COLLECTIVE:
        if others := [place for place in context.faulty if place != result.place]:
            return f"It gets the error of rank {others[0].rank} through {culprit.node}."
        if result.place in context.faulty:
            return ""
        return None if context.ranks > 1 else f"{culprit.node} brings in an error from a rank that was not compared."
    if kind is JumpKind.WEIGHTS:
        if context.wrong:
            return f"Its weights differ, after {context.wrong}."
        if context.drifts and culprit.error < math.inf:
            return ""
        if result.most_weights_differ and not context.follows_a_step:
            return "Most weights differ from the start. Check that both runs begin alike, or record an earlier step."
    if kind is JumpKind.CALL and stale and context.wrong and (culprit.module, culprit.operator) not in context.known:
        return f"Its weights differ, after {context.wrong}."
    return None


def overflow_routes(results: Sequence[StepResult]) -> Iterator[dict[str, Any]]:
    """For each step and rank that is handed a NaN or Inf: through what, and who made it."""
    makers = [result for result in results if result.origin]
    steps = {step: list(group) for step, group in itertools.groupby(results, lambda result: result.place.step)}
    for result in (result for result in results if result.arrival):
        peers = steps[result.place.step]
        if any(exchange.node == result.arrival for exchange in result.exchanges):
            maker = _sender(result, peers, set())
        else:  # It is in the weights, so an earlier update put it there.
            maker = next((maker for maker in makers if maker.place.step < result.place.step), None)
        origin = {**maker.place._asdict(), "node": maker.origin.node} if maker and maker.origin else None
        yield {**result.place._asdict(), "through": result.arrival, "origin": origin}


def _sender(receiver: StepResult, peers: Sequence[StepResult], seen: set[Place]) -> StepResult | None:
    seen.add(receiver.place)
    arrival = next((exchange for exchange in receiver.exchanges if exchange.node == receiver.arrival), None)
    for peer in (peer for peer in peers if peer.place not in seen):
        if arrival is None or arrival.kind is Collective.RECEIVE:
            sends = any(exchange.sends and exchange.kind is Collective.SEND for exchange in peer.exchanges)
        else:  # All ranks of a group make their collectives in the same order.
            turn = [exchange for exchange in receiver.exchanges if exchange.op == arrival.op].index(arrival)
            sends = any(e.sends for e in [e for e in peer.exchanges if e.op == arrival.op][turn : turn + 1])
        if sends and (maker := peer if peer.origin else _sender(peer, peers, seen) if peer.arrival else None):
            return maker
    return None
