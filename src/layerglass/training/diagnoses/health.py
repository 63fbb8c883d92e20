"""Numbers that are not finite, and a loop that keeps old gradients or waits for its data."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from layerglass.training import tags
from layerglass.training.diagnoses.finding import Finding

if TYPE_CHECKING:
    from layerglass.training.log import RunLog

_SHORTEST_WAIT = 0.005


def diagnose(run: RunLog) -> Iterator[Finding]:
    yield from _recorded(run, "uncleared_gradients", tags.total_gradient_norm(run))
    found = [*_recorded(run, "nonfinite", "loss"), *_nonfinite_scalars(run)] or list(_nonfinite_histograms(run))
    if found:  # Everything after the first follows from it.
        yield min(found, key=_precedence)
    yield from _starved(run)


def _precedence(finding: Finding) -> tuple[Any, ...]:
    """At one step, the cause comes before a gradient that another rank passed on."""
    is_cause = finding.operator is not None or finding.evidence.startswith("The loss")
    return finding.step, not is_cause, not finding.batch, not tags.is_loss(finding.tag or "")


def _recorded(run: RunLog, kind: str, tag: str | None) -> Iterator[Finding]:
    """What `watch` found while it had the model at hand."""
    for rank in run.ranks_of(kind, "finding"):
        for step in run.steps(kind, "finding", rank)[:1].tolist():
            stored = run.entry(kind, "finding", rank=rank, position=0)
            batch = str(run.path / stored["batch"]) if stored.get("batch") else None
            evidence = stored["evidence"] + f" On rank {rank}." * (len(run.ranks) > 1)
            yield Finding(kind, step, evidence, tag, stored.get("layer"), stored.get("operator"), batch)


def _nonfinite_scalars(run: RunLog) -> Iterator[Finding]:
    for tag in run.tags():
        for rank in run.ranks_of(tag):
            steps, values = run.scalar(tag, rank)
            bad = ~np.isfinite(values)
            if not bad.any():
                continue
            for_good = np.logical_and.accumulate(bad[::-1])[::-1]
            if tags.is_gradient_norm(tag):  # A loss scaler overflows now and then on purpose.
                bad = for_good & (for_good.sum() >= 3)
            elif not tags.is_loss(tag):  # Many a metric is undefined whenever there is nothing to count.
                bad &= np.logical_or.accumulate(~bad)
                bad &= np.array_equal(bad, for_good)
            if bad.any():
                at = int(bad.argmax())
                evidence = f"{tag} is {values[at]}; {bad.sum():,} of its {len(bad):,} points are not finite."
                yield Finding("nonfinite", int(steps[at]), evidence, tag)


def _nonfinite_histograms(run: RunLog) -> Iterator[Finding]:
    """Activations hold masks and scaled gradients overflow, but a NaN in anything else is there to stay."""
    for tag in run.tags("histogram"):
        steps = run.steps(tag, "histogram").tolist()

        def nonfinite(position: int, tag: str = tag) -> int:
            return int(run.entry(tag, "histogram", position=position).nonfinite)

        if not tag.startswith("activations/") and "grad" not in tag and nonfinite(len(steps) - 1):
            at = bisect.bisect_left(range(len(steps)), True, key=lambda position: nonfinite(position) > 0)
            layer = tag.removesuffix("/auto").removeprefix("parameters/")
            yield Finding("nonfinite", steps[at], f"{nonfinite(at):,} elements of {tag} are not finite.", tag, layer)


def _starved(run: RunLog) -> Iterator[Finding]:
    """A tiny model waits for even the fastest loader, so the wait has to be long in itself too."""
    if not {"time/step", "time/data_wait"} <= set(run.tags()):
        return
    steps, waits = run.scalar("time/data_wait")
    wait, whole = float(np.median(waits)), float(np.median(run.scalar("time/step")[1]))
    if len(waits) >= 3 and wait > max(_SHORTEST_WAIT, 0.5 * whole) and whole > 0:
        evidence = f"A step takes {1000 * whole:,.0f} ms and waits {wait / whole:.0%} of that for its data."
        yield Finding("starved_loader", int(steps[np.argmax(waits >= wait / 2)]), evidence, "time/data_wait")
