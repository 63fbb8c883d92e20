"""What a replay has found so far: the faults, the comparisons of outputs, and what was excused."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from layerglass.locating.anchors import Anchor, Replay
from layerglass.locating.noise.judge import Judge, Judgement
from layerglass.locating.outputs import OutputPair
from layerglass.locating.replay.blame import blame
from layerglass.locating.replay.faults import Fault
from layerglass.locating.replay.in_pieces import narrow_to_pieces
from layerglass.locating.replay.narrowing import narrow
from layerglass.locating.replay.nonfinite import count_broken
from layerglass.locating.replay.positions import without_chance_weight
from layerglass.locating.replay.resync import Pair
from layerglass.locating.replay.shared_values import blame_the_reader


class ReplayLog:
    def __init__(self, replay: Replay, judge: Judge) -> None:
        self.replay = replay
        self.exact: Replay | None = None
        """The same replay on the traces with their rounding taken out, if the faults were looked for there."""
        self.judge = judge
        self.pairs: list[OutputPair] = []
        self.closing: list[Anchor] = []
        """Comparisons of outputs, which replace nothing."""
        self.unverified: list[str] = []
        """Outputs on which the comparison says nothing."""
        self.unjudged: list[int] = []
        """Suspect values that differ by what may or may not be rounding."""
        self.flipped: list[int] = []
        """Suspect values whose choices tipped the other way within noise."""
        self.random_differs = False
        self.excused_padding = False
        self.matrices: set[int] = set()
        """The golden's weight matrices that the replay has come to."""
        self.weights_agree = False
        """Some result that depends on weights is the same on both sides."""
        self.may_be_unrelated = True
        """False if the outputs alone show that the models belong together."""
        self.gave_up = False
        self.breaks = False
        """A fault makes NaN or Inf."""
        self._faults: dict[int, list[Fault]] = {}
        self._judgements: dict[Pair, Judgement] = {}

    @property
    def faults(self) -> list[Fault]:
        return [fault for found in self._faults.values() for fault in found]

    def add(self, value: int, faults: list[Fault]) -> None:
        self._faults.setdefault(value, []).extend(faults)
        self.breaks |= any(fault.breaks for fault in faults)

    def withdraw(self, value: int) -> None:
        """The golden value is about to be computed anew, so what was concluded from it no longer holds."""
        if self._faults.pop(value, None):
            self.breaks = any(fault.breaks for fault in self.faults)

    def drop(self, unwanted: Callable[[Fault], bool]) -> bool:
        """True if there was such a fault."""
        count = len(self.faults)
        for found in self._faults.values():
            found[:] = [fault for fault in found if not unwanted(fault)]
        return len(self.faults) < count

    def reconsider(self) -> None:
        """Only a finished replay shows who else reads a value that was blamed."""
        for fault in self.faults:
            if fault.noticed:
                blame_the_reader(self.replay, fault, fault.noticed, self._judgements[fault.noticed])

    def examine(self, pair: Pair) -> Judgement:
        """Judge a pair that must be counterparts, and note the faults if they differ. Raises StepError."""
        replay = self.replay
        judgement = self.judge.accuse(replay, *pair)
        self.excused_padding |= judgement.only_padding_differs
        self.unjudged += [pair.counterpart] * judgement.unknown
        if judgement.passed or judgement.unknown:
            return judgement
        if self.breaks and self._reads_breakage(pair):
            return dataclasses.replace(judgement, inherited=True)
        origins = [without_chance_weight(replay, origin) for origin in narrow(replay, self.judge, pair, judgement)]
        for origin in origins:
            fault = blame(replay, origin)
            narrow_to_pieces(replay, origin, pair, fault)
            fault.origin, fault.noticed = origin, pair
            if origin.judgement.pattern and not origin.weight:
                fault.explanation += f" Rounding does not explain {origin.judgement.pattern}."
            self._judgements[pair] = judgement
            fault.weights = tuple(other.weight for other in origins if other.weight and other.pair == origin.pair)
            self.add(pair.value, [fault])
        return judgement

    def _reads_breakage(self, pair: Pair) -> bool:
        """After NaN or Inf has been blamed, what either side makes of it is no further fault."""
        replay, golden, suspect = self.replay, self.replay.golden, self.replay.suspect
        own = {read for step in golden.cone([pair.value], replay.anchors) for read in golden.reads[step]}
        theirs = {read for step in suspect.cone([pair.counterpart], replay.taken) for read in suspect.reads[step]}
        roots = {replay.anchors[value].counterpart for value in (*own, pair.value) if value in replay.anchors}
        roots.update(counterpart for counterpart in theirs if counterpart in replay.taken)
        return any(count_broken(suspect, root) for root in roots)
