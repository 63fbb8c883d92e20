"""Runs two PyTorch models forward and backward, from the same output gradient."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float, roundoff, widened
from layerglass.base.distance import norm, relative_error
from layerglass.base.errors import LayerglassError
from layerglass.formats.pytorch.tensors import name_of, to_array
from layerglass.locating.layouts import SAME_ORDER, likely_layouts
from layerglass.locating.noise.judge import FLOAT32_FLOOR
from layerglass.locating.outputs import Outputs, pair_outputs
from layerglass.report.wording import some
from layerglass.runtimes.inputs.fitting import Feeds
from layerglass.runtimes.torch.model import TorchModel
from layerglass.runtimes.trace import GRADIENT, Trace


def run_both_ways(
    models: tuple[TorchModel, TorchModel], feeds: list[Feeds], known: Mapping[str, str]
) -> tuple[Trace, Trace, dict[str, str]]:
    """Both executions, and the outputs and gradients that are known to be partners. Adds the seeds to `feeds`."""
    own, theirs = (model.run(fed.arguments, record=False).outputs() for model, fed in zip(models, feeds, strict=True))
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
    golden = models[0].run(feeds[0].arguments, record=False, seeds=seeds[0])
    suspect = models[1].run(feeds[1].arguments, record=True, seeds=seeds[1])
    partners = {pair.golden: pair.suspect for pair in pairs}
    by_origin = {origin: name for name, origin in feeds[1].origins.items()}
    partners.update({GRADIENT + n: GRADIENT + by_origin[o] for n, o in feeds[0].origins.items() if o in by_origin})
    parameters = _Parameters(models[0], golden), _Parameters(models[1], suspect)
    equal = _equal_parameters(*parameters)
    for note in (*_notes_on_frozen(*parameters, equal), *_leave_out_unlike(parameters, known)):
        models[1].notes += [note] * (note not in models[1].notes)
    return golden, suspect, {**{GRADIENT + a: GRADIENT + b for a, b in equal.items()}, **partners, **known}


class _Parameters:
    """Those of one model that have a gradient among the execution's outputs."""

    def __init__(self, model: TorchModel, trace: Trace) -> None:
        self.outputs = trace.graph.outputs
        self.tensors = {name: x for name, x in model.module.named_parameters() if GRADIENT + name in self.outputs}
        self.norms = {name: norm(widened(to_array(tensor))) for name, tensor in self.tensors.items()}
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
    tensors = golden.tensors[name], suspect.tensors[other]
    close = max(FLOAT32_FLOOR, *(2 * roundoff(name_of(tensor.dtype)) for tensor in tensors))
    if tensors[0].numel() != tensors[1].numel() or not math.isclose(
        golden.norms[name], suspect.norms[other], rel_tol=close
    ):
        return False
    own, theirs = map(to_array, tensors)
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
    return [f"The gradient of {some(names)} was not compared: the other model has no equal parameter."] if names else []


def _notes_on_frozen(golden: _Parameters, suspect: _Parameters, pairs: Mapping[str, str]) -> Iterator[str]:
    for role, learns in (("suspect", (True, False)), ("golden", (False, True))):
        names = [
            b for a, b in pairs.items() if (golden.tensors[a].requires_grad, suspect.tensors[b].requires_grad) == learns
        ]
        if names:
            verb = "are" if names[1:] else "is"
            yield f"{some(names)} {verb} frozen in the {role} alone, and would not learn there."
