"""Builds the scenes on which hypotheses are tried: both models' steps around a fault.

The place where two values first differ is often inside something that people think of as one operator, such as the
error function of a GELU. So there are wider scenes too, which take in the weightless steps before and after it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

from layerglass.base.arrays import Array, is_numeric, roundoff
from layerglass.base.distance import relative_error
from layerglass.base.layouts import SAME_ORDER
from layerglass.causes.scene import Scene, Weight
from layerglass.causes.segment import Budget, Segment
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.judge import Judge
from layerglass.locating.replay.faults import Extent, Fault
from layerglass.locating.replay.resync import Pair
from layerglass.runtimes.trace import StepError

_STEPS_BACK = 12
_STEPS_ON = 10
_MOST_ENDS = 8


class SceneBuilder:
    def __init__(self, replay: Replay, group: list[Fault], budget: Budget) -> None:
        """The first fault must have an origin."""
        self._replay = replay
        self._budget = budget
        self._fault = fault = group[0]
        assert fault.origin and fault.noticed
        self._origin, self._noticed = fault.origin.pair, fault.noticed
        self._faulty = {pair.value for found in group if found.origin for pair in (found.origin.pair, found.noticed)}  # type: ignore[union-attr]
        self.canonical, self.has_wrong_sums = replay.suspect.canonical[fault.step], fault.has_wrong_sums

    @functools.cached_property
    def narrow(self) -> Scene | None:
        return self._scene(self._origin, ())

    @functools.cached_property
    def near(self) -> list[Scene]:
        """The origin and where it was noticed; before them, a scene that holds a fault with several origins."""
        golden = self._replay.golden
        whole = filter(None, (_after_idle_step(self._replay, self._noticed), _after_bias(self._replay, self._noticed)))
        scenes = [self._scene(pair, [self._noticed.value]) for pair in whole]
        scenes += [self.narrow, self._scene(self._noticed, ()) if self._noticed != self._origin else None]
        for pair, between in self._ends():
            made = {v for step in golden.cone([pair.value], self._boundary(between)) for v in golden.outputs_of(step)}
            if len(self._faulty - {self._origin.value, self._noticed.value}) and self._faulty <= made:
                scenes.insert(0, self._scene(pair, between))
                break
        return [scene for scene in scenes if scene]

    @functools.cached_property
    def wide(self) -> list[Scene]:
        """From the shortest to the longest."""
        anchors = self._replay.anchors
        scenes = []
        for pair, between in self._ends():
            before = self._before(pair)
            # Another fault there may be another fault, or another sign of this one.
            blamed = {value for value in before - between if value in anchors and not anchors[value].verifies}
            scenes += [
                self._scene(pair, between | released) for released in (before - blamed, before)[: 1 + bool(blamed)]
            ]
        return [scene for scene in scenes if scene]

    def _boundary(self, between: set[int]) -> set[int]:
        return self._replay.anchors.keys() - between

    def _ends(self) -> Iterator[tuple[Pair, set[int]]]:
        """Later pairs that a scene can end on, each with the anchors that lie on the way."""
        golden, anchors = self._replay.golden, self._replay.anchors
        between = {self._noticed.value, *self._faulty}
        yield self._noticed, set(between)
        pending = set(golden.consumers[self._noticed.value])
        ends = taken = 0
        while pending and taken < _STEPS_ON and ends < _MOST_ENDS:
            step = min(pending)
            pending.remove(step)
            if golden.is_layer(step):
                continue
            taken += golden.works[step]
            for value in golden.outputs_of(step)[:1]:
                pending.update(golden.consumers[value])
                if anchor := anchors.get(value):
                    ends += 1
                    between.add(value)
                    yield (pair := Pair(value, anchor.counterpart, anchor.layout)), set(between)
                    if (later := _after_idle_step(self._replay, pair)) and later.value not in anchors:
                        yield later, set(between)

    def _before(self, pair: Pair) -> set[int]:
        golden = self._replay.golden
        depths: dict[int, int] = {}
        pending = [(value, 0) for value in (self._origin.value, self._noticed.value, pair.value)]
        while pending:
            value, depth = pending.pop()
            step = golden.producer[value]
            if (
                golden.signal[value]
                and step != ABSENT
                and depth < depths.get(value, _STEPS_BACK)
                and self._is_plain(step)
            ):
                depths[value] = depth
                pending += [(read, depth + golden.works[step]) for read in golden.reads[step]]
        return set(depths)

    def _is_plain(self, step: int) -> bool:
        golden = self._replay.golden
        op, reads = golden.canonical[step], golden.reads[step]
        makers = [golden.producer[golden.source[read]] for read in reads if golden.signal[read]]
        weighted = [maker for maker in makers if maker != ABSENT and any(map(golden.is_weight, golden.reads[maker]))]
        rotates = [golden.canonical[maker] for maker in weighted] == [Op.MUL, Op.MUL]  # By stored tables.
        if op is Op.ADD and weighted and not rotates:
            return False  # A residual connection, which leads back through every layer.
        return op is Op.MUL or not any(map(golden.is_weight, reads))

    def _scene(self, pair: Pair, released: Iterable[int]) -> Scene | None:
        released, pair = {pair.value, *released}, _after_dequantizing(self._replay, pair)
        replay = self._replay.without({pair.value, *released})
        golden, suspect = replay.golden, replay.suspect
        with contextlib.suppress(StepError):
            own = replay.tensor(pair.value)
            if not is_numeric(own) or not 0 < own.size == suspect.sizes[pair.counterpart]:
                return None
            measured = self._fault.origin.judgement if self._fault.origin and self.has_wrong_sums else None
            judgement = measured or Judge(None).weigh(replay, *pair)
            if not (measured or judgement.error > 2 * judgement.expected or judgement.pattern):
                return None
            grid = suspect.trace.grids.get(pair.counterpart)

            def arranged(tensor: Array) -> Array:
                return pair.layout.arrange(grid.real(tensor) if grid else tensor, own.shape)

            steps = (
                golden.cone([pair.value], replay.anchors, True),
                suspect.cone([pair.counterpart], replay.taken, True),
            )
            start = suspect.trace.backward_from
            return Scene(
                Segment(golden, steps[0], pair.value, replay.tensor, lambda tensor: tensor, self._budget),
                Segment(suspect, steps[1], pair.counterpart, suspect.tensor, arranged, self._budget),
                suspect.label(self._fault.step),
                judgement,
                self._weights(replay),
                start is not None and self._fault.step >= start,
                Extent(pair, frozenset({pair.value, *released})),
            )
        return None

    def _whole_table(self, pair: Pair) -> Pair:
        """For rows that were looked up, as those of a table of positions are, the tables themselves."""
        golden, suspect = self._replay.golden, self._replay.suspect
        own, theirs = golden.source[pair.value], suspect.source[pair.counterpart]
        is_part = golden.sizes[own] > golden.sizes[pair.value] and golden.values[own].constant
        return Pair(own, theirs, SAME_ORDER) if is_part and golden.shapes[own] == suspect.shapes[theirs] else pair

    def _weights(self, replay: Replay) -> list[Weight]:
        suspect = replay.suspect
        weights = []
        for pair in map(self._whole_table, self._fault.weights):
            stored = suspect.values[suspect.source[pair.counterpart]]
            if suspect.sizes[pair.counterpart] > 1 and suspect.real[pair.counterpart]:
                rounding = max(roundoff(stored.dtype), roundoff(suspect.values[pair.counterpart].dtype))
                if "int" in (stored.dtype or ""):
                    rounding = self._fault.expected
                if uncertain := suspect.uncertain.get(suspect.source[pair.counterpart]):  # Its rounding stayed in.
                    rounding = max(rounding, 2 * uncertain.error)
                own, theirs = replay.tensor(pair.value), replay.as_golden(*pair)
                weights.append(Weight(pair.value, stored.name, own, theirs, rounding))
        return sorted(weights, key=lambda weight: -weight.golden.size)


def _after_dequantizing(replay: Replay, pair: Pair) -> Pair:
    """A quantized golden's integers cannot be set against the suspect's real numbers."""
    golden = replay.golden
    readers = golden.consumers[pair.value] if pair.value in golden.trace.grids else ()
    step = next((step for step in readers if golden.canonical[step] is Op.DEQUANTIZE), None)
    return pair if step is None else pair._replace(value=golden.outputs_of(step)[0])


def _after_idle_step(replay: Replay, pair: Pair) -> Pair | None:
    """A ReLU leaves its own result as it is, and a gain leaves zeros, so a counterpart may be paired one step early."""
    golden = replay.golden
    for step in golden.consumers[pair.value][:1]:
        made = golden.outputs_of(step)[0]
        if golden.works[step] and golden.shapes[made] == golden.shapes[pair.value] and golden.real[made]:
            with contextlib.suppress(StepError):
                if not relative_error(replay.tensor(made), replay.tensor(pair.value)):
                    return pair._replace(value=made)
    return None


def _after_bias(replay: Replay, pair: Pair) -> Pair | None:
    """Softmax cancels the keys' bias, so the suspect's product may have been paired before its bias is added."""
    suspect = replay.suspect
    for step in suspect.consumers[pair.counterpart][:1]:
        made = suspect.outputs_of(step)[0]
        adds_bias = suspect.canonical[step] is Op.ADD and any(map(suspect.is_weight, suspect.reads[step]))
        if adds_bias and made not in replay.taken and suspect.shapes[made] == suspect.shapes[pair.counterpart]:
            return pair._replace(counterpart=made)
    return None
