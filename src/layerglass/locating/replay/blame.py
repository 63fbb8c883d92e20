"""Decides which of the suspect's steps to blame for a difference."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, is_numeric, roundoff, widened
from layerglass.base.distance import norm, relative_error
from layerglass.base.printing import first_few
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op, plain_name
from layerglass.graph.scopes import common_scope
from layerglass.locating.anchors import Replay
from layerglass.locating.pieces.stores import only_stores
from layerglass.locating.replay.descriptions import describe_breakage, describe_result, describe_weight
from layerglass.locating.replay.faults import Fault
from layerglass.locating.replay.narrowing import Origin, is_transposed
from layerglass.locating.replay.nonfinite import count_unusable, first_broken
from layerglass.locating.replay.positions import first_lookup, is_same_position, wrong_lookup
from layerglass.locating.replay.smoothing import smoothing_before
from layerglass.runtimes.dataflow import CONVERSIONS, Dataflow
from layerglass.runtimes.trace import StepError

_MOST_COMPARED = 60


def blame(replay: Replay, origin: Origin) -> Fault:
    golden, suspect = replay.golden, replay.suspect
    value, counterpart, _ = origin.pair
    own_steps = golden.cone([value], replay.anchors, static=not golden.signal[value])
    region = _region(replay, own_steps, value, counterpart)
    working = [step for step in region if suspect.works[step] and not only_stores(suspect, step)]
    own_work = [step for step in own_steps if golden.works[step]]
    fault = Fault(ABSENT, (), region, origin.judgement.error, origin.judgement.expected, "")
    # A stored tensor has no step of its own, and belongs to the step that reads it.
    placed = own_work or own_steps or (golden.consumers[value][:1] if golden.values[value].constant else [])
    fault.golden_node = golden.steps[placed[-1]].name if placed else None
    fault.precision = origin.judgement.precision
    scope = None
    broken = first_broken(suspect, suspect.cone([counterpart], replay.taken))
    if broken is not None and not any(_is_unusable(replay, made) for s in own_steps for made in golden.outputs_of(s)):
        fault.step, fault.breaks = broken, True
        fault.explanation = describe_breakage(suspect, broken)
    elif (
        replay.taken.get(counterpart) == value
        and not origin.weight
        and suspect.producer[counterpart] != ABSENT
        and is_transposed(replay, counterpart)
    ):
        fault.step = _first_transposed(replay, counterpart)
        fault.region = [fault.step]
        within_heads = replay.anchors[value].layout.within_heads
        how = "each head's channels in another order" if within_heads else "axes swapped"
        fault.explanation = f"{suspect.steps[fault.step].op} gives the golden's values with {how}."
    elif not origin.weight and (lookup := wrong_lookup(replay, origin)) is not None:
        _blame_lookup(suspect, fault, lookup)
    elif origin.weight:
        fault.constant = suspect.source[origin.weight.counterpart]
        whole = suspect.cone([counterpart], replay.taken, static=True)
        whole = whole or suspect.cone([counterpart], _before(replay, counterpart), static=True)
        readers = [step for step in whole if any(suspect.source[v] == fault.constant for v in suspect.reads[step])]
        users = (step for step in readers if suspect.works[step] or suspect.canonical[step] is Op.GATHER)
        fault.step = next(users, (readers or whole)[-1])
        fault.region = [fault.step]
        fault.explanation = describe_weight(replay, origin, fault.step)
    elif working or (region and not own_work):
        fault.step = _likeliest(replay, own_steps, working) if working else _wrong_move(replay, own_steps, region)
        fault.explanation = describe_result(replay, origin, fault.step, working, bool(own_work))
    elif (lookup := first_lookup(suspect, counterpart)) is not None:
        _blame_lookup(suspect, fault, lookup)
    elif (idle := _changes_nothing(replay, counterpart)) is not None:
        fault.step, fault.region = idle, [idle]
        applied = first_few([golden.steps[step].op for step in own_work] or ["rearrangement"], 3)
        fault.explanation = f"{suspect.steps[idle].op} leaves its input as it is, where the golden applies {applied}."
    else:
        fault.step, scope = _omission(replay, own_work, counterpart)
        fault.omits = True
        fault.region = [fault.step]
        lacking = first_few([golden.steps[step].op for step in own_work] or ["rearrangement"], 3)
        if len(own_work) > 3 and (module := common_scope(golden.steps[step].scope for step in own_work)):
            lacking += f" in {'.'.join(module)},"
        side = "after" if fault.step <= suspect.producer[counterpart] else "before"
        fault.explanation = f"The suspect lacks the golden's {lacking} {side} this {suspect.steps[fault.step].op}."
    fault.scope = suspect.steps[fault.step].scope if scope is None else scope
    return fault


def _before(replay: Replay, counterpart: int) -> set[int]:
    """The anchors, without those that hold this tensor with its channels reordered."""
    reordered = {anchor.counterpart for anchor in replay.anchors.values() if anchor.layout.within_heads}
    return replay.taken.keys() - reordered - {counterpart}


def _blame_lookup(suspect: Dataflow, fault: Fault, step: int) -> None:
    fault.step, fault.region = step, [step]
    fault.explanation = f"{suspect.steps[step].op} is given other positions or indices than the golden's."


def _region(replay: Replay, own_steps: list[int], value: int, counterpart: int) -> list[int]:
    """The steps that make the counterpart, after the last values that the golden has too."""
    golden, suspect = replay.golden, replay.suspect
    static = not suspect.signal[counterpart]
    steps = suspect.cone([counterpart], replay.taken, static)
    own = {v for step in own_steps[-_MOST_COMPARED:] for v in (*golden.reads[step], *golden.outputs_of(step))} | {value}
    shared = set(
        replay.taken.keys() & {read for step in steps for read in suspect.reads[step]}
        | ({counterpart} & replay.taken.keys())
    )
    for step in steps[-_MOST_COMPARED:]:
        for made in suspect.outputs_of(step):
            is_equal = (suspect.real[made] or static) and any(_are_equal(replay, candidate, made) for candidate in own)
            if is_equal or is_same_position(replay, value, made):
                shared.add(made)
    return suspect.cone([counterpart], shared, static)


def _are_equal(replay: Replay, value: int, counterpart: int) -> bool:
    golden, suspect = replay.golden, replay.suspect
    if (
        golden.sizes[value] != suspect.sizes[counterpart]
        or not golden.sizes[value]
        or golden.signal[value] != suspect.signal[counterpart]
    ):
        return False
    with contextlib.suppress(StepError):
        close = max(FLOAT32_FLOOR / 10, roundoff(suspect.values[counterpart].dtype))
        own = replay.tensor(value)
        return bool(np.ptp(widened(own))) and relative_error(own, suspect.numbers(counterpart)) <= close
    return False


def _is_unusable(replay: Replay, value: int) -> bool:
    with contextlib.suppress(StepError):
        return replay.golden.real[value] and count_unusable(replay.tensor(value)) > 0
    return False


def _likeliest(replay: Replay, own_steps: list[int], working: list[int]) -> int:
    """The first step with a number of its own that the golden lacks; failing that, one whose operator it lacks."""
    golden, suspect = replay.golden, replay.suspect
    if all(golden.is_layer(step) or golden.canonical[step] is Op.ADD for step in own_steps if golden.works[step]):
        reads = (read for step in filter(suspect.is_layer, working) for read in suspect.reads[step])
        smoothing = {smoothing_before(suspect, read) for read in reads}
        working = [step for step in working if step not in smoothing]
    known = [number for step in own_steps for number in _numbers(golden, step)]
    for step in working:
        for number in _numbers(suspect, step):
            if not any(math.isclose(number, other, rel_tol=1e-5 if suspect.is_float32 else 4e-3) for other in known):
                return step
    operators = {plain_name(golden.steps[step].op) for step in own_steps}
    own_order = [golden.steps[step].op for step in own_steps if golden.works[step]]
    order = [suspect.steps[step].op for step in working]
    if order != own_order and sorted(order) == sorted(own_order):  # The module that calls them has set the order.
        return min(working, key=lambda step: len(suspect.steps[step].scope))
    unlike = [step for step in working if plain_name(suspect.steps[step].op) not in operators]
    return (unlike or working)[0]


def _wrong_move(replay: Replay, own_steps: list[int], region: list[int]) -> int:
    """The first step; but if that only passes on another right tensor than the golden's, the one that takes it in."""
    golden, suspect = replay.golden, replay.suspect
    roots = {
        replay.anchors[read].counterpart for step in own_steps for read in golden.reads[step] if read in replay.anchors
    }
    if not any(read in replay.taken and read not in roots for read in suspect.reads[region[0]]):
        return region[0]
    combining = (step for step in region if sum(suspect.signal[read] for read in suspect.reads[step]) > 1)
    return next(combining, region[0])


def _numbers(flow: Dataflow, step: int) -> list[float]:
    """A step's float settings, and the norms of its stored inputs, which no change of layout alters."""
    numbers = [abs(setting) for setting in flow.steps[step].attributes.values() if isinstance(setting, float)]
    for value in flow.reads[step]:
        if flow.values[flow.source[value]].constant and (flow.real[value] or flow.is_weight(value)):
            tensor = flow.tensor(value)
            numbers += [norm(widened(tensor))] if is_numeric(tensor) else []
    return [number for number in numbers if number not in (0, 1) and number < 1e30]


def _first_transposed(replay: Replay, counterpart: int) -> int:
    """Steps that treat two axes alike, as pooling does, pass a swap on. Go back to where it is made."""
    golden, suspect = replay.golden, replay.suspect
    while True:
        maker = suspect.producer[counterpart]
        steps = suspect.cone(suspect.reads[maker], replay.taken)
        reads = [read for step in (*steps, maker) for read in suspect.reads[step] if suspect.producer[read] != ABSENT]
        earlier = next((read for read in reads if read in replay.taken and is_transposed(replay, read)), None)
        if earlier is None:
            break
        counterpart = earlier
    own = golden.cone(golden.reads[golden.producer[replay.taken[counterpart]]], replay.anchors)
    swaps = [step for step in steps if suspect.canonical[step] is Op.TRANSPOSE]
    return swaps[0] if swaps and not any(golden.canonical[step] is Op.TRANSPOSE for step in own) else maker


def _changes_nothing(replay: Replay, counterpart: int) -> int | None:
    """An unmatched step that makes or reads the counterpart and changes nothing, as a clip may."""
    suspect = replay.suspect
    for step in (suspect.producer[suspect.source[counterpart]], *_readers(suspect, counterpart)):
        if step != ABSENT and suspect.works[step] and suspect.outputs_of(step)[0] not in replay.taken:
            made = suspect.outputs_of(step)[0]
            same = suspect.sizes[made] == suspect.sizes[counterpart] and suspect.real[made]
            if same and not relative_error(suspect.numbers(counterpart), suspect.numbers(made)):
                return step
    return None


def _readers(flow: Dataflow, value: int) -> list[int]:
    """The steps that read a value, or a copy of it in another dtype."""
    readers = []
    for step in flow.consumers[value]:
        readers += _readers(flow, flow.outputs_of(step)[0]) if flow.canonical[step] in CONVERSIONS else [step]
    return readers


def _omission(replay: Replay, own_work: list[int], counterpart: int) -> tuple[int, tuple[str, ...] | None]:
    """For work that the suspect leaves out: the step that reads the unfinished value, and the module that owed it."""
    suspect = replay.suspect
    maker = suspect.producer[suspect.source[counterpart]]
    golden = replay.golden
    unmatched = [
        step for step in _readers(suspect, counterpart) if not replay.taken.keys() & set(suspect.outputs_of(step))
    ]
    readers = unmatched or _readers(suspect, counterpart)
    reader = min(readers, default=max(suspect.producer[counterpart], 0))
    if not own_work:
        return reader, None
    # A missing bias belongs to the layer before it.
    first = golden.steps[own_work[0]]
    before = [node for read in golden.reads[own_work[0]] if (node := golden.node_of(golden.source[read]))]
    has_bias = any(map(golden.is_weight, golden.reads[own_work[0]])) and maker != ABSENT and suspect.is_layer(maker)
    if has_bias and any(node.scope == first.scope for node in before):
        return maker, None
    if not suspect.trace.scopes_are_calls:
        return reader, None
    owed = replay.golden.steps[own_work[0]].scope
    last = reader if readers else len(suspect.steps)
    idle = [scope for position, scope in suspect.trace.idle_modules if maker < position <= last]
    around = [suspect.steps[step].scope for step in (max(maker, 0), reader)]
    if owed in idle or any(scope[: len(owed)] == owed for scope in around):
        return reader, owed
    golden_steps = replay.golden.steps
    neighbours = (golden_steps[i].scope for i in (own_work[0] - 1, own_work[-1] + 1) if 0 <= i < len(golden_steps))
    was_whole_module = not any(scope[: len(owed)] == owed for scope in neighbours)
    if idle and was_whole_module:
        return reader, idle[0]
    # Under other names, the module is as many levels above the last step as it is in the golden.
    depths = [len(node.scope) - len(owed) for node in before if node.scope[: len(owed)] == owed]
    return reader, around[0][: max(len(around[0]) - min(depths), 0)] if depths else common_scope(around)
