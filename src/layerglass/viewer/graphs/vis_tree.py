"""One side of a `.vis` graph as a tree, with the names, matches and figures that its file holds."""

from __future__ import annotations

import itertools
import operator
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.formats.calls import DEEPEST, Call
from layerglass.formats.msprobe.names import call_named, dtype_named, number, tensor_in
from layerglass.formats.msprobe.scoring import ERROR_FIELDS
from layerglass.formats.msprobe.stored import BY_HAND, StoredNode, StoredSide, decoded, slots_of
from layerglass.viewer.graphs.calls import SequenceTree
from layerglass.viewer.graphs.overlays import OVERFLOWS
from layerglass.viewer.graphs.tree import ROOT, Tensor

_OWN_FIGURES = {"precision_index": "precision", "overflow_level": "overflow"}
_UNSHOWN = ("data_name", "type")
_SIZES = re.compile(r"[\[(][\d, ]*[\])]")

_Member = tuple[Call, StoredNode]
_call_of = operator.itemgetter(0)


class VisTree(SequenceTree):
    def __init__(self, side: StoredSide, tensors: Path | None, named: dict[str, Call]) -> None:
        """`named` has what each name says. The two sides share it, since most of their names are the same."""
        super().__init__("")
        self._side, self._tensors, self._named = side, tensors, named
        self.entries: dict[str, int] = {side.root: ROOT}
        self.changed_by_hand: list[int] = []
        self._partner_names: dict[int, str | None] = {}
        self._figures: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self._depth = 0
        top = self._members(side.node[side.root])
        for micro_step, members in itertools.groupby(top, lambda member: number(member[1].micro_step_id)):
            start = len(self.names)
            self.add_in_runs(ROOT, list(members), _call_of, self._add_node)
            if micro_step is not None and micro_step.is_integer():
                added = range(start, len(self.names))
                self.micro_steps |= {entry: int(micro_step) for entry in added if self.parents[entry] == ROOT}
        del self.entries[side.root]
        self.close()
        self.connect_in_order(set())
        self.overlays = {_OWN_FIGURES.get(key) or f"figure:{key}": found for key, found in self._figures.items()}

    def _members(self, parent: StoredNode) -> list[_Member]:
        """Each node counts once, even in a file that lists it twice."""
        nodes, entries, named = self._side.node, self.entries, self._named
        members = []
        for name in parent.subnodes or ():
            if (node := nodes.get(name)) and name not in entries:
                entries[name] = ROOT
                members.append((named.get(name) or named.setdefault(name, call_named(name, node.is_operator)), node))
        return members

    def _add_node(self, parent: int, member: _Member) -> None:
        """All is taken from a node in one visit, since a large file's nodes lie far apart in memory."""
        call, node = member
        members = self._members(node) if node.subnodes else None
        module = self.modules[parent] if call.module is None else call.module
        entry = self.entries[call.name] = self.add(
            parent, "group" if members else "call", call.name, call.op, module, call
        )
        if link := node.matched_node_link:
            # Most partners are namesakes, and the name that is in use already is the quicker one to look up.
            self._partner_names[entry] = call.name if link[-1] == call.name else node.partner
        if link[0] == BY_HAND if link else node.unmatched_by_hand:
            self.changed_by_hand.append(entry)
        for key, figure in node.data.items() if node.data else ():
            if figure is not None and (value := _number_of(key, figure)) is not None:
                self._figures[key][entry] = value
        if members:
            self._depth += 1
            if self._depth > DEEPEST // 2:
                raise LayerglassError(f"its nodes are nested more than {DEEPEST // 2} deep")
            self.add_in_runs(entry, members, _call_of, self._add_node)
            self._depth -= 1

    def pair_with(self, other: VisTree) -> None:
        find = other.entries.get
        self.partners = {entry: found for entry, name in self._partner_names.items() if (found := find(name or ""))}

    def node_of(self, entry: int) -> StoredNode | None:
        return None if self.kinds[entry] in ("run", "part") else self._side.node[self.names[entry]]

    def tensors(self, entry: int) -> dict[str, list[Tensor]]:
        if not (node := self.node_of(entry)):
            return {}
        roles: dict[str, list[Tensor]] = {"inputs": [], "weights": [], "outputs": []}
        for role, text in (("inputs", node.input_data), ("outputs", node.output_data)):
            for name, slot in slots_of(text).items():
                short = name.removeprefix(f"{self.names[entry]}.")
                fields = {k: str(v).strip() for k, v in slot.items() if k not in _UNSHOWN}
                errors = {key: fields.pop(key) for key in list(fields) if key in ERROR_FIELDS}
                if "value" in fields:  # A plain argument, which msprobe repeats in every statistic.
                    fields, errors = {"value": fields["value"]}, {}
                if fields.get("dtype", "").startswith("torch."):
                    fields["dtype"] = dtype_named(fields["dtype"])
                if _SIZES.fullmatch(shape := fields.get("shape", "")):
                    fields["shape"] = "×".join(re.findall(r"\d+", shape)) or "scalar"
                row = Tensor(short, fields, errors, tensor_in(self._tensors, slot.get("data_name")))
                roles["weights" if short.startswith("parameters.") else role].append(row)
        return roles

    def facts(self, entry: int) -> dict[str, Any]:
        if not (node := self.node_of(entry)):
            return {}
        advice = decoded(node.suggestions)
        notes = [str(v) if k == "text" else f"{k}: {v}" for k, v in advice.items()] if isinstance(advice, dict) else []
        return {
            "figures": [(key, str(value)) for key, value in (node.data or {}).items() if key not in _OWN_FIGURES],
            "stack": [str(frame) for frame in _listed(decoded(node.stack_info))],
            "notes": notes + [str(line) for line in _listed(decoded(node.parallel_merge_info))],
            "peers": [peer for group in _listed(decoded(node.matched_distributed)) for peer in _peers(group)],
        }


def _number_of(key: str, figure: Any) -> float | None:
    return OVERFLOWS.get(str(figure)) if key == "overflow_level" else number(figure)


def _listed(stored: Any) -> list[Any]:
    return stored if isinstance(stored, list) else [stored] if stored else []


def _peers(group: Any) -> list[dict[str, Any]]:
    """The same exchange as other ranks recorded it."""
    ranks = group.get("nodes_info") if isinstance(group, dict) else None
    return [
        {"rank": int(rank), "node": str(info[1]), "figure": str(info[0]), "way": str(group.get("communications_type"))}
        for rank, info in (ranks.items() if isinstance(ranks, dict) else ())
        if rank.isdecimal() and isinstance(info, list) and len(info) > 1
    ]
