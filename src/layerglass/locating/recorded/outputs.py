"""The outputs of two recorded runs, and whether the suspect's are fit for use."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from layerglass.formats.calls import MODULE, Call
from layerglass.locating.fitness import Fitness, assess_tensors
from layerglass.locating.limits import Limits
from layerglass.locating.recorded.measure import paired
from layerglass.report.result import Output


def recorded_fitness(root: Call, partners: Mapping[Call, Call], limits: Limits) -> Fitness:
    """The outputs are those of the last module that was called. Statistics alone give no figures for them."""
    last = [call for call in root.children if call.kind == MODULE and not call.backward][-1:]
    pairs = [pair for call in last if call in partners for pair in paired(partners[call].outputs, call.outputs)]
    golden, suspect = {}, {}
    for own, theirs in pairs:
        if own.load and theirs.load and (expected := own.load()) is not None and (found := theirs.load()) is not None:
            golden[theirs.key], suspect[theirs.key] = expected, found
    fitness = assess_tensors(golden, suspect, limits)
    measured = {output.suspect: output for output in fitness.outputs}
    fitness.outputs = [
        dataclasses.replace(measured[theirs.key], golden=own.key)
        if theirs.key in measured
        else Output(
            golden=own.key, suspect=theirs.key, error=0.0 if own.checksum and own.checksum == theirs.checksum else None
        )
        for own, theirs in pairs
    ]
    return fitness
