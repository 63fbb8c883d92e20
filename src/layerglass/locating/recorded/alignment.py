"""Finds each of the suspect's calls among the golden's, in spite of renames, extra calls and shifted counters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from layerglass.formats.calls import GRADIENTS, MODULE, OPERATOR, Call, CallTree
from layerglass.locating.recorded.mapping import TOP_LEVEL, Overrides
from layerglass.locating.recorded.sequences import Pair, in_order, lined_up, out_of_order

_MOST_WRAPPERS = 3


class Alignment:
    def __init__(self, golden: CallTree, suspect: CallTree, overrides: Overrides) -> None:
        self.partners: dict[Call, Call] = {}
        """Each of the suspect's calls that has a partner, and that partner."""
        self.taken: set[Call] = set()
        self.unused: set[str] = set()
        """The user's names that do not occur."""
        self._paths: dict[str | None, str | None] = {}
        self._layers = overrides.layers
        self._forced: list[Pair] = []
        self._reordered = golden.reordered or suspect.reordered
        if names := {**suspect.links, **overrides.names}:
            self._force(golden.root, suspect.root, names)
            self.unused -= overrides.optional | suspect.links.keys()
        self._pair(golden.root, suspect.root)
        for own, theirs in self._forced:
            self._pair(own, theirs)

    def renamed(self) -> dict[str, str]:
        """The suspect's paths and the golden's, leaving out those that only follow their parent."""
        paths = {theirs: own for theirs, own in self._paths.items() if theirs and own and theirs != own}

        def follows(theirs: str, own: str) -> bool:
            (above, _, name), (own_above, _, own_name) = theirs.rpartition("."), own.rpartition(".")
            return name == own_name and bool(above) and (paths.get(above) == own_above or follows(above, own_above))

        return {theirs: own for theirs, own in paths.items() if not follows(theirs, own)}

    def _force(self, golden: Call, suspect: Call, names: dict[str, str]) -> None:
        def index(root: Call) -> dict[tuple[str | None, bool | None], list[Call]]:
            found: dict[tuple[str | None, bool | None], list[Call]] = {}
            for call in root.walk():
                found[call.name, None] = [call]
                if call.kind == MODULE:
                    found.setdefault((call.module, call.backward), []).append(call)
            return found

        own, theirs = index(golden), index(suspect)
        for name, other in names.items():
            pairs = [
                pair
                for way in (None, False, True)
                for pair in zip(own.get((other, way), ()), theirs.get((name, way), ()), strict=False)
            ]
            if not pairs:
                self.unused.add(name)
            for pair in pairs:
                if pair[0] not in self.taken and pair[1] not in self.partners:
                    self.partners[pair[1]] = pair[0]
                    self.taken.add(pair[0])
                    self._forced.append(pair)

    def _pair(self, own: Call, theirs: Call) -> None:
        self.partners[theirs] = own
        self.taken.add(own)
        if theirs.kind == MODULE and not theirs.backward:
            self._paths.setdefault(theirs.module, own.module)
        if not own.children or not theirs.children:
            return
        by_forward = self._reordered and any(call.forward for call in theirs.children)
        if not self._forced and not self._layers and not by_forward and _same_build(own.children, theirs.children):
            for pair in zip(own.children, theirs.children, strict=True):
                self._pair(*pair)
            return
        # The forward pass goes first, since it shows the renames that the backward pass has too.
        for backward in (False, True):
            golden, suspect = ([call for call in side.children if call.backward == backward] for side in (own, theirs))
            if backward:
                golden, suspect = _without_wrappers(golden, self.taken), _without_wrappers(suspect, self.partners)
                self._pair_by_forward(golden, suspect)
            self._pair_siblings(own, theirs, golden, suspect)
            self._look_inside(own, theirs, golden, suspect)
            left = [call for call in golden if call not in self.taken]
            for pair in out_of_order(left, [call for call in suspect if call not in self.partners], self._reordered):
                self._pair(*pair)

    def _pair_by_forward(self, golden: list[Call], suspect: list[Call]) -> None:
        """Backward calls belong together if their forward calls do, whatever their order."""
        by_forward = {call.forward: call for call in golden if call.forward and call not in self.taken}
        for call in suspect:
            if (
                call.forward
                and call not in self.partners
                and (own := by_forward.get(self.partners.get(call.forward, call)))
            ):
                self._pair(own, call)

    def _look_inside(self, own: Call, theirs: Call, golden: list[Call], suspect: list[Call]) -> None:
        """One side may wrap its modules in one more, as DistributedDataParallel and Sequential do."""
        for _ in range(_MOST_WRAPPERS):
            opened = _opened(golden, self.taken), _opened(suspect, self.partners)
            if opened == (golden, suspect):
                return
            for lists in ((golden, opened[1]), (opened[0], suspect), opened):
                self._pair_siblings(own, theirs, *lists, only_modules=lists is not opened)
            golden, suspect = _opened(golden, self.taken), _opened(suspect, self.partners)

    def _pair_siblings(
        self, own: Call, theirs: Call, golden: list[Call], suspect: list[Call], only_modules: bool = False
    ) -> None:
        def expected(call: Call) -> str | None:
            return self._mapped(own, theirs, call) or self._paths.get(call.module) or _moved(call, theirs, own)

        golden, suspect = _pairable(golden, self.taken), _pairable(suspect, self.partners)
        free = [call for call in golden if call not in self.taken and call.kind != OPERATOR]
        by_name = dict(_numbered(free, (call.module for call in free)))
        wanted = [call for call in suspect if call not in self.partners and call.kind != OPERATOR]
        numbered = dict(_numbered(wanted, map(expected, wanted)))
        for key, call in numbered.items():
            partner = by_name.get(key)
            # One more module in a Sequential shifts the numbers of all that follow, so a number proves little.
            is_index = (call.module or "").rpartition(".")[2].isdigit() and numbered.keys() != by_name.keys()
            known = call.module in self._paths or self._mapped(own, theirs, call)
            if partner is not None and (known or not is_index):
                self._pair(partner, call)
        position = {call: index for index, call in enumerate(golden)}
        anchors = in_order(
            (position[self.partners[call]], index)
            for index, call in enumerate(suspect)
            if self.partners.get(call) in position
        )
        start = (0, 0)
        for end in (*anchors, (len(golden), len(suspect))):
            left = [call for call in golden[start[0] : end[0]] if call not in self.taken]
            right = [call for call in suspect[start[1] : end[1]] if call not in self.partners]
            if only_modules:
                right = [call for call in right if call.kind == MODULE]
            for pair in lined_up(left, right, lambda partner, call: partner.module == expected(call)):
                self._pair(*pair)
            start = end

    def _mapped(self, own: Call, theirs: Call, call: Call) -> str | None:
        """The golden's path by the layer mapping. The longest name that fits wins."""
        if not self._layers:
            return None
        classes = (theirs.op, own.op, *(() if theirs.module else TOP_LEVEL))
        rules = {name: other for parent in classes for name, other in self._layers.get(parent, {}).items()}
        name = _relative(call, theirs)
        fitting = max((rule for rule in rules if f"{name}.".startswith(f"{rule}.")), key=len, default=None)
        return None if fitting is None else f"{own.module or ''}.{rules[fitting]}{name[len(fitting) :]}".lstrip(".")


def _same_build(golden: list[Call], suspect: list[Call]) -> bool:
    if len(golden) != len(suspect):
        return False
    for own, theirs in zip(golden, suspect, strict=True):
        if own.op != theirs.op or own.module != theirs.module or own.backward != theirs.backward:
            return False
        if own.kind == GRADIENTS and [s.key for s in own.outputs] != [s.key for s in theirs.outputs]:
            return False  # Under autocast, those of a weight and a bias come in another order.
    return True


def _relative(call: Call, parent: Call) -> str:
    return (call.module or "").removeprefix(f"{parent.module}." if parent.module else "")


def _moved(call: Call, parent: Call, other_parent: Call) -> str | None:
    """The path that the call would have in the other parent."""
    if call.module == parent.module:
        return other_parent.module
    return f"{other_parent.module or ''}.{_relative(call, parent)}".lstrip(".")


def _numbered(calls: Sequence[Call], paths: Iterable[str | None]) -> Iterator[tuple[tuple[Any, ...], Call]]:
    seen: Counter[tuple[Any, ...]] = Counter()
    for call, path in zip(calls, paths, strict=True):
        key = (call.kind, path, call.outputs[0].key if call.kind != MODULE and call.outputs else None)
        seen[key] += 1
        yield (*key, seen[key]), call


def _lacks_forward_partner(call: Call, matched: Any) -> bool:
    """The backward pass of a module that the other side lacks. It may look like another's, but is none."""
    if call.kind != MODULE or call.forward is None or call.forward in matched or call in matched:
        return False
    return not any(inner in matched for inner in call.forward.walk())


def _without_wrappers(calls: list[Call], matched: Any) -> list[Call]:
    """Of backward calls. A module that the forward pass showed to be a mere wrapper gives way to what it holds."""

    def parts(call: Call) -> list[Call]:
        is_alone = call.children and call.forward and call.forward not in matched and call not in matched
        is_wrapper = is_alone and not _lacks_forward_partner(call, matched)
        return _without_wrappers(call.children, matched) if is_wrapper else [call]

    return [inner for call in calls for inner in parts(call)]


def _pairable(calls: list[Call], matched: Any) -> list[Call]:
    return [call for call in calls if not _lacks_forward_partner(call, matched)]


def _opened(calls: list[Call], matched: Any) -> list[Call]:
    def parts(call: Call) -> list[Call]:
        opens = call.children and call not in matched and not _lacks_forward_partner(call, matched)
        return call.children if opens else [call]

    return [inner for call in calls for inner in parts(call)]
