"""Tells an output that each rank holds a part of from one that each rank should hold whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from layerglass.base.distance import relative_error
from layerglass.runtimes.dataflow import Dataflow


def keep_worst_copies(golden: Dataflow, suspect: Dataflow, partners: Mapping[str, str]) -> None:
    """Where the ranks' copies differ, the suspect's output becomes the one furthest from the golden's."""
    own, theirs = golden.trace.graph.outputs, suspect.trace.graph.outputs
    named = {other: name for name, other in partners.items()}
    chosen = suspect.trace.by_rank
    for name in [name for name, place in chosen.items() if place is None and name in theirs]:
        copies = suspect.reads[suspect.producer[theirs[name]]]
        rivals = [own[partner]] if (partner := named.get(name, name)) in own else list(own.values())
        sizes = {golden.sizes[value]: value for value in rivals}
        may_be_parts = suspect.sizes[theirs[name]] in sizes or len({suspect.shapes[copy] for copy in copies}) > 1
        if not may_be_parts and (value := sizes.get(suspect.sizes[copies[0]])) is not None:
            errors = [relative_error(golden.tensor(value), suspect.tensor(copy)) for copy in copies]
            place = chosen[name] = errors.index(max(errors))
            theirs[name] = copies[place]


def chosen_copies(flow: Dataflow, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The same choice among the outputs of another run."""
    values, places = flow.trace.graph.outputs, flow.trace.by_rank
    return {
        name: outputs[name].reshape(-1, *flow.shapes[values[name]])[place]
        for name, place in places.items()
        if place is not None and name in values
    }
