"""What the page can ask of any source: a model, a report or a recording."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from layerglass.base.errors import LayerglassError

if TYPE_CHECKING:
    from layerglass.report.result import Report
    from layerglass.viewer.graphs.tree import Tensor, Tree


class Choice(NamedTuple):
    """Which sheet of a document. With no step and rank, it is that of the first fault."""

    step: int | None = None
    rank: int | None = None
    constants: bool = False
    """Draw the arithmetic on constants and shapes too."""


class Outdated(LayerglassError):
    """The page names entries by the numbers that they had before the file changed."""


@dataclass
class Sheet:
    """What the page shows at one time: one graph, or the suspect beside the golden, for one step and rank."""

    trees: list[Tree]
    about: dict[str, Any] = field(default_factory=dict)
    previews: dict[int, dict[str, Any]] = field(default_factory=dict)
    """For some of the suspect's entries, a preview of both sides' results, made while the tensors were in memory."""

    @property
    def numbering(self) -> str:
        return "".join(f"{tree.fingerprint:08x}" for tree in self.trees)

    def described(self, stamp: int | None = None, known: str | None = None) -> dict[str, Any]:
        """The trees' structure is left out if the page has it: then `known` is the `structure` that it got before."""
        structure = f"{self.numbering} {stamp} {self.about.get('place')}"
        trees = [{**({} if known == structure else tree.structure()), **tree.marks()} for tree in self.trees]
        return {**self.about, "numbering": self.numbering, "stamp": stamp, "structure": structure, "trees": trees}

    def tree(self, side: int, *entries: int) -> Tree:
        if not 0 <= side < len(self.trees) or not all(0 < entry < len(self.trees[side].names) for entry in entries):
            raise LayerglassError("there is no such node; the file may have changed, so load the page again")
        return self.trees[side]

    def details(self, side: int, entry: int) -> dict[str, Any]:
        """The panel for an entry. With a partner, each row has the suspect's tensor and then the golden's."""
        ends = self._ends(side, entry)
        facts = [self.trees[at].facts(member) for at, member in ends]
        own = facts[ends.index((side, entry))]
        rows = {role: [_row(pair) for pair in pairs] for role, pairs in self._pairs(ends).items() if pairs}
        preview = self.previews.get(ends[0][1]) if ends[0][0] == 0 else None
        stacks, attributes = [each.get("stack", []) for each in facts], [each.get("attributes", {}) for each in facts]
        sides = [at for at, _ in ends]
        return {**own, "sides": sides, "stacks": stacks, "attributes": attributes, "tensors": rows, "look": preview}

    def preview(self, side: int, entry: int, role: str, position: int) -> dict[str, Any]:
        from layerglass.report.previews import preview_of

        ends = self._ends(side, entry)
        [row] = self._pairs(ends).get(role, [])[position : position + 1] or [[]]
        loaded = {at: tensor.load() for (at, _), tensor in zip(ends, row, strict=False) if tensor and tensor.load}
        arrays = {at: array for at, array in loaded.items() if array is not None}
        if not arrays:
            raise LayerglassError("this tensor's file is not there; copy the whole recording")
        if len({array.dtype.kind in "iu" for array in arrays.values()}) > 1:  # Integers lack their scale here.
            return preview_of(arrays[side])
        return preview_of(*arrays.values())

    def _ends(self, side: int, entry: int) -> list[tuple[int, int]]:
        """One of several steps that together do their partner's work stands alone, as its tensors are others."""
        partner = self.tree(side, entry).partners.get(entry)
        if partner is None or self.trees[1 - side].partners.get(partner) != entry:
            return [(side, entry)]
        return sorted([(side, entry), (1 - side, partner)])

    def _pairs(self, ends: list[tuple[int, int]]) -> dict[str, list[list[Tensor | None]]]:
        each = [self.trees[side].tensors(entry) for side, entry in ends]
        roles = dict.fromkeys(role for tensors in each for role in tensors)
        return {role: _side_by_side([tensors.get(role, []) for tensors in each]) for role in roles}


def _side_by_side(sides: list[list[Tensor]]) -> list[list[Tensor | None]]:
    """By position, but weights by their size, since each framework passes them in an order of its own."""
    if len(sides) < 2 or not any(tensor.elements for rows in sides for tensor in rows):
        return [list(row) for row in itertools.zip_longest(*sides)]
    rows: list[list[Tensor | None]] = [[tensor, None] for tensor in sides[0]]
    for tensor in sides[1]:
        row = next((row for row in rows if row[0] and not row[1] and row[0].elements == tensor.elements), None)
        if row is None:
            rows.append([None, tensor])
        else:
            row[1] = tensor
    return rows


def report_shown(report: Report) -> dict[str, Any]:
    """With whatever values it still holds."""
    from layerglass.report.wording import report_text

    return {"report": report.to_dict(with_values=True), "text": report_text(report)}


def _row(pair: list[Tensor | None]) -> dict[str, Any]:
    present = [tensor for tensor in pair if tensor]
    errors = dict(present[0].errors)
    if not errors and len(present) == 2:
        from layerglass.formats.msprobe.scoring import STATISTICS, relative_error

        for name in STATISTICS:
            if (error := relative_error(dict(present[0].fields), dict(present[1].fields), name)) is not None:
                errors[f"{name}RelativeErr"] = f"{100 * error:.4g}%"
    return {
        "names": [tensor.name if tensor else "" for tensor in pair],
        "fields": [dict(tensor.fields) if tensor else {} for tensor in pair],
        "neighbours": [list(tensor.neighbours) if tensor else [] for tensor in pair],
        "errors": errors,
        "kept": any(tensor.load for tensor in present),
    }


class Document(ABC):
    """An open source. All windows share it, and the library lets in one request at a time."""

    @abstractmethod
    def sheet(self, choice: Choice) -> Sheet: ...

    def opening(self, choice: Choice) -> Sheet:
        """The sheet as the page first gets it, with its verdict unless that is slow to reach."""
        return self.sheet(choice)

    def pending_work(self, choice: Choice) -> Callable[[], None] | None:
        """The function that works out a slow verdict, or shapes. Other requests may be answered while it runs."""
        return None
