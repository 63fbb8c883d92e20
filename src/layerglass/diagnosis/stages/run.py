"""Stage 1: gives both models the same inputs, traces them, and runs them as they are deployed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from layerglass.base.arrays import Array, is_numeric
from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.stages.deployed import Deployed, run_deployed
from layerglass.diagnosis.stages.gradients import gradient_partners, with_same_seeds
from layerglass.locating.overrides import Ignored
from layerglass.locating.pieces.joining import made_whole
from layerglass.locating.pieces.outputs import keep_worst_copies
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.fitting import Feeds, fit_inputs
from layerglass.runtimes.model import Model
from layerglass.runtimes.store import plan_for, require_room


@dataclass(slots=True)
class Runs:
    golden: Dataflow
    suspect: Dataflow
    feeds: Sequence[Feeds]
    partners: Mapping[str, str]
    """The suspect's name for each of the golden's outputs, where that is known beforehand."""
    notes: list[str]
    deployed: tuple[Deployed, Deployed]

    @property
    def shared_inputs(self) -> dict[int, int]:
        """Each golden input, and the suspect's input that holds the same."""
        theirs = {self.feeds[1].origins.get(name): value for name, value in self.suspect.trace.graph.inputs.items()}
        origins = {value: self.feeds[0].origins.get(name) for name, value in self.golden.trace.graph.inputs.items()}
        return {value: theirs[origin] for value, origin in origins.items() if origin and origin in theirs}

    @property
    def padding(self) -> Array | None:
        """The real positions, if an input is a mask of ones with some zeros after or before them."""
        for name, mask in self.feeds[1].arguments.items():
            is_mask = "attention_mask" in f"{name} {self.feeds[1].origins.get(name)}".lower()
            if is_mask and is_numeric(mask) and mask.ndim == 2:
                real = mask == 1
                if (real | (mask == 0)).all() and real.any() and not real.all():
                    return real
        return None


def run_both(golden: Model, suspect: Model, inputs: Any, options: Options) -> Runs:
    feeds, notes = fit_inputs((golden, suspect), inputs, options.mapping)
    options.progress("Running both models", 0, 0)
    partners = dict(options.mapping)
    if options.backward:
        golden, suspect, partners = with_same_seeds((golden, suspect), feeds, options.mapping)
    first = Dataflow(golden, feeds[0].arguments, keep_all=False)
    plan_for(first.weight_count)
    require_room(first.activation_count())  # The suspect may need as little as one byte for each.
    flows = first, Dataflow(suspect, feeds[1].arguments, keep_all=True)
    keep_worst_copies(*flows, partners)
    if options.backward:
        partners = gradient_partners(flows, options.mapping, notes) | partners
    return runs_of(flows, feeds, partners, notes, options)


def runs_of(
    flows: tuple[Dataflow, Dataflow],
    feeds: Sequence[Feeds],
    partners: Mapping[str, str],
    notes: list[str],
    options: Options,
) -> Runs:
    golden, suspect = flows
    if not golden.can_rerun:
        raise LayerglassError(
            f"{golden.model.label}: its steps cannot run again, as a golden's must; swap the two models"
        )
    ignored, graph = Ignored(options.ignore), suspect.trace.graph
    if options.checks_names and (unused := ignored.unused(graph.nodes, graph.outputs)):
        raise LayerglassError(f"--ignore {unused[0]}: no node, module or output of the suspect has such a name")
    graph.outputs = {name: value for name, value in graph.outputs.items() if not ignored.names(name)}
    options.progress("Running the models as deployed", 0, 0)
    deployed = run_deployed(golden, "golden"), run_deployed(suspect, "suspect")
    return Runs(*made_whole(golden, suspect, notes), feeds, partners, notes, deployed)
