"""Two profiles, layer by layer. Layers are paired as `diff` pairs the calls of two recordings."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from layerglass.base.display import Displayed
from layerglass.base.errors import LayerglassError
from layerglass.base.printing import duration
from layerglass.formats.calls import DEEPEST, MODULE, Call, CallTree, Slot
from layerglass.locating.recorded.alignment import Alignment
from layerglass.locating.recorded.mapping import read_overrides
from layerglass.profiling.measured import PHASES, Sample
from layerglass.profiling.result import ModuleRow, Profile

Both = tuple[Any, Any]
"""The first profile's figure and the second's. None where a side has no such thing."""

Names = Mapping[str, str] | str | os.PathLike[str]

_MAIN_PART = 0.6
_SAME = 0.05


@dataclasses.dataclass(frozen=True)
class LayerPair:
    first: str | None
    second: str | None
    seconds: Both
    self_seconds: Both
    bytes: Both

    @property
    def name(self) -> str:
        names = dict.fromkeys(name or "(model)" for name in (self.first, self.second) if name is not None)
        return " = ".join(names)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison(Displayed):
    headline: str
    models: Both
    seconds: Both
    peak_bytes: Both
    phases: dict[str, Both]
    layers: list[LayerPair] = dataclasses.field(repr=False)
    """In the second's order, and then those that only the first has."""
    operators: list[dict[str, Any]] = dataclasses.field(repr=False)
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        # msgspec's own encoder takes no lone surrogate, which a file's name may hold.
        return json.loads(json.dumps(msgspec.to_builtins(self)), parse_constant=lambda _: None)

    def __str__(self) -> str:
        from layerglass.profiling.text import comparison_text

        return comparison_text(self)


def change(seconds: Both) -> float:
    return (seconds[1] or 0.0) - (seconds[0] or 0.0)


def compare_profiles(first: Profile, second: Profile, mapping: Names | Sequence[Names] = ()) -> Comparison:
    """`mapping` pairs the first's names with the second's, where the matching needs help."""
    overrides = read_overrides([mapping] if isinstance(mapping, Mapping | str | os.PathLike) else mapping)
    alignment = Alignment(*_unwrapped(_as_calls(first), _as_calls(second)), overrides)
    if alignment.unused:
        raise LayerglassError(f"the mapping pairs {min(alignment.unused)!r} with no layer; check both names")
    counterparts = {theirs.module: own.detail for theirs, own in alignment.partners.items()}
    taken = {row.module for row in counterparts.values() if row is not None}
    layers = [_pair(counterparts.get(row.module), row) for row in second.modules]
    layers += [_pair(row, None) for row in first.modules if row.module not in taken]
    phases = {p: (first.phases.get(p), second.phases.get(p)) for p in PHASES if p in first.phases | second.phases}
    times = [{row.operator: row.seconds for row in side.operators} for side in (first, second)]
    operators = [
        {"operator": name, "seconds": (times[0].get(name), times[1].get(name))} for name in times[0] | times[1]
    ]
    return Comparison(
        headline=_headline(first, second, layers, phases),
        models=(first.model, second.model),
        seconds=(first.seconds, second.seconds),
        peak_bytes=(first.peak_bytes, second.peak_bytes),
        phases=phases,
        layers=layers,
        operators=sorted(operators, key=lambda row: -abs(change(row["seconds"]))),
        notes=_notes(first, second, layers),
    )


def _as_calls(profile: Profile) -> CallTree:
    calls = {"": Call("", MODULE, "", "")}
    for row in profile.modules:
        takes, gives = profile.samples.get(row.module, (None, None))
        call = Call(row.module, MODULE, row.type, row.module, inputs=_slots(takes), outputs=_slots(gives), detail=row)
        parent = calls.get(row.module.rpartition(".")[0]) if row.module.count(".") < DEEPEST // 2 else None
        if row.module:
            (parent or calls[""]).children.append(call)
        calls[row.module] = call
    for call in calls[""].walk():  # A container is never called itself.
        if call.children and not call.outputs:
            call.inputs, call.outputs = call.children[0].inputs, call.children[-1].outputs
    return CallTree(calls[""], "profile")


def _unwrapped(first: CallTree, second: CallTree) -> tuple[CallTree, CallTree]:
    """A module that only wraps the whole of one side must not be taken for a block of the other."""

    def wrappers(call: Call) -> list[Call]:
        return [call.children[0], *wrappers(call.children[0])] if len(call.children) == 1 else []

    (few, _), (many, deeper) = sorted(((wrappers(t.root), t) for t in (first, second)), key=lambda side: len(side[0]))
    if len(many) > len(few) and many[-1].children:
        deeper.root.children = many[len(many) - len(few) - 1].children
    return first, second


def _slots(sample: Sample | None) -> list[Slot]:
    return [] if sample is None else [Slot("0", "float32", sample.shape, *(sample.statistics or ()))]


def _pair(*rows: ModuleRow | None) -> LayerPair:
    def both(field: str) -> Both:
        return getattr(rows[0], field, None), getattr(rows[1], field, None)

    return LayerPair(*both("module"), both("seconds"), both("self_seconds"), both("bytes"))


def _headline(first: Profile, second: Profile, layers: list[LayerPair], phases: dict[str, Both]) -> str:
    difference = second.seconds - first.seconds
    times = f"{duration(second.seconds)} against {duration(first.seconds)}"
    slower, faster = sorted((first, second), key=lambda profile: -profile.seconds)
    if abs(difference) <= _SAME * slower.seconds:
        return f"The second takes about as long as the first: {times}."
    if _quartiles(slower)[0] < _quartiles(faster)[1] or not faster.seconds:
        return f"The second takes {times}, but their steps vary by more than that. Time more of them."
    headline = f"The second is {slower.seconds / faster.seconds:.2f} times {'slower' if difference > 0 else 'faster'}"
    # The innermost part that explains most of it. A layer with no partner has its time elsewhere on the other side.
    parts = [(pair.name, pair.seconds) for pair in sorted(layers, key=_depth) if pair.first or pair.second]
    parts = [(f"the phase {name!r}", both) for name, both in phases.items() if name != "forward"] + parts
    for name, seconds in reversed(parts):
        if (share := change(seconds) / difference) >= _MAIN_PART:
            return f"{headline}: {times}. {'All' if share > 0.995 else f'{share:.0%}'} of the difference is in {name}."
    return f"{headline}: {times}. The difference is spread over many layers."


def _quartiles(profile: Profile) -> tuple[float, float]:
    times = sorted(profile.step_seconds) or [profile.seconds]
    return times[len(times) // 4], times[-1 - len(times) // 4]


def _depth(pair: LayerPair) -> tuple[int, float]:
    return (pair.second or pair.first or "").count("."), abs(change(pair.seconds))


def _notes(first: Profile, second: Profile, layers: list[LayerPair]) -> list[str]:
    notes = []
    shapes = [takes.shape for side in (first, second) if (takes := side.samples.get("", (None,))[0])]
    if len(set(shapes)) > 1:
        notes.append(f"Their inputs differ in shape: {list(shapes[0])} and {list(shapes[1])}.")
    for side, role in enumerate(("first", "second")):
        if alone := [pair for pair in layers if pair.seconds[1 - side] is None]:
            count = f"{len(alone):,} layers have" if len(alone) > 1 else "1 layer has"
            spent = duration(sum(pair.self_seconds[side] for pair in alone))
            notes.append(f"In the {role}, {count} no partner ({spent}): added, removed, fused or not recognized.")
    return notes
