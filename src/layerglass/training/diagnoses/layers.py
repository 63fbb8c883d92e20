"""What the measures of each layer show: gradients, updates and activations."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from layerglass.base.printing import first_few
from layerglass.formats.logs.entries import Histogram
from layerglass.training import tags
from layerglass.training.diagnoses import losses
from layerglass.training.diagnoses.finding import Finding
from layerglass.training.tags import Curve

if TYPE_CHECKING:
    from layerglass.training.log import RunLog

_Layers = dict[str, tuple[str, Curve]]
_FEWEST = 3
_MOSTLY, _NEARLY_ALL = 0.9, 0.995


def diagnose(run: RunLog) -> Iterator[Finding]:
    loss = tags.falling_loss(run)
    learning = loss is None or losses.has_learnt(tags.finite(run.scalar(loss))[1])  # With no loss, nothing says not.
    progressing = learning or losses.is_improving(run)
    norms, ratios = _weights(tags.gradient_norms(run)), _weights(tags.update_ratios(run))
    vanishing = _vanishing(run, norms, learning)
    found = [vanishing, _exploding(run, norms), _too_large(ratios, learning)]
    if vanishing is None:  # It would explain both.
        found += [None if progressing or losses.is_warming_up(run) else _too_small(ratios)]
        found += [_idle(run) or (_unchanged(ratios, norms) if ratios else _same_histograms(run))]
    # The ReLUs of a trained transformer are sparse, and do their work all the same.
    dead = _stuck(run, "dead", _NEARLY_ALL if progressing else _MOSTLY, "of its units no longer give any output")
    found += [dead or _dead_histograms(run)]
    found += [_stuck(run, "saturated", _MOSTLY, "of its outputs lie in the last 1% of its range")]
    yield from filter(None, found)


def _weights(layers: _Layers) -> _Layers:
    curves = {name: (tag, tags.finite(curve)) for name, (tag, curve) in layers.items() if tags.is_weight(name)}
    return {name: found for name, found in curves.items() if len(found[1][0])}


def _typical(layers: _Layers, quantile: float = 0.5) -> dict[str, float]:
    curves = {name: values for name, (_, (_, values)) in layers.items() if len(values) >= _FEWEST}
    return {name: float(np.quantile(values, quantile)) for name, values in curves.items()}


def _about(kind: str, layers: _Layers, names: Sequence[str], evidence: str) -> Finding:
    tag, (steps, _) = layers[names[0]]
    return Finding(kind, int(steps[0]), evidence + _likewise(names), tag, names[0])


def _likewise(names: Sequence[str]) -> str:
    return f" The same holds for {first_few(names[1:], 2)}." if len(names) > 1 else ""


def _vanishing(run: RunLog, norms: _Layers, learning: bool) -> Finding | None:
    typical = _typical(norms, 0.75)
    largest = max(typical.values(), default=0.0)
    # A run that learns may have layers with little to do, such as attention that starts out uniform.
    faint = sorted(
        (name for name, norm in typical.items() if 0 < norm < largest * (1e-8 if learning else 1e-5)),
        key=typical.__getitem__,
    )
    if faint:
        strongest = max(typical, key=typical.__getitem__)
        evidence = f"Its gradient is about {typical[faint[0]]:.2g}, against {largest:.2g} in {strongest}."
        return _about("vanishing_gradients", norms, faint, evidence)
    if not learning and (tag := tags.total_gradient_norm(run)) is not None:
        steps, values = tags.finite(run.scalar(tag))
        since = int(np.flatnonzero(values >= 1e-7).max(initial=-1)) + 1
        if len(values) - since >= max(_FEWEST, len(values) // 2):
            evidence = f"{tag} has stayed below 1e-7, and the loss does not fall."
            return Finding("vanishing_gradients", int(steps[since]), evidence, tag)
    return None


def _exploding(run: RunLog, norms: _Layers) -> Finding | None:
    if (tag := tags.total_gradient_norm(run)) is None:
        return None
    steps, values = tags.finite(run.scalar(tag))
    if len(values) < 2:
        return None
    early = np.maximum.accumulate(values[: max(_FEWEST, len(values) // 20)])
    usual = early[np.minimum(np.arange(len(values) - 1), len(early) - 1)]
    # Growth by a factor at each of the first steps would carry that reference along, hence the second test.
    large = ((values[1:] > 100 * usual) | (values[1:] > 1e4 * (values[0] or np.inf))) & (values[1:] > 10)
    if not large.any():
        return None
    at = int(large.argmax()) + 1
    then = {name: float(curve[1][curve[0] == steps[at]].max(initial=0)) for name, (_, curve) in norms.items()}
    evidence = f"{tag} grew from {values[0]:.3g} at step {steps[0]} to {values[at]:.3g}."
    return Finding("exploding_gradients", int(steps[at]), evidence, tag, max(then, key=then.__getitem__, default=None))


def _too_large(ratios: _Layers, learning: bool) -> Finding | None:
    """The first steps of a healthy run may be large too, so those count only if it then fails to learn."""
    typical = _typical(ratios)
    names = [name for name, ratio in typical.items() if ratio > 0.1]
    if names and (2 * len(names) >= len(typical) or not learning):
        names.sort(key=lambda name: -typical[name])
        return _about(
            "update_ratio_high", ratios, names, f"A usual step moves it by {typical[names[0]]:.2g} of its size."
        )
    peaks = {name: float(values.max()) for name, (_, (_, values)) in ratios.items()}
    names = sorted((name for name, peak in peaks.items() if peak > 1), key=lambda name: -peaks[name])
    if learning or not names or 2 * len(names) < len(peaks) or not typical:
        return None
    tag, (steps, values) = ratios[names[0]]
    at = int((values > 1).argmax())
    evidence = f"One step moved it by {values[at]:.3g} times its size, and the loss does not fall.{_likewise(names)}"
    return Finding("update_ratio_high", int(steps[at]), evidence, tag, names[0])


def _too_small(ratios: _Layers) -> Finding | None:
    peaks = _typical(ratios, 1.0)
    fastest = max(peaks, key=peaks.__getitem__, default=None)
    if fastest is None or not 0 < peaks[fastest] < 1e-5:
        return None
    tag, (steps, _) = ratios[fastest]
    evidence = f"No weight has moved by more than {peaks[fastest]:.2g} of its size in a step."
    return Finding("update_ratio_low", int(steps[0]), evidence, tag)


def _idle(run: RunLog) -> Finding | None:
    if tags.IDLE not in run.tags():
        return None
    steps, counts = run.scalar(tags.IDLE)
    earlier = counts[: np.flatnonzero(counts == 0).max(initial=0)]
    if not counts[-1] > 2 * earlier.max(initial=0):  # Otherwise it may be accumulating that many batches again.
        return None
    evidence = (
        f"The optimizer has taken no step in {counts[-1]:,.0f} steps: its step() is not called, "
        "or a loss scaler skips it because the gradients are not finite."
    )
    return Finding("unchanged_weights", int(steps[-1] - counts[-1]) + 1, evidence, tags.IDLE)


def _unchanged(ratios: _Layers, norms: _Layers) -> Finding | None:
    names = [name for name, peak in _typical(ratios, 1.0).items() if peak == 0]
    if not names:
        return None
    evidence = f"Its update was zero at each of {len(ratios[names[0]][1][0])} measured steps"
    if norms and names[0] not in norms:
        evidence += ": it gets no gradient, or the optimizer does not hold it"
    elif norms:
        evidence += ", although it has a gradient" if norms[names[0]][1][1].any() else ", and so was its gradient"
    return _about("unchanged_weights", ratios, names, f"{evidence}.")


def _same_histograms(run: RunLog) -> Finding | None:
    same = []
    for tag in run.tags("histogram"):
        steps = run.steps(tag, "histogram")
        named = tags.words(tag)
        if len(steps) >= _FEWEST and named & {"weight", "kernel"} and not re.search("grad|update", tag):
            first, *later = (run.entry(tag, "histogram", position=at) for at in (0, len(steps) // 2, len(steps) - 1))
            if all(_outline(other) == _outline(first) for other in later):
                same.append(tag)
    if not same:
        return None
    steps = run.steps(same[0], "histogram")
    names = [tag.removesuffix("/auto").removeprefix("parameters/") for tag in same]
    evidence = f"Its histogram at step {steps[-1]} is that of step {steps[0]}. It may be frozen on purpose."
    return Finding("unchanged_weights", int(steps[0]), evidence + _likewise(names), same[0], names[0])


def _outline(histogram: Histogram) -> tuple[object, ...]:
    return histogram.min, histogram.max, repr(histogram.sum), histogram.counts.tobytes()


def _stuck(run: RunLog, family: str, least: float, what: str) -> Finding | None:
    """Layers that have been mostly dead or saturated at the last measures, and not just once."""
    found = []
    for tag in (tag for tag in run.tags() if tag.startswith(f"{family}/")):
        steps, shares = run.scalar(tag)
        since = int(np.flatnonzero(~(shares >= least)).max(initial=-1)) + 1
        if len(shares) - since >= _FEWEST:
            found.append((int(steps[since]), -float(shares[-1]), tag))
    if not found:
        return None
    found.sort()
    names = [tag.partition("/")[2] for _, _, tag in found]
    step, share, tag = found[0]
    return Finding(f"{family}_activations", step, f"{-share:.0%} {what}.{_likewise(names)}", tag, names[0])


def _dead_histograms(run: RunLog) -> Finding | None:
    if run.tool == "layerglass" and any(tag.startswith("dead/") for tag in run.tags()):
        return None
    for tag in run.tags("histogram"):
        steps = run.steps(tag, "histogram")
        if len(steps) >= _FEWEST and tags.words(tag) & {"relu", "activation", "activations"} and "grad" not in tag:
            last = (run.entry(tag, "histogram", position=at) for at in range(len(steps) - _FEWEST, len(steps)))
            if all(histogram.min == histogram.max == 0 for histogram in last):
                evidence = f"Its last {_FEWEST} histograms hold nothing but zeros."
                return Finding(
                    "dead_activations", int(steps[-_FEWEST]), evidence, tag, tag.removeprefix("activations/")
                )
    return None
