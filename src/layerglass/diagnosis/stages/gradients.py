"""Gives two models the same gradient of their outputs, and pairs the gradients of their parameters."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, Array, dtype_name, is_float, roundoff, widened
from layerglass.base.distance import norm, relative_error
from layerglass.base.errors import LayerglassError
from layerglass.base.layouts import SAME_ORDER, likely_layouts
from layerglass.base.printing import first_few
from layerglass.graph.core import elements
from layerglass.locating.outputs import Outputs, pair_outputs
from layerglass.runtimes.abilities import Differentiable
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.fitting import Feeds
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import GRADIENT


def with_same_seeds(
    models: Sequence[Model], feeds: Sequence[Feeds], known: Mapping[str, str]
) -> tuple[Model, Model, dict[str, str]]:
    """Both models with their backward passes, and the outputs known to be partners. Notes the seeds in `feeds`."""
    golden, suspect = models
    if not isinstance(golden, Differentiable) or not isinstance(suspect, Differentiable):
        lacking = suspect if isinstance(golden, Differentiable) else golden
        raise LayerglassError(f"{lacking.label}: its runtime has no backward pass; leave out --backward")
    own, theirs = (model.trace(fed.arguments, False).outputs() for model, fed in zip(models, feeds, strict=True))
    pairs = pair_outputs(Outputs.of(own), Outputs.of(theirs), known)
    generator = np.random.default_rng(0)
    seeds: tuple[dict[str, Array], dict[str, Array]] = ({}, {})
    for pair in pairs:
        if pair.layout and is_float(dtype_name(own[pair.golden].dtype)):
            seed = np.asarray(generator.standard_normal(theirs[pair.suspect].shape, np.float32))
            seeds[0][pair.golden] = pair.layout.arrange(seed, own[pair.golden].shape)
            seeds[1][pair.suspect] = seed
            feeds[0].origins[GRADIENT + pair.golden] = feeds[1].origins[GRADIENT + pair.suspect] = (
                GRADIENT + pair.golden
            )
    if not seeds[0]:
        raise LayerglassError("the models have no floating output of the same size; leave out --backward to see why")
    partners = {pair.golden: pair.suspect for pair in pairs}
    by_origin = {origin: name for name, origin in feeds[1].origins.items()}
    partners.update({GRADIENT + n: GRADIENT + by_origin[o] for n, o in feeds[0].origins.items() if o in by_origin})
    return golden.with_backward(seeds[0]), suspect.with_backward(seeds[1]), partners | dict(known)


def gradient_partners(flows: Sequence[Dataflow], known: Mapping[str, str], notes: list[str]) -> dict[str, str]:
    """The parameters' gradients that belong together. Takes those with no partner out of the outputs."""
    golden, suspect = parameters = [_Parameters(flow) for flow in flows]
    equal = _equal_parameters(golden, suspect)
    notes += [*_notes_on_frozen(golden, suspect, equal), *_leave_out_unlike(parameters, known)]
    return {GRADIENT + own: GRADIENT + theirs for own, theirs in equal.items()}


class _Parameters:
    """Those of one model that have a gradient among the trace's outputs."""

    def __init__(self, flow: Dataflow) -> None:
        assert isinstance(flow.model, Differentiable)
        self.outputs = flow.trace.graph.outputs
        self.tensors = {name: x for name, x in flow.model.parameters().items() if GRADIENT + name in self.outputs}
        self.norms = {name: norm(widened(tensor.load())) for name, tensor in self.tensors.items()}
        self.values = {name: flow.values[self.outputs[GRADIENT + name]] for name in self.tensors}
        """Their gradients, which have their shapes and dtypes."""
        self.matched: set[str] = set()
        """Those that hold the values of one of the other model's."""


def _equal_parameters(golden: _Parameters, suspect: _Parameters) -> dict[str, str]:
    """A port may rename its parameters. Those whose values are unique on both sides still pair up."""
    pairs = {
        name: name for name in golden.tensors if name in suspect.tensors and _are_equal(golden, suspect, name, name)
    }
    others = [other for other in suspect.tensors if other not in pairs]
    options = {
        name: [other for other in others if _are_equal(golden, suspect, name, other)]
        for name in golden.tensors
        if name not in pairs
    }
    counts = Counter(other for found in options.values() for other in found)
    golden.matched.update(pairs, (name for name, found in options.items() if found))
    suspect.matched.update(pairs, counts)
    return pairs | {name: found[0] for name, found in options.items() if len(found) == 1 == counts[found[0]]}


def _are_equal(golden: _Parameters, suspect: _Parameters, name: str, other: str) -> bool:
    """Up to rounding. Axes may be in another order if the shapes show it, as they then do for the gradients."""
    values = golden.values[name], suspect.values[other]
    close = max(FLOAT32_FLOOR, *(2 * roundoff(value.dtype) for value in values))
    same_size = elements(values[0].shape) == elements(values[1].shape)
    if not same_size or not math.isclose(golden.norms[name], suspect.norms[other], rel_tol=close):
        return False
    own, theirs = golden.tensors[name].load(), suspect.tensors[other].load()
    found = likely_layouts(own, theirs) if own.shape != theirs.shape and own.size else [(0.0, SAME_ORDER)]
    return any(relative_error(own, layout.arrange(theirs, own.shape)) <= close for _, layout in found)


def _leave_out_unlike(parameters: Sequence[_Parameters], known: Mapping[str, str]) -> list[str]:
    """A weight that is stored in another form, say as its logarithm, rightly has another gradient."""
    declared = {*known, *known.values()}
    unlike = [
        [name for name in own.tensors if name not in own.matched and GRADIENT + name not in declared]
        for own in parameters
    ]
    for own, names in zip(parameters, unlike, strict=True):
        for name in names:
            del own.outputs[GRADIENT + name]
    names = unlike[1] or unlike[0]
    return (
        [f"The gradient of {first_few(names)} was not compared: the other model has no equal parameter."]
        if names
        else []
    )


def _notes_on_frozen(golden: _Parameters, suspect: _Parameters, pairs: Mapping[str, str]) -> Iterator[str]:
    for role, learns in (("suspect", (True, False)), ("golden", (False, True))):
        names = [b for a, b in pairs.items() if (golden.tensors[a].learns, suspect.tensors[b].learns) == learns]
        if names:
            verb = "are" if names[1:] else "is"
            yield f"{first_few(names)} {verb} frozen in the {role} alone, and would not learn there."
