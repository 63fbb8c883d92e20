"""The stage `optimizer`. The golden's rule is run on the suspect's own weights, gradients and state."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from layerglass.base.arrays import Array, roundoff
from layerglass.base.distance import norm
from layerglass.base.printing import percent
from layerglass.locating.recorded.measure import JUMP
from layerglass.locating.training.findings import fault, only, some
from layerglass.locating.training.fitting import Rules, Track, fewest_changes, followed_rules, misfit
from layerglass.locating.training.parameters import Pairing, Unit, apart
from layerglass.locating.training.rule_words import describe_rules
from layerglass.locating.training.rules import Rule, State
from layerglass.locating.training.unknown_rules import compare_updates
from layerglass.report.result import Culprit

_TRIED_ON = 3
_MARGIN = 2.0
_APPROXIMATE = 1e-2
"""A kernel may take a fast root or quotient. An error below this, with no cause, is put down to that."""
_EIGHT_BITS = 2.0**-5


@dataclass(slots=True)
class Updates:
    fault: Culprit | None = None
    errors: dict[int, float] = field(default_factory=dict)
    """For each step, the largest error of an update that was compared."""
    unchecked: dict[int, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def judge_updates(steps: Mapping[int, Pairing], clean: Mapping[int, float]) -> Updates:
    """`steps` are consecutive. `clean` has the error of the gradients, for those in which it is only rounding."""
    result, faults = Updates(), []
    followed: list[tuple[Track, Track, Rules]] = []
    unknown: list[tuple[Track, Track]] = []
    summed = any(pairing.golden.summed for pairing in steps.values())
    groups: dict[object, list[tuple[Track, Track]]] = {}
    for own, theirs in _tracks(steps):
        groups.setdefault((repr(own.groups), tuple(own.steps)), []).append((own, theirs))
    for pairs in groups.values():
        goldens = _most_telling([own for own, _ in pairs])
        rules = None if summed else followed_rules(goldens, [goldens[0].declared()])
        for own, theirs in pairs:
            if rules and misfit([own], rules) <= _MARGIN:
                followed.append((own, theirs, rules))
            else:
                unknown.append((own, theirs))
    wrong: list[tuple[int, Track, Track, Rules]] = []
    for own, theirs, rules in followed:
        if (at := _first_wrong(theirs, rules)) is not None:
            wrong.append((at, own, theirs, rules))
        for index, step in enumerate(theirs.steps[: at if at is None else at + 1]):
            error = theirs.error(rules, index) if index == at else 0.0
            result.errors[step] = max(result.errors.get(step, 0.0), error)
    if wrong and (found := _explained(wrong, followed)):
        faults.append(found)
    elif wrong:
        unknown += [(own, theirs) for _, own, theirs, _ in wrong]
    same_elements = {theirs.name for pairing in steps.values() for _, theirs in pairing.pairs}
    for _, theirs in unknown:
        for step in theirs.steps:
            if step not in clean or theirs.name not in same_elements:
                result.unchecked.setdefault(step, []).append(theirs.name)
    errors, found = compare_updates([pair for pair in unknown if pair[1].name in same_elements], clean)
    if unknown and (unseen := JUMP * max(clean.values(), default=0.0)) > _APPROXIMATE:
        why = "Only statistics were recorded" if summed else "The optimizer follows no rule that is known"
        result.notes.append(
            f"{why}, so the two runs' updates were compared with each other. Under this rounding, a change of up to "
            f"{percent(min(unseen, 1.0))} in them may not show. Capture both runs in float32 to see it."
        )
    result.errors |= {step: max(error, result.errors.get(step, 0.0)) for step, error in errors.items()}
    faults += filter(None, (found, *(_parting(step, pairing) for step, pairing in steps.items())))
    result.fault = min(faults, key=lambda culprit: culprit.step or 0, default=None)
    return result


def _tracks(steps: Mapping[int, Pairing]) -> list[tuple[Track, Track]]:
    tracks: dict[object, tuple[Track, Track]] = {}
    ended = set()
    for step, pairing in steps.items():
        if any(run.first.skipped for run in (pairing.golden, pairing.suspect)):
            if pairing.golden.first.skipped != pairing.suspect.first.skipped:
                break  # Their counts and schedules differ from here on.
            continue
        for pair in pairing.counterparts:
            key, read = pair[1].key, [_read(unit) for unit in pair]
            if key in ended or (read[0] is None and read[1] is None):
                continue
            if read[0] is None or read[1] is None:
                ended.add(key)
                continue
            if key not in tracks:
                tracks[key] = _new_track(pair[0], step), _new_track(pair[1], step)
            for track, unit, (weight, gradient, after) in zip(tracks[key], pair, read, strict=True):  # type: ignore[misc]
                track.steps.append(step)
                track.groups.append(unit.group)  # type: ignore[arg-type]
                track.weights.append(weight)
                track.gradients.append(gradient)
                track.updates.append(after - weight)
    return list(tracks.values())


def _read(unit: Unit) -> list[Array] | None:
    found = [unit.whole(attrgetter(name)) for name in ("before", "gradient", "after")]
    usable = [x for x in found if x is not None and x.size and np.isfinite(x).all()]
    return usable if len(usable) == len(found) and unit.group else None


def _new_track(unit: Unit, step: int) -> Track:
    parameter, group = unit.first, unit.group
    assert group and parameter.before
    found = {key: unit.whole(lambda other, key=key: other.state.get(key)) for key in parameter.state}  # type: ignore[misc]
    tensors = {key: tensor for key, tensor in found.items() if tensor is not None}
    counters = {**group.settings, **parameter.counters}
    counts = (counters[key] for key in ("step", "t", "steps", "count") if isinstance(counters.get(key), float))
    count = next(counts, step if tensors else 0)
    kinds = [roundoff(sample.dtype) for sample in (parameter.before, *parameter.state.values())]
    is_quantized = "state bits" in counters or "8bit" in group.optimizer.lower()
    state = State.recorded(tensors, count)  # type: ignore[arg-type]
    return Track(unit.name, state, kinds[0], _EIGHT_BITS if is_quantized else max(kinds), len(parameter.shape) > 1)


def _most_telling(tracks: Sequence[Track]) -> list[Track]:
    """Large ones, in which the update stands out from the rounding of the weights."""
    return sorted(tracks, key=lambda t: (-min(t.updates[0].size, 256), -norm(t.updates[-1]) / t.rounding(-1)))[
        :_TRIED_ON
    ]


def _first_wrong(track: Track, rules: Rules) -> int | None:
    """Below the margin, a rule is still wrong if the suspect's own settings fit far better."""
    misfits, declared = track.misfits(rules), track.declared()
    own = track.misfits(declared) if declared != rules and track.updates[0].size >= 16 else misfits
    wrong = (at for at, pair in enumerate(zip(misfits, own, strict=True)) if pair[0] > min(_MARGIN, 0.3 + 2 * pair[1]))
    return next(wrong, None)


def _explained(wrong: list[tuple[int, Track, Track, Rules]], every: list[tuple[Track, Track, Rules]]) -> Culprit | None:
    """None if only a comparison of the two updates can tell whether this is a fault."""
    wrong.sort(key=lambda entry: (entry[2].steps[entry[0]], -entry[2].error(entry[3], entry[0])))
    at, _, first, expected = wrong[0]
    step, error = first.steps[at], first.error(expected, at)
    alike = [t for _, _, t, rules in wrong if rules is expected and t.groups == first.groups and t.steps == first.steps]
    tried = [first, *(track for track in _most_telling(alike) if track is not first)][:_TRIED_ON]
    names = [track.name for _, _, track, _ in wrong]
    for tracks in (tried, tried[:1]):
        if rules := followed_rules(tracks, [first.declared(), expected]):
            rules = fewest_changes(tracks, expected, rules)
            if rules == expected:
                return None
            is_few = _spares_others(expected, rules, [entry for entry in every if entry[1].name not in set(names)])
            kind, text, details = describe_rules(expected, rules, first.declared(), step, some(names) if is_few else "")
            culprit = fault("optimizer", text, error, kind, only(names) if is_few else None, **details)
            return dataclasses.replace(culprit, step=step)
    if first.steps[0] and not at and isinstance(first.start.first, float) and isinstance(first.start.second, float):
        return None  # Its state is kept where a capture does not see it.
    if error < _APPROXIMATE:
        return None
    text = (
        f"The update of {some(names)} differs by {percent(error)} from what the golden's optimizer does with the same "
        f"weights and gradients. The suspect's is {first.groups[0].optimizer}."
    )
    return dataclasses.replace(fault("optimizer", text, error, None, only(names)), step=step)


def _spares_others(expected: Rules, followed: Rules, others: Sequence[tuple[Track, Track, Rules]]) -> bool:
    """Whether either run's setting holds for only some parameters. In the others it may just not show."""
    names = [
        name for name in Rule._fields if any(getattr(expected[s], name) != getattr(followed[s], name) for s in expected)
    ]

    def changed(rules: Rules, like: Rules) -> Rules:
        return {
            s: rule._replace(**{name: getattr(like.get(s, rule), name) for name in names}) for s, rule in rules.items()
        }

    return any(
        misfit([track], changed(rules, like)) > _MARGIN for _, track, rules in others for like in (expected, followed)
    )


def _parting(step: int, pairing: Pairing) -> Culprit | None:
    """Replicas that get the same weights and gradients, and end apart."""
    parted = {}
    for _, unit in pairing.pairs:
        inputs, ends = (
            [unit.copies(attrgetter(name)) for name in names] for names in (("before", "gradient"), ["after"])
        )
        if len(ends[0]) > 1 and not any(map(_spread, inputs)) and unit.roundoff < _spread(ends[0]) < math.inf:
            parted[unit.name] = _spread(ends[0])
    if not parted:
        return None
    text = f"The replicas drift apart in the update, although the ranks get the same gradients of {some(parted)}."
    groups = [other.groups for other in pairing.suspect.ranks.values()]
    keys = {
        k
        for other in groups
        for a, b in zip(groups[0], other, strict=False)
        for k, v in a.settings.items()
        if b.settings.get(k) != v
    }
    if keys:
        text += f" Their optimizers differ in {', '.join(sorted(keys))}."
    return dataclasses.replace(fault("optimizer", text, max(parted.values()), "replicas", only(parted)), step=step)


def _spread(copies: Mapping[int, Array]) -> float:
    return max((apart(next(iter(copies.values())), other) for other in copies.values()), default=0.0)


def state_fault(pairing: Pairing) -> Culprit | None:
    """For the first step of two jobs that resume."""
    used = [
        [bool(u.first.counters.get("step")) or any(s.values().any() for s in u.first.state.values()) for u in pair]
        for pair in pairing.counterparts
    ]
    if not used or any(own for own, _ in used) == any(theirs for _, theirs in used):
        return None
    roles = ("suspect", "golden") if any(own for own, _ in used) else ("golden", "suspect")
    text = "The {}'s optimizer starts with an empty state, and the {}'s does not: it was not restored.".format(*roles)
    return fault("optimizer", text, math.nan, "optimizer_state")
